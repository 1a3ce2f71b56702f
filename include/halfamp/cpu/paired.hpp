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

template <class Operand, class Pack>
HALFAMP_DETAIL_INLINE pack_of<Operand, Pack> decode_pairs(const typename Operand::bits* from) {
  constexpr int width = 8 * sizeof *from;
  typename Pack::isa::words both;
  codec<typename Pack::isa>::template load_integers<2>(both, from);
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
  if constexpr (Operand::is_integer) {
    codec<Isa>::template store_integers<2>(to, (x.part[0] & ((1U << width) - 1)) | x.part[1] << width);
  } else {
    typename Isa::words even, odd;
    codec<Isa>::template round_to_high_half<Fits>(even, x.part[0]);
    codec<Isa>::template round_to_high_half<Fits>(odd, x.part[1]);
    codec<Isa>::template store_integers<2>(to, even >> 16 | (odd & 0xffff0000U));
  }
}

}  // namespace halfamp::detail
