// The same two passes on libtorch's own operations, for a device that halfamp has no kernels for in this program.
#pragma once

#include <halfamp/interop/libtorch/passes.hpp>

#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>

namespace halfamp::detail::aten {

class operation_passes final : public device_passes {
 public:
  /// A tensor's norm in double nearly always settles it. One that it leaves in doubt is measured on the host.
  summary measure(const batch& tensors, const detail::measure& how, bool also_multiply) override {
    summary total;
    for (const auto& [format, group] : by_format(tensors)) {
      const at::Tensor norms = at::stack(at::_foreach_norm(group.tensors, 2, c10::kDouble)).cpu();
      for (std::size_t i = 0; i < group.tensors.size(); ++i) {
        const double norm = norms.const_data_ptr<double>()[i];
        if (is_safe(norm, how.factor, format)) {
          total.medium = add(total.medium, mul(norm, norm));
        } else if (format != dtype::float64 && !is_finite(norm)) {
          total.see_nonfinite(group.indices[i]);
          total.see_peak(opaque_bits(norm) << 1 >> 1);
        } else {
          summary exact = measure_on_host(group.tensors[i], how);
          if (!exact.finite()) exact.first_nonfinite = group.indices[i];
          total.merge(exact);
        }
      }
    }
    if (also_multiply) multiply(tensors, {how.factor});
    return total;
  }

  void multiply(const batch& tensors, const detail::multiply& how) override {
    // libtorch rounds the factor to a float, so one beyond a float's range is applied in two parts.
    const double factor = how.factor(1.0), first = how.factor.power();
    for (const auto& [format, group] : by_format(tensors)) {
      const bool splits = first != 1 && format != dtype::float64;
      if (splits) at::_foreach_mul_(group.tensors, first);
      at::_foreach_mul_(group.tensors, splits ? detail::div(factor, first) : factor);
    }
  }

 private:
  /// libtorch fuses a list's launches only if its tensors have one type.
  struct same_format {
    std::vector<at::Tensor> tensors;
    std::vector<std::uint32_t> indices;
  };

  static std::map<dtype, same_format> by_format(const batch& tensors) {
    std::map<dtype, same_format> groups;
    for (const row<1>& at : tensors.rows()) {
      if (at.count == 0) continue;
      same_format& group = groups[static_cast<dtype>(at.kind)];
      group.tensors.push_back(tensors.dense(at.index));
      group.indices.push_back(at.index);
    }
    return groups;
  }

  /// Whether no square has overflowed or vanished, and no element can overflow when it is multiplied.
  static bool is_safe(double norm, const multiplier& factor, dtype format) {
    if (format == dtype::float64 && !is_within(norm, 0x1p-400, 0x1p400)) return false;
    return is_within(factor(norm), 0, format == dtype::float16 ? 0x1p15 : 0x1p127);
  }

  summary measure_on_host(const at::Tensor& tensor, const detail::measure& how) {
    batch copy{c10::kCPU};
    copy.add({tensor.cpu(), 0, false});
    return host_.measure(copy, how, false);
  }

  cpu_passes host_;
};

}  // namespace halfamp::detail::aten
