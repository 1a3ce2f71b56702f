// Executors that follow libtorch's present number of threads, or its current stream.
#pragma once

#include <halfamp/cpu/executor.hpp>

#include <ATen/Parallel.h>

#ifdef __CUDACC__
#include <halfamp/cuda/executor.cuh>

#include <c10/cuda/CUDAStream.h>
#endif

namespace halfamp::detail::aten {

class current_cpu {
 public:
  using executor_type = cpu_executor;

  /// It is another executor once the number of threads has changed.
  const cpu_executor& get() {
    if (const int wanted = at::get_num_threads(); wanted != threads_) {
      exec_ = cpu_executor{wanted};
      threads_ = wanted;
    }
    return exec_;
  }

 private:
  int threads_ = 1;
  cpu_executor exec_{1};
};

#ifdef __CUDACC__
/// For the device that is current when it is made.
class current_cuda {
 public:
  using executor_type = cuda_executor;

  const cuda_executor& get() {
    exec_.set_stream(c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(exec_.device())));
    return exec_;
  }

 private:
  cuda_executor exec_{c10::cuda::getCurrentCUDAStream()};
};
#endif

/// Makes an `Interface` for the current CUDA device, or is null. A file that nvcc compiles sets it for the whole
/// program, so that a scaler or an optimizer is the same type, with the same code, in every file.
template <class Interface>
using cuda_maker = std::atomic<std::unique_ptr<Interface> (*)()>;

template <class Implementation, class Interface>
bool offer(cuda_maker<Interface>& maker) {
  maker.store([]() -> std::unique_ptr<Interface> { return std::make_unique<Implementation>(); });
  return true;
}

}  // namespace halfamp::detail::aten
