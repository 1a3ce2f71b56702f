// What the runtime's entry points (api_*.cpp) share: the lock, error handling and the device.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>

#include "contexts.h"
#include "program.h"
#include "stats.h"
#include "streams.h"

namespace cudasim {

namespace device {
constexpr int kMaxThreadsPerBlock = 1024, kMaxThreadsPerSm = 2048, kMaxBlocksPerSm = 32;
constexpr int kMaxBlockDim[] = {1024, 1024, 64}, kMaxGridDim[] = {2147483647, 65535, 65535};
constexpr int kSharedPerBlock = 48 << 10, kSharedPerBlockOptIn = 227 << 10, kSharedPerSm = 228 << 10;
constexpr int kMaxParamBytes = 32764;
}  // namespace device

std::recursive_mutex& api_mutex();
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local bool in_host_function = false;
inline bool exiting = false;

// Runs the body of an entry point under the lock. The body fails by throwing a cudaError_t.
template <class Body>
cudaError_t api_without_context(const Body& body) {
  const std::lock_guard lock(api_mutex());
  stats::add(&Counters::runtime_calls);
  try {
    if (in_host_function) throw cudaErrorNotPermitted;
    if (streams::sticky_error()) throw streams::sticky_error();
    body();
    return cudaSuccess;
  } catch (cudaError_t error) {
    return error == cudaErrorNotReady ? error : last_error = error;
  }
}

// Most entry points first make the thread's context, if it has none.
template <class Body>
cudaError_t api(const Body& body) {
  return api_without_context([&] {
    contexts::use_current();
    body();
  });
}

inline void require(bool condition, cudaError_t error = cudaErrorInvalidValue) {
  if (!condition) throw error;
}

template <class T>
T& output(T* pointer) {
  require(pointer);
  return *pointer;
}

[[noreturn]] inline void unimplemented(const std::string& what) { fail("unimplemented: " + what); }

// The storage of a __device__ or __constant__ variable, given its host-side shadow.
Allocation& symbol_storage(const void* symbol);
bool any_module_registered();

}  // namespace cudasim
