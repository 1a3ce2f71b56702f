// A loss scaler's two passes over one device's gradients, and their form on halfamp's kernels.
#pragma once

#include <halfamp/interop/libtorch/batch.hpp>
#include <halfamp/interop/libtorch/executors.hpp>
#include <halfamp/scaling/passes.hpp>

namespace halfamp::detail::aten {

class device_passes {
 public:
  virtual ~device_passes() = default;

  /// Waits.
  virtual summary measure(const batch& tensors, const detail::measure& how, bool also_multiply) = 0;
  virtual void multiply(const batch& tensors, const detail::multiply& how) = 0;
};

struct write_summary {
  summary* target;
  HALFAMP_DETAIL_INLINE void operator()(const summary& total) const { *target = total; }
};

template <class Current>
class kernel_passes final : public device_passes {
 public:
  summary measure(const batch& tensors, const detail::measure& how, bool also_multiply) override {
    const auto& exec = current_.get();
    const new_result<summary> result{exec};
    const write_summary finish{result.address};
    if (also_multiply) {
      engine_of(exec).reduce(tensors.rows(), ready<measure_and_multiply>{{how}}, finish);
    } else {
      engine_of(exec).reduce(tensors.rows(), ready<detail::measure>{how}, finish);
    }
    return result.value.get();
  }

  void multiply(const batch& tensors, const detail::multiply& how) override {
    engine_of(current_.get()).map(tensors.rows(), ready<detail::multiply>{how});
  }

 private:
  Current current_;
};

using cpu_passes = kernel_passes<current_cpu>;

HALFAMP_DETAIL_VISIBLE inline constinit cuda_maker<device_passes> make_cuda_passes{nullptr};

#ifdef __CUDACC__
inline const bool offers_cuda_passes = offer<kernel_passes<current_cuda>>(make_cuda_passes);
#endif

}  // namespace halfamp::detail::aten
