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

/// Random bits for the elements with these indices. The high ones are the best.
template <class Words>
HALFAMP_DETAIL_INLINE Words random_bits(random_key key, const Words& elements) {
  // MurmurHash3's finaliser. Half of the key enters midway, so that no key's bits are a shifted copy of another's.
  const Words counter = elements + static_cast<std::uint32_t>(key.bits);
  const Words mixed = (counter ^ counter >> 16) * 0x85ebca6bU;
  return (mixed ^ mixed >> 13 ^ static_cast<std::uint32_t>(key.bits >> 32)) * 0xc2b2ae35U;
}

/// Chooses the random bits that round an optimizer's smaller state. Each even step mirrors those of the step before it,
/// so that the errors of the two tend to cancel in a moment that sums them. That takes a fifth off the error of a run.
struct state_noise {
  random_key key;
  std::uint32_t mirror;

  HALFAMP_DETAIL_INLINE static state_noise of_step(std::uint64_t seed, std::uint64_t step) {
    return {random_key::of_step(~seed, (step + 1) / 2), step % 2 == 0 ? ~0U : 0U};
  }

  [[nodiscard]] HALFAMP_DETAIL_INLINE state_noise of_tensor(std::uint32_t tensor) const {
    return {key.of_tensor(tensor), mirror};
  }

  /// 32 bits for each element of a pack, in a row that begins at `first` in its tensor. It has one round less than
  /// `random_bits`: spreading the indices takes its place, and costs an addition.
  template <class Run>
  [[nodiscard]] HALFAMP_DETAIL_INLINE auto bits(const Run& run, int at, std::uint32_t first) const {
    constexpr std::uint32_t spread = 0x9e3779b1;
    const auto counter = run.elements(at, spread) + (first * spread + static_cast<std::uint32_t>(key.bits));
    return folded((counter ^ counter >> 15 ^ static_cast<std::uint32_t>(key.bits >> 32)) * 0x85ebca6bU) ^ mirror;
  }

  /// A word that begins at `Offset` in those bits, or in 32 more. The bits of the fields behind it follow, so a
  /// rounding that reads more bits than its own stays unbiased, and all but independent.
  template <int Offset, class Words>
  [[nodiscard]] HALFAMP_DETAIL_INLINE Words field(const Words& first) const {
    if constexpr (Offset < 32) {
      return first << Offset;
    } else {
      return (folded((first ^ mirror) * 0xc2b2ae35U) ^ mirror) << (Offset - 32);
    }
  }

 private:
  template <class Words>
  HALFAMP_DETAIL_INLINE static Words folded(const Words& x) {
    return x ^ x >> 16;
  }
};

/// Where a field of `width` bits lies that comes after `before` fields of `each` bits. None reaches over a word's end.
HALFAMP_HOST_DEVICE constexpr int field_offset(int before, int each, int width) {
  if (each == 0) return 0;
  const int in_first = before < 32 / each ? before : 32 / each, used = in_first * each;
  return before == in_first && used + width <= 32 && used < 32 ? used : 32 + (before - in_first) * each;
}

/// Floats that a bfloat16 holds exactly.
template <class Pack>
HALFAMP_DETAIL_INLINE Pack round_stochastically(const Pack& x, random_key key, const typename Pack::words& elements) {
  const auto rounded = (x.bits() + (random_bits(key, elements) >> 16)) & 0xffff0000U;
  return Pack::from_bits(select(is_below(0x7f800000U, x.magnitudes()), x.bits(), rounded));
}

}  // namespace halfamp::detail
