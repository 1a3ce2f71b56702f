// Warns when a step's verdict does not vouch for its gradients. It does not refuse, since a trainer may check its
// gradients before it copies them to the optimizer.
#pragma once

#include <halfamp/core/memory_space.hpp>
#include <halfamp/core/warning.hpp>

namespace halfamp::detail {

/// Each kind of warning comes once.
class verdict_watch {
 public:
  /// Comes before the step.
  void inspect(memory_space& space, const verdict_origin& origin, const std::shared_ptr<list_contents>& gradients) {
    if (!origin.is_captured && !warned_of_spent_) {
      const char* reason = origin.number == applied_ ? "has been applied already"
                           : origin.number < applied_ || space.checks.is_superseded(origin.number)
                               ? "is older than the latest check of these gradients"
                           : space.capturing() ? "was made before the capture, so every replay will use it"
                                               : nullptr;
      if (reason != nullptr) {
        warn(concat("step() was given a verdict that ", reason, ": check the gradients anew in each step"));
        warned_of_spent_ = true;
      }
    }
    if (!origin.is_sharded && !warned_of_unchecked_ && gradients) inspect_list(origin.list, gradients);
  }

  /// Comes after it.
  void note_applied(const verdict_origin& origin) noexcept {
    if (!origin.is_captured) applied_ = origin.number;
  }

 private:
  HALFAMP_DETAIL_APART void inspect_list(const list_reference& reference,
                                         const std::shared_ptr<list_contents>& gradients) {
    const auto checked = reference.get();
    if (checked == gradients || (!checked && !reference.was_empty())) return;
    if (checked && checked == covering_.get() && gradients == covered_.get()) return;

    range_map read;
    if (checked) checked->for_each_used([&](std::size_t index, const tensor_view& view) { read.add(view, index); });
    gradients->for_each_used([&](std::size_t index, const tensor_view& view) {
      const std::size_t covered = elements_read(checked.get(), read, view);
      if (warned_of_unchecked_ || covered == view.count) return;
      warn(concat("step() applies the gradients of ", gradients->describe(index), ", which its verdict has not checked",
                  covered == 0 ? "" : concat(" from element ", covered, " on"),
                  ": check a list that holds all of gradients()"));
      warned_of_unchecked_ = true;
    });
    covering_ = reference;
    covered_ = list_reference{gradients};
  }

  /// How many of a tensor's first elements were read, whole or in pieces, as its own type.
  static std::size_t elements_read(const list_contents* checked, const range_map& read, const tensor_view& view) {
    std::uintptr_t reached = begin_of(view);
    while (reached < end_of(view)) {
      const range_map::range* piece = read.find(reached, reached + 1);
      if (piece == nullptr || checked->entries[piece->index].type != view.type) break;
      reached = piece->end;
    }
    return (std::min(reached, end_of(view)) - begin_of(view)) / size_of(view.type);
  }

  std::uint64_t applied_ = 0;
  /// The one was seen to hold all of the other.
  list_reference covering_, covered_;
  bool warned_of_spent_ = false, warned_of_unchecked_ = false;
};

}  // namespace halfamp::detail
