// The one functor behind every finiteness test and norm, on every executor.
#pragma once

#include <halfamp/core/tensor_list.hpp>
#include <halfamp/ops/multiplier.hpp>
#include <halfamp/ops/summary.hpp>

namespace halfamp::detail {

/// Sums up a list as it is stored. A value counts as not finite if it would be so once multiplied.
struct measure {
  using formats = any_format;
  using partial = summary;
  static constexpr int streams = 1;
  static constexpr unsigned reads = 1, writes = 0;

  multiplier factor;
  /// Whether the product must fit the element's own type, and not just a float or a double.
  bool in_element_type;

  template <class Run>
  HALFAMP_DETAIL_INLINE void operator()(const Run& run, summary& total) const {
    using pack = typename Run::pack;
    using value = typename pack::value;
    typename pack::peak peak;
    pack squares = pack::filled(0);
    HALFAMP_DETAIL_UNROLL
    for (int i = 0; i < run.packs(); ++i) {
      const pack x = run.template load<0>(i);
      peak.see(x);
      squares.add_product(x, x);
    }

    const auto top = peak.bits();
    total.see_peak(magnitude_bits(convert_in_kernel<double>(detail::bit_cast<value>(top))));
    // Rounding keeps order, so the largest value overflows if any does.
    if (magnitude_bits(factor(detail::bit_cast<value>(top))) >= first_overflow<Run::signature::format(0)>()) {
      total.see_nonfinite(run.index());
    } else if (top == 0 || (to_bits(1 / range<value>::limit) <= top && top <= to_bits(+range<value>::limit))) {
      total.medium = add(total.medium, convert_in_kernel<double>(squares.total()));
    } else if constexpr (has_extremes(Run::signature::format(0))) {
      add_extreme(run, top > to_bits(value{1}), total);
    }
  }

 private:
  /// A run whose largest magnitude lies between 1 / limit and limit has squares that neither overflow nor lose
  /// anything that counts. Any other is summed again, brought into that range by `step`.
  template <real T>
  struct range {
    static constexpr T limit = static_cast<T>(sizeof(T) == 4 ? 0x1p45 : 0x1p400);
    static constexpr T step = static_cast<T>(sizeof(T) == 4 ? 0x1p100 : summary::range_step);
  };

  HALFAMP_HOST_DEVICE static constexpr bool has_extremes(dtype format) {
    return size_of(format) >= 4 || format == dtype::bfloat16;
  }

  template <real T>
  HALFAMP_DETAIL_INLINE static bits_t<real_format<T>> magnitude_bits(T x) {
    return opaque_bits(x) & encoding<real_format<T>>::magnitude_mask;
  }

  /// The bits of the least float, or double for doubles, that is too large.
  template <dtype Format>
  [[nodiscard]] HALFAMP_DETAIL_INLINE auto first_overflow() const {
    constexpr auto infinity = encoding < Format == dtype::float64 ? Format : dtype::float32 > ::first_nonfinite;
    if constexpr (size_of(Format) == 2) {
      constexpr std::uint32_t half_a_step = 1U << (22 - encoding<Format>::mantissa_bits);
      return in_element_type ? largest_bits<Format> + half_a_step : infinity;
    } else {
      return infinity;
    }
  }

  template <class Run>
  HALFAMP_DETAIL_INLINE static void add_extreme(const Run& run, bool is_large, summary& total) {
    using pack = typename Run::pack;
    using value = typename pack::value;
    constexpr value up = range<value>::step, down = 1 / up;
    const pack scale = pack::filled(is_large ? down : up);
    pack squares = pack::filled(0);
    HALFAMP_DETAIL_UNROLL
    for (int i = 0; i < run.packs(); ++i) {
      const pack x = run.template load<0>(i) * scale;
      squares.add_product(x, x);
    }

    const auto sum = convert_in_kernel<double>(squares.total());
    if constexpr (std::is_same_v<value, float>) {
      total.medium = add(total.medium, mul(sum, is_large ? double{up} * double{up} : double{down} * double{down}));
    } else {
      total.large = add(total.large, is_large ? sum : 0.0);
      total.small = add(total.small, is_large ? 0.0 : sum);
    }
  }
};

/// Makes the `measure` that multiplies by nothing.
struct measure_as_stored {
  HALFAMP_DETAIL_INLINE measure operator()() const { return {multiplier{1.0}, false}; }
};

}  // namespace halfamp::detail
