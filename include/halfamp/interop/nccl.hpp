// One verdict for all the ranks of an NCCL communicator, with no wait on the host.
#pragma once

#include <halfamp/scaling/reducer.hpp>

#include <nccl.h>

namespace halfamp {

/// The third argument of `check` and `unscale`, for a scaler on a `cuda_executor`: one `ncclAllGather` for each, on
/// the executor's stream. It can be captured in a graph. It does not own the communicator, and one that is not on
/// the executor's device is refused.
///
/// Do not check between `ncclGroupStart` and `ncclGroupEnd`, where NCCL holds the collective back while the kernel that
/// reads its result goes ahead, and finds no finite verdict. Give each device its own thread or process instead.
class nccl_reducer {
 public:
  /// Waits for a non-blocking communicator that is still starting. Refuses a null one, and one that has failed.
  nccl_reducer(ncclComm_t comm, gradients layout) : comm_(comm), layout_(detail::checked_layout(layout)) {
    if (comm == nullptr) detail::fail("comm is null: give a communicator from ncclCommInitRank");
    require(settled_status(), "an earlier NCCL call");
    require(ncclCommCount(comm, &ranks_), "ncclCommCount");
    require(ncclCommCuDevice(comm, &device_), "ncclCommCuDevice");
  }

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] gradients layout() const { return layout_; }
  [[nodiscard]] int cuda_device() const { return device_; }

  /// As `reducer_for` describes it. Throws if the collective cannot be queued, or if an earlier one has failed since.
  void all_gather(const void* mine, void* all, std::size_t bytes, cudaStream_t stream) const {
    require(settled_status(), "an earlier NCCL call");
    const ncclResult_t status = ncclAllGather(mine, all, bytes, ncclChar, comm_, stream);
    require(status == ncclInProgress ? settled_status() : status, "ncclAllGather");
  }

 private:
  /// A non-blocking communicator returns before it has started, or before its work is on the stream. It takes no other
  /// call until then, and the next kernel must come after its work.
  [[nodiscard]] ncclResult_t settled_status() const {
    ncclResult_t status = ncclInProgress;
    while (status == ncclInProgress) require(ncclCommGetAsyncError(comm_, &status), "ncclCommGetAsyncError");
    return status;
  }

  static void require(ncclResult_t status, const char* call) {
    if (status != ncclSuccess)
      detail::fail(call, " failed with '", ncclGetErrorString(status), "': run with NCCL_DEBUG=WARN to see the cause");
  }

  ncclComm_t comm_;
  gradients layout_;
  int ranks_ = 0;
  int device_ = 0;
};

}  // namespace halfamp
