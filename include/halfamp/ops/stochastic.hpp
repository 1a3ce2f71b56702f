// Stochastic rounding to bfloat16. The random bits are a hash of a key and the element's index, so they do not depend
// on how the work is divided.
#pragma once

#include <halfamp/engine/pack.hpp>

namespace halfamp::detail {

struct random_key {
  std::uint64_t bits;

  HALFAMP_DETAIL_INLINE static random_key of_step(std::uint64_t seed, std::uint64_t step) {
    return {mix(mix(seed) + step)};
  }

  [[nodiscard]] HALFAMP_DETAIL_INLINE random_key of_tensor(std::uint32_t tensor) const { return {mix(bits + tensor)}; }

 private:
  /// One step of SplitMix64.
  HALFAMP_DETAIL_INLINE static std::uint64_t mix(std::uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }
};

template <class Isa>
HALFAMP_DETAIL_INLINE void round_register(typename Isa::reals& x, random_key key, std::uint32_t first_element) {
  using words = typename Isa::words;
  words random{};
  if constexpr (Isa::lanes > 1) {
    constexpr std::uint32_t lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    __builtin_memcpy(&random, lane_numbers, sizeof random);
  }
  // MurmurHash3's finaliser. Half of the key enters midway, so that no key's bits are a shifted copy of another's.
  random += first_element + static_cast<std::uint32_t>(key.bits);
  random = (random ^ random >> 16) * 0x85ebca6bU;
  random = (random ^ random >> 13 ^ static_cast<std::uint32_t>(key.bits >> 32)) * 0xc2b2ae35U;

  const auto bits = __builtin_bit_cast(words, x);
  words is_nan;
  codec<Isa>::find_nans(is_nan, bits);
  x = __builtin_bit_cast(typename Isa::reals, (bits & is_nan) | ((bits + (random >> 16)) & 0xffff0000U & ~is_nan));
}

/// Floats that a bfloat16 holds exactly. The lanes are the elements from `first_element` on.
template <class Isa, std::size_t... I>
HALFAMP_DETAIL_INLINE auto round_stochastically(const basic_pack<Isa, std::index_sequence<I...>>& x, random_key key,
                                                std::uint32_t first_element) {
  basic_pack<Isa, std::index_sequence<I...>> result{{x.part[I]...}};
  (round_register<Isa>(result.part[I], key, first_element + std::uint32_t{I * Isa::lanes}), ...);
  return result;
}

}  // namespace halfamp::detail
