// The ranks of an NCCL communicator, for a sharded optimizer and for one verdict on all of them, with no wait on the
// host.
#pragma once

#include <halfamp/scaling/reducer.hpp>

#include <nccl.h>

#include <span>

namespace halfamp {

/// The second argument of `sharded_optimizer`, on a `cuda_executor`. Its collectives go on the executor's stream, and
/// can be captured in a graph. It does not own the communicator, and one that is not on the executor's device is
/// refused.
///
/// Do not use it between `ncclGroupStart` and `ncclGroupEnd`, where NCCL holds a collective back while the kernel that
/// reads its result goes ahead, and finds no finite verdict. Give each device its own thread or process instead.
class nccl_ranks {
 public:
  /// Waits for a non-blocking communicator that is still starting. Refuses a null one, and one that has failed.
  explicit nccl_ranks(ncclComm_t comm) : comm_(comm) {
    if (comm == nullptr) detail::fail("comm is null: give a communicator from ncclCommInitRank");
    require(settled_status(), "an earlier NCCL call");
    require(ncclCommCount(comm, &ranks_), "ncclCommCount");
    require(ncclCommCuDevice(comm, &device_), "ncclCommCuDevice");
  }

  [[nodiscard]] int rank() const {
    int own = 0;
    require(ncclCommUserRank(comm_, &own), "ncclCommUserRank");
    return own;
  }

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] int cuda_device() const { return device_; }

  /// As `reducer_for` describes it. Throws if the collective cannot be queued, or if an earlier one has failed since.
  void all_gather(const void* mine, void* all, std::size_t bytes, cudaStream_t stream) const {
    require(settled_status(), "an earlier NCCL call");
    require_queued(ncclAllGather(mine, all, bytes, ncclChar, comm_, stream), "ncclAllGather");
  }

  /// As `ranks_for` describes it, and throws in the same cases.
  void all_to_all(std::span<const std::span<const std::byte>> to, std::span<const std::span<std::byte>> from,
                  cudaStream_t stream) const {
    require(settled_status(), "an earlier NCCL call");
    require(ncclGroupStart(), "ncclGroupStart");
    ncclResult_t status = ncclSuccess;
    const auto goes_on = [&] { return status == ncclSuccess || status == ncclInProgress; };
    for (int other = 0; other < ranks_; ++other) {
      const auto at = static_cast<std::size_t>(other);
      if (goes_on() && !to[at].empty()) status = ncclSend(to[at].data(), to[at].size(), ncclChar, other, comm_, stream);
      if (goes_on() && !from[at].empty())
        status = ncclRecv(from[at].data(), from[at].size(), ncclChar, other, comm_, stream);
    }
    const ncclResult_t ended = ncclGroupEnd();  // after a failure too, or the thread would stay in the group
    require_queued(goes_on() ? ended : status, "a group of ncclSend and ncclRecv");
  }

 private:
  /// A non-blocking communicator returns before it has started, or before its work is on the stream. It takes no other
  /// call until then, and the next kernel must come after its work.
  [[nodiscard]] ncclResult_t settled_status() const {
    ncclResult_t status = ncclInProgress;
    while (status == ncclInProgress) require(ncclCommGetAsyncError(comm_, &status), "ncclCommGetAsyncError");
    return status;
  }

  void require_queued(ncclResult_t status, const char* call) const {
    require(status == ncclInProgress ? settled_status() : status, call);
  }

  static void require(ncclResult_t status, const char* call) {
    if (status != ncclSuccess)
      detail::fail(call, " failed with '", ncclGetErrorString(status), "': run with NCCL_DEBUG=WARN to see the cause");
  }

  ncclComm_t comm_;
  int ranks_ = 0;
  int device_ = 0;
};

/// The third argument of `check` and `unscale`, for a scaler on a `cuda_executor`: one `ncclAllGather` for each.
class nccl_reducer : public nccl_ranks {
 public:
  nccl_reducer(ncclComm_t comm, gradients layout) : nccl_ranks(comm), layout_(detail::checked_layout(layout)) {}

  [[nodiscard]] gradients layout() const { return layout_; }

 private:
  gradients layout_;
};

}  // namespace halfamp
