// OpenMP's threads. Any file that is built with OpenMP offers them to the whole program, so that every other function
// is the same in every file, and the order of linking cannot choose among them.
#pragma once

#include <halfamp/core/config.hpp>

#include <atomic>
#include <cstddef>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace halfamp::detail {

struct thread_team {
  int (*default_size)();
  /// Calls `work(context, i)` for each i below `count`, on `size` threads.
  void (*share)(int size, std::size_t count, void (*work)(const void*, std::size_t), const void* context);
};

/// Null in a program without OpenMP.
HALFAMP_DETAIL_VISIBLE inline constinit std::atomic<const thread_team*> program_team{nullptr};

#ifdef _OPENMP
inline void share_with_openmp(int size, std::size_t count, void (*work)(const void*, std::size_t),
                              const void* context) {
#pragma omp parallel for num_threads(size) schedule(guided)
  for (std::size_t i = 0; i < count; ++i) work(context, i);
}

/// Visible, so that a library that has offered it stays loaded.
HALFAMP_DETAIL_VISIBLE inline constinit thread_team openmp_team{omp_get_max_threads, share_with_openmp};

/// Runs before the constructor of any static executor.
__attribute__((constructor(101))) inline void offer_openmp() { program_team = &openmp_team; }
#endif

}  // namespace halfamp::detail
