// The ways in which a moment is kept, and how a pass reads and writes them, a block at a time.
#pragma once

#include <halfamp/engine/contract.hpp>
#include <halfamp/engine/values.hpp>
#include <halfamp/optim/state_size.hpp>

namespace halfamp::detail {

/// For each size:
///
///     stored, scales<Use>      a moment's element type, and its operand of scales, where `Use` is `in`, `out` or both
///     noise_bits               how many random bits of its own a rounding needs. They come in the top of a word
///     reader<Run>              `of<Scales>(run, block)` makes one, and `load<Operand>(run, at)` gives floats
///     writer<Run>              for one block: `take` each of its packs, `choose_scale`, and then `store` each
template <state_size Size>
struct moment_form;

/// For the sizes that have no scales, where a block is one pack.
template <class Stored, int NoiseBits>
struct plain_moment_form {
  using stored = Stored;
  template <template <class> class Use>
  using scales = absent;
  static constexpr int block = 0, noise_bits = NoiseBits;

  template <class Run>
  struct reader {
    template <int Scales>
    HALFAMP_DETAIL_INLINE static reader of(const Run&, int) {
      return {};
    }

    template <int Operand>
    [[nodiscard]] HALFAMP_DETAIL_INLINE auto load(const Run& run, int at) const {
      return run.template load<Operand>(at);
    }
  };

  template <class Run>
  struct writer {
    typename Run::words bits;

    template <int Operand>
    HALFAMP_DETAIL_INLINE void take(const Run& run, int at, int, const typename Run::pack& x) {
      if constexpr (NoiseBits == 0) {
        run.template store<Operand>(at, x);
      } else {
        bits.assign(x.bits());
      }
    }

    template <int Scales>
    HALFAMP_DETAIL_INLINE void choose_scale(const Run&, int) {}

    template <int Operand>
    HALFAMP_DETAIL_INLINE void store(const Run& run, int at, int, const typename Run::words& noise) const {
      if constexpr (NoiseBits != 0)
        run.template store<Operand, true>(at, Run::pack::from_bits(bits + (noise >> (32 - NoiseBits))));
    }
  };
};

template <>
struct moment_form<state_size::full> : plain_moment_form<float, 0> {};

template <>
struct moment_form<state_size::half> : plain_moment_form<bfloat16, 16> {};

/// A block has a base, a power of two far below its largest magnitude. A code counts the steps from the base up to the
/// base plus the magnitude, in the float's own bits. So steps are even near zero, and a share of the value above that.
/// They do not move when the largest value does, which would round every element anew.
///
/// A block with a negative value has a sign and 16 octaves of 8 steps. One with none, such as a mean of squares, has
/// 16 such octaves and then 8 of 16 steps, and never rounds a value down to zero, since it may be a divisor. The
/// block's scale is its base, negated in the first case.
template <>
struct moment_form<state_size::quarter> {
  using stored = std::uint8_t;
  template <template <class> class Use>
  using scales = per_block<Use<std::uint16_t>>;
  static constexpr int block = moment_block, noise_bits = 12;

  static constexpr std::uint32_t octave = 1U << 23, sign_bit = 1U << 31;
  static constexpr int step_shift = 20;
  /// Where the steps of a block with no signs halve.
  static constexpr std::uint32_t knee = 16 * octave;

  template <class Run>
  struct reader {
    using pack = typename Run::pack;
    using words = typename Run::words;

    std::uint32_t scale;

    template <int Scales>
    HALFAMP_DETAIL_INLINE static reader of(const Run& run, int block_number) {
      return {run.template load_block<Scales>(block_number) << 16};
    }

    template <int Operand>
    [[nodiscard]] HALFAMP_DETAIL_INLINE pack load(const Run& run, int at) const {
      const words codes = run.template load<Operand>(at);
      const std::uint32_t base = scale & ~sign_bit;
      if (scale >= sign_bit) {
        const words high = codes << 24;
        return pack::from_bits(less_base(((high & ~sign_bit) >> (24 - step_shift)) + base, base) | (high & sign_bit));
      }
      return pack::from_bits(
          less_base(min((codes << step_shift) + base, (codes << (step_shift - 1)) + (base + knee / 2)), base));
    }

   private:
    HALFAMP_DETAIL_INLINE static words less_base(const words& sum, std::uint32_t base) {
      return (values<pack>{pack::from_bits(sum)} - pack::from_bits(base)).packed().bits();
    }
  };

  template <class Run>
  class writer {
    using pack = typename Run::pack;
    using words = typename Run::words;

   public:
    template <int Operand>
    HALFAMP_DETAIL_INLINE void take(const Run& run, int at, int i, const pack& x) {
      bits_[i].assign(x.bits());
      if (run.has_padding()) bits_[i].assign(bits_[i] & run.inside(at));
    }

    template <int Scales>
    HALFAMP_DETAIL_INLINE void choose_scale(const Run& run, int block_number) {
      // Only without signs are the largest bits the largest magnitude, which then needs no second search.
      words top = bits_[0].part;
      for (int i = 1; i < Run::packs_in_block; ++i) top.assign(max(top, bits_[i]));
      std::uint32_t found = run.largest_in_block(top);
      has_signs_ = found >= sign_bit;
      if (Run::pack::isa::lanes == 1 || has_signs_) {
        top.assign(bits_[0] & ~sign_bit);
        for (int i = 1; i < Run::packs_in_block; ++i) top.assign(max(top, bits_[i] & ~sign_bit));
        found = run.largest_in_block(top);
      }
      if (found > largest) {
        // A NaN clears its block. As a large value it would lift the least code, and with it the others' steps.
        found = found > infinity ? 0 : largest;
        for (words& bits : bits_) bits.assign(min(bits, (bits & sign_bit) | found));
      }
      base_ = base_for(found, has_signs_);
      run.template store_block<Scales>(block_number, (has_signs_ ? base_ | sign_bit : base_) >> 16);
    }

    template <int Operand>
    HALFAMP_DETAIL_INLINE void store(const Run& run, int at, int i, const words& noise) const {
      run.template store<Operand>(at, code(bits_[i], noise >> (32 - step_shift), base_, has_signs_));
    }

   private:
    /// Larger magnitudes become `largest`.
    static constexpr std::uint32_t largest = 0x7f600000, infinity = 0x7f800000;

    HALFAMP_DETAIL_INLINE static std::uint32_t base_for(std::uint32_t top, bool has_signs) {
      // The last code lies a step below a power of two. Half a step more leaves room for the base itself.
      const std::uint32_t power = (top + (3U << (step_shift - 1))) / octave * octave;
      const std::uint32_t span = (has_signs ? 15 : 23) * octave, least = 4 * octave;  // the first step is normal
      return power > span + least ? power - span : least;
    }

    HALFAMP_DETAIL_INLINE static words code(const words& bits, const words& noise, std::uint32_t base, bool has_signs) {
      if (has_signs) return (plus_base(bits & ~sign_bit, base) - base + noise) >> step_shift | (bits >> 24 & 0x80U);
      const words sum = plus_base(bits, base);
      return max((sum + max(sum, base + knee) - (2 * base + knee) + noise) >> step_shift, min(bits, 1U));
    }

    HALFAMP_DETAIL_INLINE static words plus_base(const words& magnitudes, std::uint32_t base) {
      return (values<pack>{pack::from_bits(magnitudes)} + pack::from_bits(base)).packed().bits();
    }

    words bits_[Run::packs_in_block];
    std::uint32_t base_;
    bool has_signs_;
  };
};

}  // namespace halfamp::detail
