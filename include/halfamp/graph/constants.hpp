// Whether a constant fits in a low type, and its copy in that type.
#pragma once

#include <halfamp/core/convert.hpp>
#include <halfamp/cpu/executor.hpp>
#include <halfamp/graph/types.hpp>
#include <halfamp/ops/cast.hpp>

#include <algorithm>
#include <cstring>

namespace halfamp::detail {

template <class T>
T load_element(std::span<const std::byte> bytes, std::size_t index) {
  T element;
  std::memcpy(&element, bytes.data() + index * sizeof(T), sizeof(T));
  return element;
}

/// The bits of a double that is the largest finite magnitude among the elements.
template <dtype Format>
std::uint64_t largest_finite(std::span<const std::byte> bytes) {
  // Signed integers in runs of a fixed length are what compilers vectorize at -O2, on any x86.
  using word = std::make_signed_t<bits_t<Format>>;
  constexpr std::size_t run = 64;
  const std::size_t count = bytes.size() / sizeof(word);
  word largest = 0;
  const auto take = [&](std::size_t i) {
    const auto magnitude = static_cast<word>(load_element<bits_t<Format>>(bytes, i) & encoding<Format>::magnitude_mask);
    const word finite = magnitude < static_cast<word>(encoding<Format>::first_nonfinite) ? word{-1} : word{0};
    largest = std::max(largest, static_cast<word>(magnitude & finite));
  };
  std::size_t i = 0;
  for (; i + run <= count; i += run) {
    for (std::size_t k = 0; k < run; ++k) take(i + k);
  }
  for (; i < count; ++i) take(i);
  return convert_bits<dtype::float64, Format>(static_cast<bits_t<Format>>(largest));
}

template <class Integer>
std::uint64_t largest_integer(std::span<const std::byte> bytes) {
  double largest = 0;
  for (std::size_t i = 0; i < bytes.size() / sizeof(Integer); ++i) {
    const auto element = static_cast<double>(load_element<Integer>(bytes, i));
    largest = std::max({largest, element, -element});
  }
  return to_bits(largest);
}

inline std::uint64_t largest_magnitude(value_type type, std::span<const std::byte> bytes) {
  switch (type) {
    case value_type::float32: return largest_finite<dtype::float32>(bytes);
    case value_type::float64: return largest_finite<dtype::float64>(bytes);
    case value_type::float16: return largest_finite<dtype::float16>(bytes);
    case value_type::bfloat16: return largest_finite<dtype::bfloat16>(bytes);
    case value_type::int32: return largest_integer<std::int32_t>(bytes);
    case value_type::int64: return largest_integer<std::int64_t>(bytes);
    default: return 0;
  }
}

/// A subnormal whose bits are below this has fewer than the eight that bfloat16 keeps.
inline constexpr unsigned least_precise_bits = 128;

template <dtype Low>
constant_fit fit_of_magnitude(std::uint64_t largest, unsigned least_bits) {
  const auto rounded = static_cast<bits_t<Low>>(convert_bits<Low, dtype::float64>(largest) & 0x7fffU);
  if (!is_finite_bits<Low>(rounded)) return constant_fit::overflows;
  return rounded < least_bits && largest != 0 ? constant_fit::vanishes : constant_fit::fits;
}

/// `largest` is the bits of a double.
inline constant_fit fit_of_magnitude(std::uint64_t largest, value_type low, unsigned least_bits = least_precise_bits) {
  return low == value_type::float16 ? fit_of_magnitude<dtype::float16>(largest, least_bits)
                                    : fit_of_magnitude<dtype::bfloat16>(largest, least_bits);
}

/// Infinities and NaNs fit, since they stay what they are.
inline constant_fit fit_of(value_type type, const constant_data& data, value_type low) {
  return fit_of_magnitude(largest_magnitude(type, data.bytes), low);
}

template <class Low>
constant_data rounded_to(const constant_data& data) {
  const std::size_t count = data.bytes.size() / sizeof(float);
  const std::shared_ptr<Low[]> elements(new Low[count]);
  halfamp::cast(cpu_executor{1}, reinterpret_cast<const float*>(data.bytes.data()), elements.get(), count);
  return {data.shape, std::as_bytes(std::span(elements.get(), count)), elements};
}

/// A float32 constant, rounded to nearest even.
inline constant_data lowered(const constant_data& data, value_type low) {
  return low == value_type::float16 ? rounded_to<float16>(data) : rounded_to<bfloat16>(data);
}

}  // namespace halfamp::detail
