// Checked calls into the CUDA runtime, and a guard for the calling thread's capture mode.
#pragma once

#include <halfamp/core/error.hpp>

#include <cuda_runtime.h>

namespace halfamp::detail {

inline void check_cuda(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();  // it is reported here, and must not turn up again in the caller's next check
  fail(call, " failed with ", cudaGetErrorName(status), ": ", cudaGetErrorString(status));
}

/// For destructors, which cannot throw. A fault of the device is sticky, so the next checked call reports it.
inline void discard_cuda(cudaError_t status) {
  if (status != cudaSuccess) (void)cudaGetLastError();
}

inline int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  return device;
}

/// Lets this thread allocate, free and wait while a stream is captured, which would otherwise end that capture.
class relaxed_capture_scope {
 public:
  relaxed_capture_scope() { discard_cuda(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  relaxed_capture_scope(const relaxed_capture_scope&) = delete;
  relaxed_capture_scope& operator=(const relaxed_capture_scope&) = delete;
  ~relaxed_capture_scope() { discard_cuda(cudaThreadExchangeStreamCaptureMode(&mode_)); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace halfamp::detail
