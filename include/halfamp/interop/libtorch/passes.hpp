// The two passes over one device's gradients, and their form on halfamp's kernels.
#pragma once

#include <halfamp/cpu/executor.hpp>
#include <halfamp/interop/libtorch/batch.hpp>
#include <halfamp/scaling/passes.hpp>

#include <ATen/Parallel.h>

#ifdef __CUDACC__
#include <halfamp/cuda/executor.cuh>

#include <c10/cuda/CUDAStream.h>
#endif

namespace halfamp::detail::aten {

class device_passes {
 public:
  virtual ~device_passes() = default;

  /// Sums the stored values up, and waits. One is not finite if its type cannot hold it once it is multiplied.
  virtual summary measure(const batch& tensors, double factor, bool also_multiply) = 0;
  virtual void multiply(const batch& tensors, double factor) = 0;
};

/// Leaves the factor's preparation to the executor, whose floating-point mode is known.
template <class Functor>
struct make_with_factor {
  double factor;

  HALFAMP_DETAIL_INLINE Functor operator()() const {
    if constexpr (std::is_same_v<Functor, detail::multiply>) {
      return {multiplier{factor}};
    } else {
      return Functor{detail::measure{multiplier{factor}, true}};
    }
  }
};

struct write_summary {
  summary* target;
  HALFAMP_DETAIL_INLINE void operator()(const summary& total) const { *target = total; }
};

template <executor Executor>
class kernel_passes : public device_passes {
 public:
  summary measure(const batch& tensors, double factor, bool also_multiply) override {
    const Executor& exec = current();
    const new_result<summary> result{exec};
    const write_summary finish{result.address};
    if (also_multiply) {
      engine_of(exec).reduce(tensors.rows(), make_with_factor<measure_and_multiply>{factor}, finish);
    } else {
      engine_of(exec).reduce(tensors.rows(), make_with_factor<detail::measure>{factor}, finish);
    }
    return result.value.get();
  }

  void multiply(const batch& tensors, double factor) override {
    engine_of(current()).map(tensors.rows(), make_with_factor<detail::multiply>{factor});
  }

 private:
  /// The executor, set to libtorch's present number of threads or stream.
  virtual const Executor& current() = 0;
};

class cpu_passes final : public kernel_passes<cpu_executor> {
  const cpu_executor& current() override {
    if (const int wanted = at::get_num_threads(); wanted != threads_) {
      exec_ = cpu_executor{wanted};
      threads_ = wanted;
    }
    return exec_;
  }

  int threads_ = 1;
  cpu_executor exec_{1};
};

/// Makes the device_passes for the current CUDA device. A file that nvcc compiles sets it for the whole program, so
/// that a scaler is the same type, with the same code, in every file.
HALFAMP_DETAIL_VISIBLE inline constinit std::atomic<std::unique_ptr<device_passes> (*)()> make_cuda_passes{nullptr};

#ifdef __CUDACC__
class cuda_passes final : public kernel_passes<cuda_executor> {
  const cuda_executor& current() override {
    exec_.set_stream(c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(exec_.device())));
    return exec_;
  }

  cuda_executor exec_{c10::cuda::getCurrentCUDAStream()};
};

inline std::unique_ptr<device_passes> new_cuda_passes() { return std::make_unique<cuda_passes>(); }
inline const bool offers_cuda_passes = (make_cuda_passes.store(new_cuda_passes), true);
#endif

}  // namespace halfamp::detail::aten
