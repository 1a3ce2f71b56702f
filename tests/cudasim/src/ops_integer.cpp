// Integer arithmetic, logic and bit manipulation.
#include <algorithm>

#include "decoder.h"
#include "floats.h"

namespace cudasim {
namespace {

using i128 = __int128;
using u128 = unsigned __int128;

i128 widen(const Modifiers& m, u64 a) { return m.sign ? i128(i64(m.extend(a))) : i128(a & m.mask); }
u64 high_product(const Modifiers& m, u64 a, u64 b) { return u128(widen(m, a)) * u128(widen(m, b)) >> m.type.bits; }
u64 clamp_to_s32(i128 value) { return std::clamp<i128>(value, INT32_MIN, INT32_MAX); }

u64 product24(const Modifiers& m, u64 a, u64 b) {
  const auto low24 = [&](u64 x) { return m.sign ? i64(x << 40) >> 40 : i64(x & low_bits(24)); };
  return low24(a) * low24(b) >> (m.mode ? 16 : 0);
}

// Division by zero is unspecified; it must only not stop the host.
u64 quotient(const Modifiers& m, u64 a, u64 b) { return b & m.mask ? u64(widen(m, a) / widen(m, b)) : ~u64{0}; }
u64 modulo(const Modifiers& m, u64 a, u64 b) { return b & m.mask ? u64(widen(m, a) % widen(m, b)) : ~u64{0}; }

u64 integer_min_max(const Modifiers& m, u64 a, u64 b) {
  return per_element(m.type, [&](int i) {
    const u64 x = element(m.type, a, i), y = element(m.type, b, i);
    const u64 chosen = (m.rank(x) < m.rank(y)) != bool(m.mode) ? x : y;
    return m.relu && chosen & m.sign ? 0 : chosen;
  });
}

u64 shift_right(const Modifiers& m, u64 a, u32 count) {
  if (m.sign) return i64(m.extend(a)) >> std::min(count, 63u);
  return count < 64 ? (a & m.mask) >> count : 0;
}

u64 funnel_shift(bool left, bool clamp, u64 low, u64 high, u32 count) {
  const u64 both = high << 32 | u32(low);
  count = clamp ? std::min(count, 32u) : count & 31;
  return left ? both << count >> 32 : both >> count;
}

u64 reverse_bits(u64 a, int width) {
  u64 reversed = 0;
  for (int i = 0; i < width; ++i) reversed = reversed << 1 | (a >> i & 1);
  return reversed;
}

u64 find_leading_bit(const Modifiers& m, u64 a) {
  const int position = int(std::bit_width((a & m.sign ? ~a : a) & m.mask)) - 1;
  return m.mode && position >= 0 ? m.type.bits - 1 - position : position;
}

u64 find_nth_bit(u32 mask, u32 base, int offset) {
  if (offset == 0) return base < 32 && mask >> base & 1 ? base : ~0u;
  const int step = offset > 0 ? 1 : -1;
  for (u32 position = base; position < 32; position += step)
    if (mask >> position & 1 && (offset -= step) == 0) return position;
  return ~0u;
}

u64 extract_field(const Modifiers& m, u64 a, u8 start, u8 length) {
  if (length == 0) return 0;
  const u64 field = shift_right(m, a, start) & low_bits(length);
  const bool negative = m.sign && field >> (std::min<u8>(length, 64) - 1) & 1;
  return negative ? field | ~low_bits(length) : field;
}

u64 insert_field(u64 field, u64 into, u8 start, u8 length) {
  if (start >= 64) return into;
  const u64 mask = low_bits(length) << start;
  return (into & ~mask) | (field << start & mask);
}

u64 field_operand(bool clamp, u32 value) { return clamp ? std::min(value, 32u) : value & 31; }

u64 permute_bytes(int mode, u64 a, u64 b, u64 c) {
  // The named modes (f4e, b4e, rc8, ecl, ecr, rc16) are fixed selectors indexed by two bits.
  static constexpr u16 kSelectors[6][4] = {{0x3210, 0x4321, 0x5432, 0x6543}, {0x5670, 0x6701, 0x7012, 0x0123},
                                           {0x0000, 0x1111, 0x2222, 0x3333}, {0x3210, 0x3211, 0x3222, 0x3333},
                                           {0x0000, 0x1110, 0x2210, 0x3210}, {0x1010, 0x3232, 0x1010, 0x3232}};
  const u64 bytes = b << 32 | u32(a), selector = mode ? kSelectors[mode - 1][c & 3] : c;
  u64 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u8 nibble = selector >> 4 * i & 15, byte = bytes >> 8 * (nibble & 7);
    result |= u64(nibble & 8 ? (byte & 0x80 ? 0xFF : 0) : byte) << 8 * i;
  }
  return result;
}

u64 lookup_logic(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

u64 dot_bytes(const Modifiers& m, u64 a, u64 b, u64 sum) {
  const auto byte = [](Type type, u64 x) { return type.is_signed() ? i64(std::int8_t(x)) : i64(u8(x)); };
  for (int shift = 0; shift < 32; shift += 8) sum += byte(m.type, a >> shift) * byte(m.from, b >> shift);
  return sum;
}

enum CarryMode : u8 { kAdd, kSubtract, kMadLow, kMadHigh };

// src[3] is the carry or borrow coming in, and dst[1] the one going out.
void with_carry(Warp& warp, const Instr& in, Mask active) {
  const Modifiers& m = in.mods;
  for (int lane : Lanes{active}) {
    u64 x = warp[in.src[0]][lane], y = warp[in.src[1]][lane];
    if (m.mode >= kMadLow) {
      x = m.mode == kMadLow ? x * y : high_product(m, x, y);
      y = warp[in.src[2]][lane];
    }
    const u128 left = x & m.mask, right = u128(y & m.mask) + (warp[in.src[3]][lane] & 1);
    const u128 result = m.mode == kSubtract ? left - right : left + right;
    warp[in.dst[0]][lane] = result;
    warp[in.dst[1]][lane] = result >> m.type.bits & 1;
  }
}

bool decode_carry(Decoder& dec) {
  const bool carry_in = dec.op == "addc" || dec.op == "subc" || dec.op == "madc", carry_out = dec.take(".cc");
  if (!carry_in && !carry_out) return false;
  const bool mad = dec.op.starts_with("mad");
  dec.mods.mode =
      mad ? kMadLow + dec.require_one_of({".lo", ".hi"}) : int(dec.op.starts_with("sub") ? kSubtract : kAdd);
  dec.simple(mad ? 3 : 2, with_carry);
  if (carry_in) dec.in.src[3] = dec.linker.program().carry;
  if (carry_out) dec.in.dst[1] = dec.linker.program().carry;
  return true;
}

bool decode_arithmetic(Decoder& dec) {
  const std::string_view op = dec.op;
  Modifiers& mods = dec.mods;
  const size_t product_sources = op.starts_with("mad") ? 3 : 2;  // mul is mad with c = 0
  if (op == "add" && mods.type.elements == 2) {
    dec.simple(2, LANEWISE(u16(a + b) | ((a >> 16) + (b >> 16)) << 16));
  } else if (op == "add") {
    dec.simple(2, dec.take(".sat") ? LANEWISE(clamp_to_s32(widen(m, a) + widen(m, b))) : LANEWISE(a + b));
  } else if (op == "sub") {
    dec.simple(2, dec.take(".sat") ? LANEWISE(clamp_to_s32(widen(m, a) - widen(m, b))) : LANEWISE(a - b));
  } else if (op == "mul" || op == "mad") {
    const Handler forms[] = {LANEWISE(a * b + c), LANEWISE(high_product(m, a, b) + c),
                             LANEWISE(m.extend(a) * m.extend(b) + c)};
    dec.simple(product_sources, forms[dec.require_one_of({".lo", ".hi", ".wide"})]);
  } else if (op == "mul24" || op == "mad24") {
    mods.mode = dec.require_one_of({".lo", ".hi"});
    dec.simple(product_sources, LANEWISE(product24(m, a, b) + c));
  } else if (op == "min" || op == "max") {
    mods.mode = op == "max";
    mods.relu = dec.take(".relu");
    dec.simple(2, LANEWISE(integer_min_max(m, a, b)));
  } else if (op == "dp4a") {
    mods.from = dec.take_type();
    dec.simple(3, LANEWISE(dot_bytes(m, a, b, c)));
  } else if (op == "div")
    dec.simple(2, LANEWISE(quotient(m, a, b)));
  else if (op == "rem")
    dec.simple(2, LANEWISE(modulo(m, a, b)));
  else if (op == "neg")
    dec.simple(1, LANEWISE(-a));
  else if (op == "abs")
    dec.simple(1, LANEWISE(a & m.sign ? -a : a));
  else if (op == "sad")
    dec.simple(3, LANEWISE(c + (m.rank(a) < m.rank(b) ? b - a : a - b)));
  else
    return false;
  return true;
}

bool decode_bitwise(Decoder& dec) {
  const std::string_view op = dec.op;
  Modifiers& mods = dec.mods;
  if (op == "shf") {
    mods.mode = dec.require_one_of({".r", ".l"});
    mods.sat = dec.require_one_of({".wrap", ".clamp"});
    dec.simple(3, LANEWISE(funnel_shift(m.mode, m.sat, a, b, c)));
  } else if (op == "bfind") {
    mods.mode = dec.take(".shiftamt");
    dec.simple(1, LANEWISE(find_leading_bit(m, a)));
  } else if (op == "prmt") {
    mods.mode = 1 + dec.take_one_of({".f4e", ".b4e", ".rc8", ".ecl", ".ecr", ".rc16"});
    dec.simple(3, LANEWISE(permute_bytes(m.mode, a, b, c)));
  } else if (op == "bmsk" || op == "szext") {
    mods.sat = dec.require_one_of({".wrap", ".clamp"});
    dec.simple(2, op == "bmsk" ? LANEWISE(low_bits(field_operand(m.sat, b)) << field_operand(m.sat, a))
                               : LANEWISE(extract_field(m, a, 0, field_operand(m.sat, b))));
  } else if (op == "and")
    dec.simple(2, LANEWISE(a & b));
  else if (op == "or")
    dec.simple(2, LANEWISE(a | b));
  else if (op == "xor")
    dec.simple(2, LANEWISE(a ^ b));
  else if (op == "not")
    dec.simple(1, LANEWISE(~a & m.mask));
  else if (op == "cnot")
    dec.simple(1, LANEWISE(!(a & m.mask)));
  else if (op == "lop3")
    dec.simple(4, LANEWISE(lookup_logic(a, b, c, d)));
  else if (op == "shl")
    dec.simple(2, LANEWISE(u32(b) < 64 ? a << (b & 63) : 0));
  else if (op == "shr")
    dec.simple(2, LANEWISE(shift_right(m, a, b)));
  else if (op == "popc")
    dec.simple(1, LANEWISE(std::popcount(a & m.mask)));
  else if (op == "clz")
    dec.simple(1, LANEWISE(m.type.bits - std::bit_width(a & m.mask)));
  else if (op == "brev")
    dec.simple(1, LANEWISE(reverse_bits(a, m.type.bits)));
  else if (op == "fns")
    dec.simple(3, LANEWISE(find_nth_bit(a, b, c)));
  else if (op == "bfe")
    dec.simple(3, LANEWISE(extract_field(m, a, b, c)));
  else if (op == "bfi")
    dec.simple(4, LANEWISE(insert_field(a, b, c, d)));
  else
    return false;
  return true;
}

}  // namespace

bool decode_integer(Decoder& dec) {
  dec.take_operand_type();
  return decode_carry(dec) || decode_arithmetic(dec) || decode_bitwise(dec);
}

}  // namespace cudasim
