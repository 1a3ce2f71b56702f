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
///     reader<Run, O, S>        made for one block of the operands O and S: `load(at)` gives floats
///     writer<Run, O, S>        `store(i, x, noise)` for each of the block's packs, then `finish()`
template <state_size Size>
struct moment_form;

/// For the sizes that have no scales, where a block is one pack.
template <class Stored, int NoiseBits>
struct plain_moment_form {
  using stored = Stored;
  template <template <class> class Use>
  using scales = absent;
  static constexpr int block = 0, noise_bits = NoiseBits;

  template <class Run, int Operand, int>
  struct reader {
    const Run& run;

    HALFAMP_DETAIL_INLINE reader(const Run& from, int) : run(from) {}
    [[nodiscard]] HALFAMP_DETAIL_INLINE auto load(int at) const { return run.template load<Operand>(at); }
  };

  template <class Run, int Operand, int>
  struct writer {
    const Run& run;
    int at;

    HALFAMP_DETAIL_INLINE writer(const Run& to, int block_number) : run(to), at(block_number) {}

    HALFAMP_DETAIL_INLINE void store(int, const typename Run::pack& x, const typename Run::words& noise) const {
      if constexpr (NoiseBits == 0) {
        run.template store<Operand>(at, x);
      } else {
        run.template store<Operand, true>(at, Run::pack::from_bits(x.bits() + (noise >> (32 - NoiseBits))));
      }
    }

    HALFAMP_DETAIL_INLINE void finish() const {}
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

  template <class Run, int Operand, int Scales>
  struct reader {
    using pack = typename Run::pack;
    using words = typename Run::words;

    const Run& run;
    std::uint32_t scale;

    HALFAMP_DETAIL_INLINE reader(const Run& from, int block_number)
        : run(from), scale(from.template load_block<Scales>(block_number) << 16) {}

    [[nodiscard]] HALFAMP_DETAIL_INLINE pack load(int at) const {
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

  template <class Run, int Operand, int Scales>
  class writer {
    using pack = typename Run::pack;
    using words = typename Run::words;

   public:
    HALFAMP_DETAIL_INLINE writer(const Run& to, int block_number) : run_(to), block_(block_number) {}

    HALFAMP_DETAIL_INLINE void store(int i, const pack& x, const words& noise) {
      words bits = x.bits();
      if (run_.has_padding()) bits.assign(bits & run_.inside(block_ * Run::packs_in_block + i));
      top_bits_.assign(max(top_bits_, bits));
      top_magnitude_.assign(max(top_magnitude_, bits & ~sign_bit));
      bits_[i].assign(bits);
      noise_[i].assign(noise);
    }

    HALFAMP_DETAIL_INLINE void finish() const {
      const bool has_signs = run_.largest_in_block(top_bits_) >= sign_bit;
      const std::uint32_t base = base_for(run_.largest_in_block(top_magnitude_), has_signs);
      run_.template store_block<Scales>(block_, (has_signs ? base | sign_bit : base) >> 16);
      HALFAMP_DETAIL_UNROLL
      for (int i = 0; i < Run::packs_in_block; ++i)
        run_.template store<Operand>(block_ * Run::packs_in_block + i,
                                     code(bits_[i], noise_[i] >> (32 - step_shift), base, has_signs));
    }

   private:
    /// Larger magnitudes, infinities and NaNs become this.
    static constexpr std::uint32_t largest = 0x7f600000;

    HALFAMP_DETAIL_INLINE static std::uint32_t base_for(std::uint32_t top, bool has_signs) {
      // The last code lies a step below a power of two. Half a step more leaves room for the base itself.
      const std::uint32_t power = ((top < largest ? top : largest) + (3U << (step_shift - 1))) / octave * octave;
      const std::uint32_t span = (has_signs ? 15 : 23) * octave, least = 4 * octave;  // the first step is normal
      return power > span + least ? power - span : least;
    }

    HALFAMP_DETAIL_INLINE static words code(const words& bits, const words& noise, std::uint32_t base, bool has_signs) {
      if (has_signs) return (plus_base(bits & ~sign_bit, base) - base + noise) >> step_shift | (bits >> 24 & 0x80U);
      const words sum = plus_base(bits, base);
      return max((sum + max(sum, base + knee) - (2 * base + knee) + noise) >> step_shift, min(bits, 1U));
    }

    HALFAMP_DETAIL_INLINE static words plus_base(const words& magnitudes, std::uint32_t base) {
      return (values<pack>{pack::from_bits(min(magnitudes, largest))} + pack::from_bits(base)).packed().bits();
    }

    const Run& run_;
    int block_;
    words top_bits_ = 0, top_magnitude_ = 0;
    words bits_[Run::packs_in_block], noise_[Run::packs_in_block];
  };
};

}  // namespace halfamp::detail
