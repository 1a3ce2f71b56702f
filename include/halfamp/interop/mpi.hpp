// One verdict for all the ranks of an MPI communicator.
#pragma once

#include <halfamp/halfamp.hpp>

#include <mpi.h>

namespace halfamp {

/// The third argument of `loss_scaler::check` and `unscale`: one `MPI_Allgather` of host memory for each. It serves
/// any executor, with no need for a CUDA-aware MPI. It does not own the communicator, and making one sends nothing.
///
/// A failed `MPI_Allgather` throws `halfamp::error`, whatever error handler the communicator has. For that, the first
/// check on a communicator duplicates it. The duplicate serves all its reducers, and is freed with it.
class mpi_reducer {
 public:
  /// Refused: MPI that is not running, MPI_COMM_NULL, and an intercommunicator.
  mpi_reducer(MPI_Comm comm, gradients layout) : comm_(comm), layout_(detail::checked_layout(layout)) {
    require_running();
    if (comm == MPI_COMM_NULL) detail::fail("comm is MPI_COMM_NULL: give a communicator that this rank belongs to");
    int is_inter = 0;
    require(MPI_Comm_test_inter(comm, &is_inter), "MPI_Comm_test_inter");
    if (is_inter != 0) detail::fail("comm is an intercommunicator: join its groups with MPI_Intercomm_merge");
    require(MPI_Comm_size(comm, &ranks_), "MPI_Comm_size");
  }

  [[nodiscard]] int ranks() const { return ranks_; }
  [[nodiscard]] gradients layout() const { return layout_; }

  /// As `reducer_for` describes it. Waits for every rank.
  void all_gather(const void* mine, void* all, std::size_t bytes) const {
    require_running();
    if (!std::in_range<int>(bytes)) detail::fail("bytes is ", bytes, ": MPI_Allgather takes less than 2^31");
    const auto count = static_cast<int>(bytes);
    require(MPI_Allgather(mine, count, MPI_BYTE, all, count, MPI_BYTE, duplicate()), "MPI_Allgather");
  }

 private:
  static void require_running() {
    int started = 0, ended = 0;
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (started == 0 || ended != 0)
      detail::fail("MPI is not running: use an mpi_reducer between MPI_Init and MPI_Finalize");
  }

  /// MPI's default handler ends the program. A handler belongs to a communicator and so to all threads, which is why
  /// only a duplicate may get another one. It is kept as an attribute, since reducers come and go in each step.
  [[nodiscard]] MPI_Comm duplicate() const {
    void* attribute = nullptr;
    int found = 0;
    require(MPI_Comm_get_attr(comm_, duplicate_key(), &attribute, &found), "MPI_Comm_get_attr");
    if (found != 0) return comm_in(attribute);
    MPI_Comm made = MPI_COMM_NULL;
    require(MPI_Comm_dup(comm_, &made), "MPI_Comm_dup");
    require(MPI_Comm_set_errhandler(made, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    attribute = reinterpret_cast<void*>(std::intptr_t{MPI_Comm_c2f(made)});
    require(MPI_Comm_set_attr(comm_, duplicate_key(), attribute), "MPI_Comm_set_attr");
    return made;
  }

  HALFAMP_DETAIL_VISIBLE static int duplicate_key() {
    static const int key = [] {
      int made = MPI_KEYVAL_INVALID;
      require(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, free_duplicate, &made, nullptr), "MPI_Comm_create_keyval");
      return made;
    }();
    return key;
  }

  static MPI_Comm comm_in(void* attribute) {
    return MPI_Comm_f2c(static_cast<MPI_Fint>(reinterpret_cast<std::intptr_t>(attribute)));
  }

  /// MPI_Finalize may delete the attributes of MPI_COMM_WORLD when it takes no more calls.
  static int free_duplicate(MPI_Comm, int, void* attribute, void*) {
    int ended = 0;
    MPI_Finalized(&ended);
    if (ended != 0) return MPI_SUCCESS;
    MPI_Comm comm = comm_in(attribute);
    return MPI_Comm_free(&comm);
  }

  static void require(int status, const char* name) {
    if (status == MPI_SUCCESS) return;
    char text[MPI_MAX_ERROR_STRING] = {};
    int length = 0;
    MPI_Error_string(status, text, &length);
    detail::fail(name, " failed with ", std::string_view{text, static_cast<std::size_t>(length)},
                 ": other ranks may still be waiting in it, so end the job or make a new communicator");
  }

  MPI_Comm comm_;
  gradients layout_;
  int ranks_ = 0;
};

}  // namespace halfamp
