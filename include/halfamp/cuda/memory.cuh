// One device's memory, and the stream on which all work on it is queued.
#pragma once

#include <halfamp/core/memory_space.hpp>
#include <halfamp/cuda/stream.cuh>

namespace halfamp::detail {

class cuda_memory : public memory_space {
 public:
  explicit cuda_memory(cudaStream_t stream) : device(current_device()), stream_(stream) {
    if (stream_.capturing())
      fail("a cuda_executor is being made while its stream is captured: do that before the capture begins");
  }

  const int device;

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }

  void set_stream(cudaStream_t stream) {
    const device_scope scope{device};
    stream_.set(stream);
  }

  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    const device_scope scope{device};
    const relaxed_capture_scope relaxed;
    void* block = nullptr;
    check_cuda(cudaMalloc(&block, bytes), "cudaMalloc");
    return {static_cast<std::byte*>(block), [](std::byte* address) {
              const relaxed_capture_scope relaxed_again;
              discard_cuda(cudaFree(address));
            }};
  }

  /// Large blocks come in pages of 2 MiB, so a few bytes more would cost most tensors a whole page.
  [[nodiscard]] bool wants_stagger() const override { return false; }

  void read(void* host, const void* from, std::size_t bytes) override {
    const device_scope scope{device};
    if (stream_.capturing())
      fail(
          "a value was asked for on the host while the stream is captured, and nothing runs then: give ptr() or "
          "scale_ptr() to a kernel, or ask after the graph has been launched");
    stream_.enqueue([&](cudaStream_t on) {
      check_cuda(cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, on), "cudaMemcpyAsync");
      check_cuda(cudaStreamSynchronize(on), "cudaStreamSynchronize");
    });
  }

  void write(void* to, const void* host, std::size_t bytes) override {
    const device_scope scope{device};
    stream_.enqueue([&](cudaStream_t on) {
      check_cuda(cudaMemcpyAsync(to, host, bytes, cudaMemcpyHostToDevice, on), "cudaMemcpyAsync");
      check_cuda(cudaStreamSynchronize(on), "cudaStreamSynchronize");
    });
  }

  void zero(void* to, std::size_t bytes) override {
    const device_scope scope{device};
    stream_.enqueue([&](cudaStream_t on) { check_cuda(cudaMemsetAsync(to, 0, bytes, on), "cudaMemsetAsync"); });
  }

  bool capturing() override {
    const device_scope scope{device};
    return stream_.capturing();
  }

 protected:
  template <class... Arguments>
  void launch(void (*kernel)(Arguments...), unsigned blocks, unsigned threads, const Arguments&... arguments) {
    const device_scope scope{device};
    void* addresses[] = {const_cast<Arguments*>(&arguments)...};
    stream_.enqueue([&](cudaStream_t on) {
      check_cuda(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, addresses, 0, on),
                 "cudaLaunchKernel");
    });
  }

 private:
  ordered_stream stream_;
};

}  // namespace halfamp::detail
