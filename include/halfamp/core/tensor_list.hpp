// A list of the caller's tensors, of any element types.
#pragma once

#include <halfamp/core/access.hpp>
#include <halfamp/core/tensor_view.hpp>
#include <halfamp/engine/rows.hpp>

#include <map>
#include <memory>
#include <span>
#include <vector>

namespace halfamp {
namespace detail {

/// The signatures of a tensor_list's rows, whose `kind` is their dtype.
using any_format = signatures<signature<dtype::float32>, signature<dtype::float64>, signature<dtype::float16>,
                              signature<dtype::bfloat16>, signature<dtype::float8_e4m3>, signature<dtype::float8_e5m2>>;

inline row<1> row_of(const tensor_view& view, std::size_t index = 0, std::uint64_t start = 0) {
  return {{const_cast<void*>(view.data)},
          view.count,
          start,
          static_cast<std::uint32_t>(index),
          static_cast<std::uint8_t>(view.type)};
}

/// The entry of a map from the starts of disjoint ranges that overlaps [begin, end), or the map's end.
template <class Map, class EndOf>
auto find_overlap(Map& ranges, const typename Map::key_type& begin, const typename Map::key_type& end,
                  const EndOf& end_of_entry) {
  const auto after = ranges.lower_bound(end);
  return after != ranges.begin() && end_of_entry(std::prev(after)->second) > begin ? std::prev(after) : ranges.end();
}

/// What a list holds. It never changes while it is shared, so holding it is a cheap way to remember a list.
struct list_contents {
  struct entry {
    const void* data;
    std::size_t count;
    dtype type;
    bool writable;
    std::string name;
    bool replicated = false;
  };

  std::vector<entry> entries;
  /// The work: empty tensors and repeats have no row.
  std::vector<row<1>> rows;
  std::map<std::uintptr_t, std::size_t> index_by_address;
  bool has_replicated = false;

  [[nodiscard]] tensor_view view(std::size_t index) const {
    const entry& at = entries[index];
    return {at.data, at.count, at.type, at.name};
  }

  [[nodiscard]] std::string describe(std::size_t index) const {
    return concat("tensor ", index, ", ", detail::describe(view(index)));
  }

  /// The tensor that shares memory with this one, if any does.
  [[nodiscard]] const std::size_t* overlapping(const tensor_view& other) const {
    if (other.count == 0) return nullptr;
    const auto found = find_overlap(index_by_address, begin_of(other), end_of(other),
                                    [&](std::size_t index) { return end_of(view(index)); });
    return found == index_by_address.end() ? nullptr : &found->second;
  }
};

inline std::span<const row<1>> rows_of(const std::shared_ptr<list_contents>& contents) {
  return contents ? contents->rows : std::span<const row<1>>{};
}

}  // namespace detail

/// Views of the caller's memory, which must outlive their use. Build it once: each `add` takes logarithmic time, and
/// an unchanged list costs nothing to use again.
///
/// Each `add` takes the next index, an empty tensor too. The same range added twice (tied weights) counts once, under
/// its first index. Refused: any other overlap, a null pointer with a count, an address that is not aligned for its
/// element, more than 2^44 elements in a tensor, and more than 2^31 tensors.
class tensor_list {
 public:
  /// Through a pointer to const, a tensor can be read but not unscaled.
  template <class T>
  void add(T* data, std::size_t count, std::string_view name = {}) {
    insert(detail::view_of(data, count, name), !std::is_const_v<T>);
  }

  /// Anything contiguous, such as std::vector, std::span, thrust::device_vector or cuda::std::span.
  template <detail::memory_range Range>
  void add(Range&& range, std::string_view name = {}) {
    detail::require_lasting<Range>();
    add(detail::data_of(range), static_cast<std::size_t>(std::size(range)), name);
  }

  /// For a type that is known only at run time.
  void add(void* data, std::size_t count, dtype type, std::string_view name = {}) {
    insert({data, count, type, name}, true);
  }

  template <class = void>  // a template, so that nullptr picks the one above
  void add(const void* data, std::size_t count, dtype type, std::string_view name = {}) {
    insert({data, count, type, name}, false);
  }

  /// Says that other ranks hold the same values as this tensor, such as a norm layer's gradient beside sharded ones.
  /// It then counts once in a norm across ranks. Mark it on each rank that holds it.
  void mark_replicated(std::integral auto index) {
    const std::size_t* first_twin = (*this)[index].count == 0 ? nullptr : contents_->overlapping((*this)[index]);
    if (first_twin == nullptr) return;
    const std::size_t marked = *first_twin;
    unshare();
    contents_->entries[marked].replicated = contents_->has_replicated = true;
  }

  void clear() { contents_.reset(); }

  [[nodiscard]] std::size_t size() const { return contents_ ? contents_->entries.size() : 0; }
  [[nodiscard]] bool empty() const { return size() == 0; }

  /// A tensor as it was added, as in `list[verdict.first_nonfinite].name`. The name is valid until the list changes.
  [[nodiscard]] tensor_view operator[](std::integral auto index) const {
    if (std::cmp_less(index, 0) || std::cmp_greater_equal(index, size()))
      detail::fail("there is no tensor ", index, " in a list of ", size(), ": give an index from 0 to below that");
    return contents_->view(static_cast<std::size_t>(index));
  }

 private:
  friend detail::access;

  /// Null for an empty list.
  [[nodiscard]] const std::shared_ptr<detail::list_contents>& inside() const { return contents_; }

  void unshare() {
    if (!contents_) contents_ = std::make_shared<detail::list_contents>();
    if (contents_.use_count() > 1) contents_ = std::make_shared<detail::list_contents>(*contents_);
  }

  void insert(const tensor_view& view, bool writable) {
    detail::validate(view);
    const std::size_t index = size();
    if (index >> 31 != 0) detail::fail("a list holds at most 2^31 tensors: use several lists");
    const std::size_t* twin = contents_ ? contents_->overlapping(view) : nullptr;
    if (twin != nullptr) {
      const tensor_view other = contents_->view(*twin);
      if (other.data != view.data || other.count != view.count || other.type != view.type)
        detail::fail(detail::describe(view), " overlaps ", contents_->describe(*twin),
                     ": add separate ranges, or exactly the same one for tied weights");
    }

    detail::list_contents::entry entry{view.data, view.count, view.type, writable, std::string{view.name}};
    unshare();
    contents_->entries.push_back(std::move(entry));
    if (view.count == 0 || twin != nullptr) return;
    auto& rows = contents_->rows;
    rows.push_back(detail::row_of(view, index, rows.empty() ? 0 : detail::next_start(rows.back())));
    contents_->index_by_address.emplace_hint(contents_->index_by_address.end(), detail::begin_of(view), index);
  }

  std::shared_ptr<detail::list_contents> contents_;
};

}  // namespace halfamp
