// The host's record of an optimizer's tensors, which keeps any two of their buffers apart.
#pragma once

#include <halfamp/core/tensor_list.hpp>
#include <halfamp/optim/parameter.hpp>

namespace halfamp::detail {

/// Tensors move one by one, and one's new memory may be what another had before. So after a move, overlaps are looked
/// for only when the tensors are next used together.
class parameter_list {
 public:
  [[nodiscard]] const tensor_list& gradients() const { return gradients_; }
  [[nodiscard]] std::size_t size() const { return place_by_index_.size(); }
  /// Counts the changes.
  [[nodiscard]] std::uint64_t version() const { return version_; }

  /// Each once, in the order of `add`.
  [[nodiscard]] std::span<const parameter> all() const { return parameters_.view(); }

  [[nodiscard]] const parameter& operator[](std::size_t index) const {
    (void)gradients_[index];  // refuses an index past the end
    return parameters_[place_by_index_[index]];
  }

  [[nodiscard]] HALFAMP_DETAIL_APART std::string describe(std::size_t index) const {
    return concat("tensor ", index, ", '", gradients_[index].name, '\'');
  }

  [[nodiscard]] tensor_view named_weights(const parameter& tensor) const {
    return {tensor.weights.data, tensor.weights.count, tensor.weights.type, gradients_[tensor.index].name};
  }

  /// Refuses overlaps that moves have left.
  void require_apart() {
    if (!is_stale_) return;
    taken_.clear();
    for (const parameter& tensor : parameters_) {
      require_free(tensor, named_weights(tensor));
      take(tensor);
    }
    is_stale_ = false;
  }

  /// The earlier tensor that this one repeats exactly, if any. Refuses every other overlap.
  [[nodiscard]] HALFAMP_DETAIL_APART const parameter* find_tied(const parameter& added) {
    require_apart();
    if (const range_map::range* found = taken_.find(added.weights)) {
      const parameter& other = (*this)[found->index];
      if (is_same_range(other.weights, added.weights) && is_same_range(other.gradients, added.gradients) &&
          other.options == added.options)
        return &other;
    }
    require_free(added, added.weights);
    return nullptr;
  }

  /// Gives the next index to a tensor, or to the one that it is `tied` to. `fill()` is called once nothing else can
  /// fail, so that running out of memory leaves the caller's buffers alone.
  template <class Fill>
  HALFAMP_DETAIL_APART void add(parameter&& added, const parameter* tied, const Fill& fill) {
    const std::size_t place = tied != nullptr ? place_by_index_[tied->index] : parameters_.size();
    const tensor_view& view = added.gradients;
    list_contents::entry entry{view.data,
                               view.count,
                               view.type,
                               added.has_writable_gradients,
                               tied != nullptr ? tied->index : size(),
                               std::string{view.name}};
    entry.active = tied == nullptr || tied->is_active;
    list_contents& list = access::edit(gradients_);
    list.prepare_to_append();
    place_by_index_.make_room();
    if (tied != nullptr) {
      parameters_[place].repeats.push_back(size());
    } else {
      parameters_.make_room();
      added.index = size();
      added.weights.name = added.gradients.name = {};  // the list keeps the name
      is_stale_ = true;
      take(added);
      fill(added);
      is_stale_ = false;
      parameters_.push_back(std::move(added));
    }
    list.append(std::move(entry));
    list.source = source_;
    place_by_index_.push_back(+place);
    ++version_;
  }

  /// After this, `change` cannot fail.
  void prepare_to_change() { access::edit(gradients_); }

  /// Calls `edit(parameter&)`, which must not throw.
  template <class Edit>
  void change(std::size_t index, const Edit& edit) {
    list_contents& list = access::edit(gradients_);
    parameter& tensor = parameters_[place_by_index_[index]];
    edit(tensor);
    list.replace(tensor.index, tensor.gradients, tensor.has_writable_gradients, tensor.is_active);
    for (const std::size_t repeat : tensor.repeats)
      list.replace(repeat, tensor.gradients, tensor.has_writable_gradients, tensor.is_active);
    is_stale_ = true;
    ++version_;
  }

 private:
  void require_free(const parameter& tensor, const tensor_view& named) const {
    for (const auto& [role, view] : tensor.buffers(true))
      if (const range_map::range* other = taken_.find(view))
        fail("the ", role, " of ", detail::describe(named), " overlap the ", other->role, " of ",
             describe(other->index),
             ": give separate buffers, or for tied weights the same weights, gradients and options");
  }

  void take(const parameter& tensor) {
    for (const auto& [role, view] : tensor.buffers(true)) taken_.add(view, tensor.index, role);
  }

  sequence<parameter> parameters_;
  sequence<std::size_t> place_by_index_;
  const std::shared_ptr<tensor_list> source_{new tensor_list};
  tensor_list& gradients_ = *source_;
  std::uint64_t version_ = 0;
  /// Every buffer by its address, unless it is stale.
  range_map taken_;
  bool is_stale_ = false;
};

}  // namespace halfamp::detail
