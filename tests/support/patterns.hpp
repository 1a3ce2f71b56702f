// The inputs on which a conversion can go wrong.
#pragma once

#include "support/values.hpp"

namespace test {

template <class T>
std::vector<T> every_pattern() {
  std::vector<T> values;
  for (std::uint64_t bits = 0; bits >> 8 * sizeof(T) == 0; ++bits) values.push_back(from_bits<T>(bits));
  return values;
}

/// Each finite value of `Narrow`, the tie above it and that tie's neighbours in `Wide`; then the ends of `Wide`.
template <class Narrow, class Wide>
std::vector<Wide> around_ties() {
  using narrow = halfamp::detail::encoding<halfamp::dtype_of<Narrow>>;
  using wide = halfamp::detail::encoding<halfamp::dtype_of<Wide>>;
  std::vector<std::uint64_t> magnitudes{1, wide::first_nonfinite - 1, wide::first_nonfinite, wide::first_nonfinite + 1,
                                        wide::magnitude_mask};
  for (std::uint64_t bits = 0; bits < narrow::first_nonfinite; ++bits) {
    const auto value = convert<double>(from_bits<Narrow>(bits));
    const int exponent = std::max(static_cast<int>(bits >> narrow::mantissa_bits), 1) - narrow::bias;
    const std::uint64_t tie = bits_of(convert<Wide>(value + std::ldexp(0.5, exponent - narrow::mantissa_bits)));
    magnitudes.insert(magnitudes.end(), {bits_of(convert<Wide>(value)), tie - 1, tie, tie + 1});
  }
  std::vector<Wide> values;
  for (const std::uint64_t sign : {0, 1})
    for (const std::uint64_t bits : magnitudes) values.push_back(from_bits<Wide>(bits | sign << wide::sign_shift));
  return values;
}

}  // namespace test
