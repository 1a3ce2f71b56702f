// The part of stream_cases.cuh that is compiled with --default-stream per-thread.
#include <halfamp/cuda/executor.cuh>

namespace test {

halfamp::cuda_executor default_executor_per_thread() { return {}; }
void set_null_stream_per_thread(halfamp::cuda_executor& exec) { exec.set_stream(nullptr); }
cudaStream_t stream_per_thread(const halfamp::cuda_executor& exec) { return exec.stream(); }

}  // namespace test
