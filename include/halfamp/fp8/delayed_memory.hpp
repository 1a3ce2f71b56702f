// The parts of a delayed scaler that run where the memory is.
#pragma once

#include <halfamp/fp8/delayed_state.hpp>

namespace halfamp::detail {

/// A scaler's settings and state. Its history follows it: a ring of `capacity` amaxes, as bits.
struct delayed_memory {
  alignas(16) float scale;
  alignas(16) float inverse_scale;
  /// What the chosen amax is taken to.
  float top;
  amax_bits step;
  /// The largest in the history, which is searched again only when that one leaves it.
  std::uint32_t largest;
  std::uint32_t capacity;
  std::uint32_t size;
  /// Where the next amax goes.
  std::uint32_t next;
  amax_choice choice;
  std::int64_t nonfinite_steps;

  HALFAMP_DETAIL_INLINE std::uint32_t* history() { return reinterpret_cast<std::uint32_t*>(this + 1); }

  HALFAMP_DETAIL_INLINE void set_scale(float value) {
    scale = value;
    inverse_scale = detail::div(1.0F, value);
  }

  HALFAMP_DETAIL_INLINE void update() {
    const std::uint32_t amax = step.bits;
    if (!step.finite() && nonfinite_steps != INT64_MAX) ++nonfinite_steps;
    step = {};
    if (!is_usable_amax(amax)) return;

    const bool largest_leaves = size == capacity && history()[next] == largest;
    history()[next] = amax;
    next = next + 1 == capacity ? 0 : next + 1;
    if (size < capacity) ++size;
    if (amax >= largest) {
      largest = amax;
    } else if (largest_leaves) {
      find_largest();
    }
    set_scale(scale_for(top, choice == amax_choice::largest ? largest : amax));
  }

  HALFAMP_DETAIL_INLINE void find_largest() {
    amax_bits found;
    for (std::uint32_t i = 0; i < size; ++i) found.merge({history()[i]});
    largest = found.bits;
  }
};

template <dtype Format>
struct record_amax {
  delayed_memory* memory;
  quantized* result;
  delayed_call_options options;

  HALFAMP_DETAIL_INLINE void operator()(const amax_bits& amax) const {
    if (options.record) memory->step.merge(amax);
    amax.raise(options.set_if_nonfinite);
    *result = describe_quantized<Format>(memory->scale, amax);
  }
};

/// Derives the rest from a scale and a history that were written from outside.
struct resume_delayed {
  delayed_memory* memory;

  HALFAMP_DETAIL_INLINE void operator()() const {
    memory->set_scale(memory->scale);
    memory->find_largest();
  }
};

struct update_delayed {
  delayed_memory* memory;
  HALFAMP_DETAIL_INLINE void operator()() const { memory->update(); }
};

}  // namespace halfamp::detail
