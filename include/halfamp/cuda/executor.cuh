// The executor for device memory.
#pragma once

#include <halfamp/core/executor.hpp>
#include <halfamp/cuda/engine.cuh>

namespace halfamp {

/// Queues kernels on a stream. In a step, only calls that return a host value wait, and the others can be captured in
/// a graph. Calls that set state up or load it may wait too, and are refused in a capture.
/// A cheap handle: its copies share their stream and scratch memory, and serve one calling thread at a time.
/// It must outlive the graphs that captured its work.
class cuda_executor {
 public:
  /// Works on the default stream.
  cuda_executor() : cuda_executor(nullptr) {}

  /// Works on the device that is current now, and no call changes which device is current. Allocates about 100 KiB.
  /// Refused while the stream is being captured.
  explicit cuda_executor(cudaStream_t stream) : engine_(std::make_shared<detail::cuda_engine>(stream)) {}

  // Moving copies, so that no handle is ever empty.
  cuda_executor(const cuda_executor&) = default;
  cuda_executor& operator=(const cuda_executor&) = default;

  /// Changes the stream of this handle, of its copies, and so of all that is built on it. The new stream waits for
  /// this executor's earlier work, and the host does not.
  void set_stream(cudaStream_t stream) { engine_->set_stream(stream); }

  [[nodiscard]] cudaStream_t stream() const { return engine_->stream(); }
  [[nodiscard]] int device() const { return engine_->device; }

 private:
  friend detail::access;
  [[nodiscard]] const std::shared_ptr<detail::cuda_engine>& inside() const { return engine_; }

  std::shared_ptr<detail::cuda_engine> engine_;
};

}  // namespace halfamp
