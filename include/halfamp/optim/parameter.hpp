// One tensor of an optimizer, and the arrays that are kept for it.
#pragma once

#include <halfamp/core/sequence.hpp>
#include <halfamp/optim/options.hpp>
#include <halfamp/optim/weight_form.hpp>

namespace halfamp::detail {

/// The arrays that a tensor may have.
enum : int {
  master_slot,
  first_moment_slot,
  first_scales_slot = first_moment_slot + int{max_moments},
  average_slot = first_scales_slot + int{max_moments},
  state_slots
};

/// An array that the caller owns has no `use_count`. One that is not kept, or has no elements, is null.
struct tensor_state {
  std::shared_ptr<std::byte> arrays[state_slots];
};

/// Tied weights share one.
struct parameter {
  tensor_view weights;
  tensor_view gradients;
  bool has_writable_gradients;
  tensor_options options;
  state_size size = state_size::full;
  bool has_master = false;
  /// How many of the rule's moments it has.
  int moments = 0;
  tensor_state state = {};
  /// In the executor's memory.
  std::int64_t* steps = nullptr;
  bool is_active = true;
  /// The first index that it was added under, and the others.
  std::size_t index = 0;
  sequence<std::size_t> repeats = {};
  /// The index that it had in the run that it resumes, which goes on choosing its random bits.
  std::optional<std::size_t> saved_index = {};
  /// Where it begins in a tensor that it is a share of. That chooses its random bits too.
  std::size_t first_element = 0;

  /// The index that chooses its random bits.
  [[nodiscard]] std::size_t random_index() const { return saved_index.value_or(index); }

  [[nodiscard]] std::byte* array(int slot) const { return state.arrays[slot].get(); }

  /// Whether its rule and its types call for an array. The average is the optimizer's choice.
  [[nodiscard]] bool needs(int slot) const {
    if (slot == master_slot) return has_master;
    if (slot < first_scales_slot) return slot - first_moment_slot < moments;
    return size == state_size::quarter && slot - first_scales_slot < moments;
  }

  [[nodiscard]] state_format format_of(int slot) const {
    if (size == state_size::full || slot == average_slot || (slot == master_slot && weights.type != dtype::bfloat16))
      return state_format::float32;
    if (size == state_size::half) return slot == master_slot ? state_format::remainder16 : state_format::bfloat16;
    if (slot == master_slot) return state_format::remainder8;
    return slot < first_scales_slot ? state_format::block_codes : state_format::block_scales;
  }

  [[nodiscard]] std::size_t count_of(int slot) const {
    return format_of(slot) == state_format::block_scales ? (weights.count + moment_block - 1) / moment_block
                                                         : weights.count;
  }

  [[nodiscard]] std::size_t bytes_of(int slot) const { return count_of(slot) * size_of(format_of(slot)); }
  [[nodiscard]] bool has_float_master() const { return has_master && format_of(master_slot) == state_format::float32; }

  /// The buffer that the caller has given for an array, or null.
  [[nodiscard]] float* given(int slot) const {
    if (slot == master_slot) return options.master;
    return slot < first_scales_slot ? options.moments[static_cast<std::size_t>(slot - first_moment_slot)] : nullptr;
  }

  /// Whether an array was in `state` before the tensor was added. It is used as it is, in any format.
  [[nodiscard]] bool is_lent(int slot) const {
    return array(slot) != nullptr && state.arrays[slot].use_count() == 0 && given(slot) == nullptr;
  }

  struct buffer {
    const char* role;
    tensor_view view;
  };

  struct buffer_list {
    buffer items[2 + state_slots];
    std::size_t size = 0;

    [[nodiscard]] const buffer* begin() const { return items; }
    [[nodiscard]] const buffer* end() const { return items + size; }
  };

  /// The buffers that the caller has given, and if `with_state` those that the optimizer has allocated, as bytes.
  [[nodiscard]] HALFAMP_DETAIL_APART buffer_list buffers(bool with_state) const {
    buffer_list list;
    list.items[list.size++] = {"weights", weights};
    if (is_active) list.items[list.size++] = {"gradients", gradients};
    for (int slot = 0; slot < state_slots; ++slot) {
      if (given(slot) != nullptr) {
        list.items[list.size++] = {slot == master_slot ? "master copy" : "moment",
                                   view_of(given(slot), weights.count, weights.name)};
      } else if (with_state ? array(slot) != nullptr : is_lent(slot)) {
        list.items[list.size++] = {"state", {array(slot), bytes_of(slot), dtype::float8_e5m2, weights.name}};
      }
    }
    return list;
  }

  /// A row that begins with the weights and the master copy.
  template <class Row, class... Others>
  [[nodiscard]] Row row_with(Others*... others) const {
    return {{const_cast<void*>(weights.data), array(master_slot), const_cast<std::remove_const_t<Others>*>(others)...},
            weights.count,
            static_cast<std::uint32_t>(random_index()),
            kind_of_form(weights.type, has_master)};
  }
};

}  // namespace halfamp::detail
