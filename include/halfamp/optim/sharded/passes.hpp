// The parts of a sharded step that run where the memory is.
#pragma once

#include <halfamp/scaling/rank_exchange.hpp>

namespace halfamp::detail {

struct share_memory {
  /// Of this step's sums so far.
  summary total;
  /// A hash of the groups' options, where a captured graph sees a change.
  std::uint32_t options;
};

/// One pass adds this many ranks' gradients to the sums.
inline constexpr std::size_t ranks_in_pass = 4;

struct pass_over_ranks {
  /// How many of the operands after the sums it reads.
  int ranks;
  bool is_first, is_last;
};

/// Adds in the order of the ranks. The last pass also measures the sums.
struct add_ranks : measure {
  template <class T>
  using adding = signature<in_out<float>, in<T>, in<T>, in<T>, in<T>>;
  using signatures = one_of<adding<float>, adding<float16>, adding<bfloat16>>;

  pass_over_ranks pass;

  static std::uint8_t kind_of(dtype type) { return type == dtype::float32 ? 0 : type == dtype::float16 ? 1 : 2; }

  template <class Run>
  HALFAMP_DETAIL_INLINE void operator()(const Run& run, summary& total) const {
    HALFAMP_DETAIL_UNROLL
    for (int i = 0; i < run.packs(); ++i) {
      // The first pass loads the old sums too, so that the CPU fetches their memory ahead.
      const auto before = run.template load<0>(i);
      auto sum = run.template load<1>(i);
      if (!pass.is_first) sum = before + sum;
      if (pass.ranks > 1) sum = sum + run.template load<2>(i);
      if (pass.ranks > 2) sum = sum + run.template load<3>(i);
      if (pass.ranks > 3) sum = sum + run.template load<4>(i);
      run.template store<0>(i, sum);
    }
    if (pass.is_last) measure::operator()(run, total);
  }
};

template <class Scale>
struct make_adding {
  make_unscaling<Scale, measure> make;
  pass_over_ranks pass;

  HALFAMP_DETAIL_INLINE add_ranks operator()() const { return {make(), pass}; }
};

struct merge_into {
  summary* total;
  HALFAMP_DETAIL_INLINE void operator()(const summary& part) const { total->merge(part); }
};

/// Writes this rank's record, once all its sums are done.
template <class Scale>
struct record_sums {
  write_record<Scale> write;
  const share_memory* memory;
  std::uint32_t tensors;

  HALFAMP_DETAIL_INLINE void operator()() const {
    write_record<Scale> own = write;
    own.settings.setup = memory->options ^ tensors;
    own(memory->total);
  }
};

/// A row's kind is 0 for elements of two bytes, and 1 for four.
struct clear_bits {
  using signatures = one_of<signature<out<std::uint16_t>>, signature<out<std::uint32_t>>>;
  using partial = no_result;

  template <class Run>
  HALFAMP_DETAIL_INLINE void operator()(const Run& run, no_result&) const {
    HALFAMP_DETAIL_UNROLL
    for (int i = 0; i < run.packs(); ++i) run.template store<0>(i, typename Run::words{0});
  }
};

}  // namespace halfamp::detail
