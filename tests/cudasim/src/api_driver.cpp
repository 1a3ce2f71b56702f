// The driver's calls for contexts, which a program finds through the runtime.
#include <cuda.h>

#include "api.h"

namespace cudasim {
namespace {

CUcontext handle_of(int context) { return reinterpret_cast<CUcontext>(u64(context + 1) << 4); }  // null for none

template <class Body>
CUresult driver_api(const Body& body) {
  const cudaError_t before = last_error, error = api_without_context(body);
  last_error = before;
  return CUresult(error);  // the two number their errors alike
}

CUresult get_current(CUcontext* context) {
  return driver_api([&] { output(context) = handle_of(contexts::top()); });
}

CUresult push_current(CUcontext context) {
  return driver_api([&] {
    const u64 device = (u64(context) >> 4) - 1;
    require(device < contexts::kDevices && contexts::depth + 1 < contexts::stack.size());
    contexts::stack[++contexts::depth] = int(device);
    contexts::use_current();
  });
}

CUresult pop_current(CUcontext* context) {
  // It works after a kernel's fault too, or the thread would stay on the device.
  const std::lock_guard lock(api_mutex());
  stats::add(&Counters::runtime_calls);
  if (contexts::top() == contexts::kNone) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = handle_of(contexts::top());
  contexts::top() = contexts::kNone;
  if (contexts::depth > 0) --contexts::depth;
  return CUDA_SUCCESS;
}

CUresult context_of(CUstream stream, CUcontext* context) {
  return driver_api([&] {
    require(contexts::top() != contexts::kNone, cudaErrorDeviceUninitialized);
    output(context) = handle_of(streams::get(stream).device);
  });
}

void* entry_point(const std::string& name) {
  if (name == "cuCtxGetCurrent") return reinterpret_cast<void*>(get_current);
  if (name == "cuCtxPushCurrent") return reinterpret_cast<void*>(push_current);
  if (name == "cuCtxPopCurrent") return reinterpret_cast<void*>(pop_current);
  if (name == "cuStreamGetCtx") return reinterpret_cast<void*>(context_of);
  unimplemented("driver function " + name);
}

}  // namespace

extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  return api([&] {
    output(function) = entry_point(name);
    if (status) *status = cudaDriverEntryPointSuccess;
  });
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, status);
}

}  // extern "C"
}  // namespace cudasim
