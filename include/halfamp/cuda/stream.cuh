// The stream that an executor works on, and the order of its work across streams, threads and graphs.
#pragma once

#include <halfamp/cuda/device.cuh>

#include <mutex>
#include <optional>

namespace halfamp::detail {

/// None for a stream that is not captured.
using capture_id = std::optional<unsigned long long>;

inline capture_id capture_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check_cuda(cudaStreamGetCaptureInfo(stream, &status, &id), "cudaStreamGetCaptureInfo");
  return status == cudaStreamCaptureStatusNone ? capture_id{} : id;
}

/// A place in a stream's work.
class stream_mark {
 public:
  explicit stream_mark(const device_context& device) : device_(device) {
    check_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  }

  stream_mark(const stream_mark&) = delete;
  stream_mark& operator=(const stream_mark&) = delete;

  ~stream_mark() {
    const device_scope scope{device_};
    discard_cuda(cudaEventDestroy(event_));
  }

  /// It follows work that has been queued, so it does not throw. Only a fault of the device or a broken capture makes
  /// it fail, and the next checked call reports those.
  void record(cudaStream_t stream, unsigned flags = cudaEventRecordDefault) noexcept {
    discard_cuda(cudaEventRecordWithFlags(event_, stream, flags));
  }

  void hold_up(cudaStream_t stream, unsigned flags = cudaEventWaitDefault) {
    check_cuda(cudaStreamWaitEvent(stream, event_, flags), "cudaStreamWaitEvent");
  }

  void hold_up_host() {
    const relaxed_capture_scope relaxed;
    check_cuda(cudaEventSynchronize(event_), "cudaEventSynchronize");
  }

 private:
  device_context device_;
  cudaEvent_t event_ = nullptr;
};

/// All of an executor's work shares state and scratch memory, so each piece waits, on the device, for the one before
/// it. An event marks the end of the latest, because its stream may be gone by then, or be another thread's, or be
/// unknown, as that of a replay is. A graph waits for that event and records it only on request: CUDA allows no event
/// nodes in the body of a conditional node, or in a graph that the device launches.
///
/// Its device must be current in every call, and no stream is null.
class ordered_stream {
 public:
  /// A stream, and its capture at that time.
  struct target {
    cudaStream_t stream;
    capture_id capture;
  };

  ordered_stream(const device_context& device, cudaStream_t stream)
      : stream_(stream), last_work_(device), last_captured_work_(device) {}

  [[nodiscard]] cudaStream_t get() const {
    const std::lock_guard lock{mutex_};
    return stream_;
  }

  /// The wait is queued at once, so that the caller's own kernels on the new stream see the results too.
  void set(cudaStream_t stream) {
    const std::lock_guard lock{mutex_};
    const target next{stream, capture_of(stream)};
    // Nothing in such a graph could wait for the old stream.
    if (next.capture && next.capture != last_capture_ && !orders_replays_) last_work_.hold_up_host();
    const bool leaves_replays = has_unmarked_graph_ && stream != stream_;
    wait_for_last_work(next);
    has_left_replays_ = has_left_replays_ || leaves_replays;
    stream_ = stream;
  }

  /// Comes before a copy that the host waits for. No event marks the replays on a stream that has been left.
  void wait_for_left_replays() {
    std::unique_lock lock{mutex_};
    if (!has_left_replays_) return;
    lock.unlock();
    check_cuda(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
    lock.lock();
    has_left_replays_ = false;
  }

  void order_replays(bool wanted) {
    const std::lock_guard lock{mutex_};
    orders_replays_ = wanted;
  }

  /// Comes before work is queued.
  void follow(const target& on) {
    const std::lock_guard lock{mutex_};
    // Only a plain stream that no graph competes with is sure to hold the latest work already.
    if (on.capture || last_capture_ || on.stream == cudaStreamPerThread) wait_for_last_work(on);
  }

  /// Comes after it.
  void mark(const target& on) noexcept {
    const std::lock_guard lock{mutex_};
    if (!on.capture) return last_work_.record(on.stream);
    if (orders_replays_) last_work_.record(on.stream, cudaEventRecordExternal);
    has_unmarked_graph_ = has_unmarked_graph_ || !orders_replays_;
    last_captured_work_.record(on.stream);
  }

 private:
  void wait_for_last_work(const target& on) {
    if (!on.capture) return last_work_.hold_up(on.stream);
    if (on.capture == last_capture_) return last_captured_work_.hold_up(on.stream);
    if (orders_replays_) last_work_.hold_up(on.stream, cudaEventWaitExternal);
    last_captured_work_.record(on.stream);
    last_capture_ = on.capture;
  }

  mutable std::mutex mutex_;  // a result may be read on another thread
  cudaStream_t stream_;
  stream_mark last_work_;
  /// Orders the branches of `last_capture_`, by the edges of its graph.
  stream_mark last_captured_work_;
  capture_id last_capture_;
  bool orders_replays_ = false, has_unmarked_graph_ = false, has_left_replays_ = false;
};

}  // namespace halfamp::detail
