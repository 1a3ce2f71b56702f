// Unscales and clips libtorch's gradients by one norm, on however many devices they lie.
#pragma once

#include <halfamp/interop/libtorch/operation_passes.hpp>

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <unordered_map>
#include <unordered_set>

namespace halfamp::detail::aten {

class unscaler {
 public:
  explicit unscaler(bool own_kernels) : own_kernels_(own_kernels) {}

  /// Refuses before it changes a value. `first_nonfinite` is a gradient's position.
  /// `skips` says that gradients are thrown away if one is not finite. If they are not, the rest are clipped to zero.
  verdict run(std::span<const gradient> all, double scale, const check_options& options, bool skips = true) {
    const c10::NoGradGuard no_grad;
    const std::vector<batch> batches = gather(all, options);
    const double inverse = inverse_of(scale, options.divisor), max_norm = clip_limit(options);
    const bool clips = to_bits(max_norm) != 0;

    summary total;
    for (const batch& tensors : batches) {
      summary part = passes_for(tensors.device).measure(tensors, inverse, !clips && !is_one(inverse));
      if (!part.finite()) part.first_nonfinite = static_cast<std::uint32_t>(tensors.position(part.first_nonfinite));
      total.merge(part);
    }

    verdict result = decide(total, inverse, max_norm);
    if (clips && !skips && !result.finite) result.factor = 0;
    if (is_one(result.factor)) return result;
    for (const batch& tensors : batches) {
      if (clips) passes_for(tensors.device).multiply(tensors, result.factor);
      tensors.commit();
    }
    result.factor = 1;
    return result;
  }

 private:
  static bool is_one(double factor) { return to_bits(factor) == to_bits(1.0); }

  static double inverse_of(double scale, double divisor) {
    const default_float_mode mode;
    return detail::div(1.0, mul(opaque(scale), divisor));
  }

  static verdict decide(const summary& total, double inverse, double max_norm) {
    const default_float_mode mode;
    return verdict_on(total, 0, inverse, max_norm);
  }

  static std::vector<batch> gather(std::span<const gradient> all, const check_options& options) {
    std::vector<batch> batches;
    std::unordered_set<const c10::TensorImpl*> parameters;
    for (const gradient& next : all) {
      const at::Tensor& tensor = next.tensor();
      // Autograd gives some zero gradients no memory.
      if (tensor.numel() == 0 || tensor._is_zerotensor()) continue;
      if (next.has_parameter && !parameters.insert(next.owner.unsafeGetTensorImpl()).second) continue;
      if (format_of(tensor.scalar_type()) == dtype::float16 && !options.allow_float16)
        fail(next.describe(), " is float16, and would lose its small values to zero if unscaled: keep parameters in ",
             "float under an autocast_guard, or pass {.allow_float16 = true}");
      if (tensor.is_mkldnn()) fail(next.describe(), " has oneDNN's opaque layout: convert it with to_dense()");
      const auto found =
          std::find_if(batches.begin(), batches.end(), [&](const batch& on) { return on.device == tensor.device(); });
      (found != batches.end() ? *found : batches.emplace_back(tensor.device())).add(next);
    }
    return batches;
  }

  device_passes& passes_for(c10::Device device) {
    std::unique_ptr<device_passes>& chosen = passes_[device];
    if (chosen) return *chosen;
    const auto make_cuda = make_cuda_passes.load();
    if (own_kernels_ && device.is_cpu()) {
      chosen = std::make_unique<cpu_passes>();
    } else if (own_kernels_ && device.is_cuda() && make_cuda != nullptr) {
      const c10::DeviceGuard on_device{device};
      chosen = make_cuda();
    } else {
      chosen = std::make_unique<operation_passes>();
    }
    return *chosen;
  }

  bool own_kernels_;
  std::unordered_map<c10::Device, std::unique_ptr<device_passes>> passes_;
};

}  // namespace halfamp::detail::aten
