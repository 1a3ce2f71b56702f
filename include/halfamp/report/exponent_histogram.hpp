// How a tensor's values spread over the powers of two, and what a format would make of them.
#pragma once

#include <halfamp/core/arithmetic.hpp>
#include <halfamp/core/error.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>

namespace halfamp {
namespace detail {

/// The magnitudes that a format holds.
struct format_range {
  /// The exponents of the smallest positive value and of the smallest normal one.
  int smallest;
  int smallest_normal;
  double largest;
};

template <dtype Format>
constexpr format_range range_of() {
  using format = encoding<Format>;
  return {1 - format::bias - format::mantissa_bits, 1 - format::bias,
          detail::bit_cast<double>(convert_bits<dtype::float64, Format>(format::first_nonfinite - 1))};
}

constexpr format_range range_of(dtype format) {
  switch (format) {
    case dtype::float32: return range_of<dtype::float32>();
    case dtype::float64: return range_of<dtype::float64>();
    case dtype::float16: return range_of<dtype::float16>();
    case dtype::bfloat16: return range_of<dtype::bfloat16>();
    case dtype::float8_e4m3: return range_of<dtype::float8_e4m3>();
    case dtype::float8_e5m2: return range_of<dtype::float8_e5m2>();
  }
  fail("the format is ", static_cast<int>(format), ": give one of halfamp::dtype's values");
}

}  // namespace detail

/// The scales from `low` to `high`, both included.
struct scale_range {
  double low = 1;
  double high = 1;
};

/// A plain host value. Shares are of the values that are finite and not zero, and are 0 if there are none.
/// A `scale` multiplies the values as they were counted. It must be finite and above 0.
struct exponent_histogram {
  static constexpr int min_exponent = -149;
  static constexpr int max_exponent = 127;

  /// `bins[e - min_exponent]` counts the magnitudes from 2^e to below 2^(e+1). A double that lies outside a float's
  /// range is counted in the bin at that end.
  std::array<std::uint64_t, max_exponent - min_exponent + 1> bins = {};
  std::uint64_t zeros = 0;
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
  /// The largest finite magnitude, exactly.
  double max_abs = 0;

  /// The count in the bin of any exponent.
  [[nodiscard]] std::uint64_t at(int exponent) const {
    return exponent < min_exponent || exponent > max_exponent ? 0
                                                              : bins[static_cast<std::size_t>(exponent - min_exponent)];
  }

  /// The values that are finite and not zero.
  [[nodiscard]] std::uint64_t nonzero() const { return std::accumulate(bins.begin(), bins.end(), std::uint64_t{0}); }

  /// All values.
  [[nodiscard]] std::uint64_t count() const { return nonzero() + zeros + nans + infinities; }

  /// The lowest exponent of a value, once the smallest values are left out up to the share `tolerance`, from 0 to 1.
  /// Nothing if no value is left.
  [[nodiscard]] std::optional<int> lowest_exponent(double tolerance = 0) const {
    if (!detail::is_within(tolerance, 0, 1)) detail::fail("tolerance is ", tolerance, ": give a share from 0 to 1");
    const double allowed = tolerance * static_cast<double>(nonzero());
    std::uint64_t below = 0;
    for (int exponent = min_exponent; exponent <= max_exponent; ++exponent) {
      below += at(exponent);
      if (static_cast<double>(below) > allowed) return exponent;
    }
    return std::nullopt;
  }

  /// The share that lies below half of the format's smallest value, and so rounds to zero. Exact if the scale is a
  /// power of two, and otherwise interpolated within one bin.
  [[nodiscard]] double flushed_share(dtype format, double scale = 1) const {
    const double limit = detail::range_of(format).smallest - 1 - log2_of(scale);
    return share(count_below(limit));
  }

  /// The share that lies above the format's largest finite value. It is 0 exactly when no value does, and is
  /// otherwise interpolated within one bin.
  [[nodiscard]] double overflow_share(dtype format, double scale = 1) const {
    const double largest = detail::range_of(format).largest, limit = std::log2(largest) - log2_of(scale);
    if (detail::is_within(detail::mul(max_abs, scale), 0, largest)) return 0;
    return share(std::max(1.0, static_cast<double>(nonzero()) - count_below(limit)));
  }

  /// The powers of two at which no value overflows the format and at most the share `tolerance` lies below its
  /// smallest value, within 2^-1000 to 2^1000. Nothing if the values span more than the format does.
  [[nodiscard]] std::optional<scale_range> safe_scales(dtype format, double tolerance = 0) const {
    const detail::format_range range = detail::range_of(format);
    int low = -1000, high = 1000;
    if (const auto exponent = lowest_exponent(tolerance)) low = std::max(range.smallest - *exponent, low);
    if (max_abs > 0) {
      high = std::min(std::ilogb(range.largest) - std::ilogb(max_abs), high);
      if (std::ldexp(max_abs, high) > range.largest) --high;
    }
    if (high < low) return std::nullopt;
    return scale_range{std::ldexp(1.0, low), std::ldexp(1.0, high)};
  }

  friend bool operator==(const exponent_histogram&, const exponent_histogram&) = default;

 private:
  static double log2_of(double scale) {
    if (!detail::is_within(scale, 0x1p-1022, detail::largest_double))
      detail::fail("the scale is ", scale, ": give a finite value above 0");
    return std::log2(scale);
  }

  [[nodiscard]] double share(double count) const { return count > 0 ? count / static_cast<double>(nonzero()) : 0; }

  /// The values below 2^limit, if those of a bin spread evenly over their logarithms, up to the largest value.
  [[nodiscard]] double count_below(double limit) const {
    if (max_abs > 0 && limit > std::log2(max_abs)) return static_cast<double>(nonzero());
    double count = 0;
    for (int exponent = min_exponent; exponent <= max_exponent && exponent < limit; ++exponent) {
      if (at(exponent) == 0) continue;
      const double width = std::clamp(std::log2(max_abs) - exponent, limit - exponent, limit - exponent + 1);
      count += static_cast<double>(at(exponent)) * std::min(1.0, (limit - exponent) / std::min(width, 1.0));
    }
    return count;
  }
};

}  // namespace halfamp
