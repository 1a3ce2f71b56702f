// Packs of two registers, of which one has the even elements and the other the odd ones. Narrow elements then widen and
// narrow within their lanes, in half the instructions, and none that shuffles.
#pragma once

#include <halfamp/engine/pack.hpp>
#include <halfamp/engine/signature.hpp>

namespace halfamp::detail {

template <class Operand>
concept can_be_paired = Operand::is_per_block || std::is_same_v<typename Operand::type, bfloat16> ||
                        (Operand::is_integer && sizeof(typename Operand::bits) <= 2);

template <int Block, class... Operands>
constexpr bool all_can_be_paired(const block_signature<Block, Operands...>&) {
  return (can_be_paired<Operands> && ...);
}

/// The integer that two neighbours make up.
template <class Bits>
using pair_of = std::conditional_t<sizeof(Bits) == 1, std::uint16_t, std::uint32_t>;

/// Register `I` of a pack, as integers or as the bits of floats.
template <class Operand, class Isa, std::size_t I>
HALFAMP_DETAIL_INLINE void decode_paired(typename Isa::words& out, const typename Operand::bits* from) {
  constexpr int width = 8 * sizeof *from;
  typename Isa::words both;
  codec<Isa>::load_integers(both, reinterpret_cast<const pair_of<typename Operand::bits>*>(from) + I / 2 * Isa::lanes);
  if constexpr (Operand::is_integer) {
    out = I % 2 == 0 ? both & ((1U << width) - 1) : both >> width;
  } else {
    out = I % 2 == 0 ? both << 16 : both & 0xffff0000U;
  }
}

template <class Operand, class Pack, std::size_t... I>
HALFAMP_DETAIL_INLINE pack_of<Operand, Pack> decode_pairs(const typename Operand::bits* from,
                                                          std::index_sequence<I...>) {
  typename Pack::words result;
  (decode_paired<Operand, typename Pack::isa, I>(result.part[I], from), ...);
  if constexpr (Operand::is_integer) {
    return result.part;
  } else {
    return Pack::from_bits(result);
  }
}

template <class Operand, bool Fits, class Isa, class Register>
HALFAMP_DETAIL_INLINE void encode_pair(typename Operand::bits* to, const Register& even, const Register& odd) {
  constexpr int width = 8 * sizeof *to;
  auto* pairs = reinterpret_cast<pair_of<typename Operand::bits>*>(to);
  if constexpr (Operand::is_integer) {
    codec<Isa>::store_integers(pairs, (even & ((1U << width) - 1)) | odd << width);
  } else {
    typename Isa::words low, high;
    codec<Isa>::template round_to_high_half<Fits>(low, even);
    codec<Isa>::template round_to_high_half<Fits>(high, odd);
    codec<Isa>::store_integers(pairs, low >> 16 | (high & 0xffff0000U));
  }
}

template <class Operand, bool Fits, class Isa, class Values, std::size_t... Pair>
HALFAMP_DETAIL_INLINE void encode_pairs(typename Operand::bits* to, const Values& x, std::index_sequence<Pair...>) {
  (encode_pair<Operand, Fits, Isa>(to + 2 * Pair * Isa::lanes, x.part[2 * Pair], x.part[2 * Pair + 1]), ...);
}

}  // namespace halfamp::detail
