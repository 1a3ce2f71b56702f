// The host's record of the memory that has been checked in a step.
#pragma once

#include <halfamp/core/tensor_list.hpp>

#include <algorithm>

namespace halfamp::detail {

/// Most steps have one check, which costs only a reference to its list. Ranges are sorted in when another follows.
class step_record {
 public:
  [[nodiscard]] bool empty() const { return !any_; }

  /// Comes before each `add`, which then cannot fail.
  void prepare() {
    if (!latest_) return;
    latest_->for_each_used([&](std::size_t, const tensor_view& view) { absorb(begin_of(view), end_of(view)); });
    latest_.reset();
  }

  /// Follows `prepare`.
  void require_unseen(const std::shared_ptr<list_contents>& list) {
    if (!list || end_by_begin_.empty()) return;
    list->for_each_used([&](std::size_t index, const tensor_view& view) {
      if (find(begin_of(view), end_of(view)) != end_by_begin_.end())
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
    end_by_begin_.clear();
    any_ = false;
  }

 private:
  using ranges = std::map<std::uintptr_t, std::uintptr_t>;

  ranges::iterator find(std::uintptr_t begin, std::uintptr_t end) {
    return find_overlap(end_by_begin_, begin, end, [](std::uintptr_t other_end) { return other_end; });
  }

  /// A staging buffer may overlap earlier ranges. Their nodes are reused, so that running out of memory loses none.
  void absorb(std::uintptr_t begin, std::uintptr_t end) {
    ranges::node_type node;
    for (auto other = find(begin, end); other != end_by_begin_.end(); other = find(begin, end)) {
      begin = std::min(begin, other->first);
      end = std::max(end, other->second);
      node = end_by_begin_.extract(other);
    }
    if (!node) return (void)end_by_begin_.emplace(begin, end);
    node.key() = begin;
    node.mapped() = end;
    end_by_begin_.insert(std::move(node));
  }

  std::shared_ptr<list_contents> latest_;
  ranges end_by_begin_;
  bool any_ = false;
};

}  // namespace halfamp::detail
