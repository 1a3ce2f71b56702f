// Makes allocations fail and counts their bytes. allocations.cpp replaces operator new in the test programs.
#pragma once

#include <cstddef>
#include <new>

namespace test {

/// The bytes that all threads now hold through operator new.
std::ptrdiff_t live_bytes() noexcept;

/// While it lives, this thread may allocate `allowed` times. From then on operator new fails, as when memory is out.
/// What the CUDA runtime allocates for itself is left out.
class memory_limit {
 public:
  explicit memory_limit(int allowed) noexcept;
  memory_limit(const memory_limit&) = delete;
  memory_limit& operator=(const memory_limit&) = delete;
  ~memory_limit();

  /// Whether an allocation has failed.
  [[nodiscard]] bool reached() const noexcept { return reached_; }

  /// Counts one allocation, and says whether it may be made.
  bool allows_one() noexcept {
    reached_ = allowed_ == 0;
    if (!reached_) --allowed_;
    return !reached_;
  }

 private:
  int allowed_;
  bool reached_ = false;
  memory_limit* outer_;
};

/// Calls `attempt()` with memory for `allowed` allocations. Returns false if it threw std::bad_alloc.
template <class Attempt>
bool succeeds_within(int allowed, Attempt&& attempt) {
  try {
    const memory_limit limit{allowed};
    attempt();
    return true;
  } catch (const std::bad_alloc&) {
    return false;
  }
}

/// Calls `attempt()` with memory for 0, 1, ... allocations until it succeeds, and `unchanged()` after each failure.
/// Returns the number of failures. Assertions allocate, so they belong in `unchanged`.
template <class Attempt, class Unchanged>
int fail_each_allocation(Attempt attempt, Unchanged unchanged) {
  int failures = 0;
  for (; !succeeds_within(failures, attempt); ++failures) unchanged();
  return failures;
}

/// The same with `attempt(object)` and `unchanged(object)`, on a new object from `make()` each time. No allocation is
/// passed over because a failed attempt left capacity behind, and `unchanged` may try again.
template <class Make, class Attempt, class Unchanged>
int fail_each_allocation(Make make, Attempt attempt, Unchanged unchanged) {
  for (int failures = 0;; ++failures) {
    auto object = make();
    if (succeeds_within(failures, [&] { attempt(object); })) return failures;
    unchanged(object);
  }
}

}  // namespace test
