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

template <class Operand, class Pack>
HALFAMP_DETAIL_INLINE pack_of<Operand, Pack> decode_pairs(const typename Operand::bits* from) {
  constexpr int width = 8 * sizeof *from;
  typename Pack::isa::words both;
  codec<typename Pack::isa>::load_integers(both, reinterpret_cast<const pair_of<typename Operand::bits>*>(from));
  if constexpr (Operand::is_integer) {
    const decltype(both) parts[] = {both & ((1U << width) - 1), both >> width};
    return parts;
  } else {
    const decltype(both) parts[] = {both << 16, both & 0xffff0000U};
    return Pack::from_bits(parts);
  }
}

template <class Operand, bool Fits, class Isa, class Values>
HALFAMP_DETAIL_INLINE void encode_pairs(typename Operand::bits* to, const Values& x) {
  constexpr int width = 8 * sizeof *to;
  auto* pairs = reinterpret_cast<pair_of<typename Operand::bits>*>(to);
  if constexpr (Operand::is_integer) {
    codec<Isa>::store_integers(pairs, (x.part[0] & ((1U << width) - 1)) | x.part[1] << width);
  } else {
    typename Isa::words even, odd;
    codec<Isa>::template round_to_high_half<Fits>(even, x.part[0]);
    codec<Isa>::template round_to_high_half<Fits>(odd, x.part[1]);
    codec<Isa>::store_integers(pairs, even >> 16 | (odd & 0xffff0000U));
  }
}

}  // namespace halfamp::detail
