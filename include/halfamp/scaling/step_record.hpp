// The host's record of the memory that has been checked in a step.
#pragma once

#include <halfamp/core/tensor_list.hpp>

namespace halfamp::detail {

/// Most steps have one check, which costs only a reference to its list. Ranges are sorted in when another follows.
class step_record {
 public:
  [[nodiscard]] bool empty() const { return !any_; }

  /// Comes before each `add`, which then cannot fail.
  void prepare() {
    if (!latest_) return;
    latest_->for_each_used([&](std::size_t, const tensor_view& view) { seen_.add(view); });
    latest_.reset();
  }

  /// Follows `prepare`.
  void require_unseen(const std::shared_ptr<list_contents>& list) {
    if (!list || seen_.empty()) return;
    list->for_each_used([&](std::size_t index, const tensor_view& view) {
      if (seen_.find(view) != nullptr)
        fail(list->describe(index),
             ", was already checked or unscaled in this step: call update() after each step, abandon_step() after an "
             "interrupted one, or pass {.staging = true} for a buffer that was filled anew");
    });
  }

  void add(const std::shared_ptr<list_contents>& list) noexcept {
    latest_ = list;
    any_ = true;
  }

  void clear() {
    latest_.reset();
    seen_.clear();
    any_ = false;
  }

 private:
  std::shared_ptr<list_contents> latest_;
  range_map seen_;
  bool any_ = false;
};

}  // namespace halfamp::detail
