// Names for the element formats, and how each lays out its bits.
#pragma once

#include <halfamp/core/config.hpp>

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace halfamp {

/// An element format. The numbers are stable.
enum class dtype : std::uint8_t { float32, float64, float16, bfloat16, float8_e4m3, float8_e5m2 };

namespace detail {

inline constexpr int dtype_count = 6;

constexpr bool is_known(dtype type) { return static_cast<int>(type) < dtype_count; }

template <class Bits, int ExponentBits, int MantissaBits, bool HasInfinity = true>
struct binary_encoding {
  using bits = Bits;
  static constexpr int mantissa_bits = MantissaBits;
  static constexpr int bias = (1 << (ExponentBits - 1)) - 1;
  static constexpr bool has_infinity = HasInfinity;
  static constexpr bool saturates = sizeof(Bits) == 1;
  static constexpr int sign_shift = ExponentBits + MantissaBits;
  /// All but the sign. As a value it is the NaN that conversions give.
  static constexpr Bits magnitude_mask = static_cast<Bits>((std::uint64_t{1} << sign_shift) - 1);
  /// Magnitudes order as integers do: this one and those above it are not finite.
  static constexpr Bits first_nonfinite =
      HasInfinity ? static_cast<Bits>(magnitude_mask >> MantissaBits << MantissaBits) : magnitude_mask;
};

template <dtype Format>
struct encoding;
// clang-format off
template <> struct encoding<dtype::float32> : binary_encoding<std::uint32_t, 8, 23> {};
template <> struct encoding<dtype::float64> : binary_encoding<std::uint64_t, 11, 52> {};
template <> struct encoding<dtype::float16> : binary_encoding<std::uint16_t, 5, 10> {};
template <> struct encoding<dtype::bfloat16> : binary_encoding<std::uint16_t, 8, 7> {};
template <> struct encoding<dtype::float8_e4m3> : binary_encoding<std::uint8_t, 4, 3, false> {};
template <> struct encoding<dtype::float8_e5m2> : binary_encoding<std::uint8_t, 5, 2> {};
// clang-format on

template <dtype Format>
using bits_t = typename encoding<Format>::bits;

}  // namespace detail

/// The size of one element in bytes, or 0 for a number that is no dtype.
HALFAMP_HOST_DEVICE constexpr std::size_t size_of(dtype type) {
  switch (type) {
    case dtype::float64: return 8;
    case dtype::float32: return 4;
    case dtype::float16:
    case dtype::bfloat16: return 2;
    case dtype::float8_e4m3:
    case dtype::float8_e5m2: return 1;
  }
  return 0;
}

/// The enumerator's name, such as "bfloat16", or "unknown".
constexpr std::string_view name_of(dtype type) {
  constexpr std::string_view names[detail::dtype_count] = {"float32",  "float64",     "float16",
                                                           "bfloat16", "float8_e4m3", "float8_e5m2"};
  return detail::is_known(type) ? names[static_cast<int>(type)] : "unknown";
}

}  // namespace halfamp
