// Comparison and selection.
#include "decoder.h"
#include "floats.h"

namespace cudasim {
namespace {

// A comparison operator is the set of relations that satisfy it.
enum Relation : u8 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

template <class T>
u8 relate(T a, T b) {
  return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
}

// The outcome for one element of the operands, whose type is m.from.
bool satisfies(const Modifiers& m, u64 a, u64 b, int index) {
  if (!m.from.is_float()) return m.mode & relate(m.rank(a), m.rank(b));
  return m.mode & relate(decode_element(m.from, a, index, m.ftz), decode_element(m.from, b, index, m.ftz));
}

bool combined(const Modifiers& m, bool outcome, u64 predicate) {
  const bool other = (predicate & 1) != m.negate;
  const bool results[] = {outcome, outcome && other, outcome || other, outcome != other};
  return results[m.combine];
}

// The second destination gets the complement, or the outcome for the upper half of an x2 type.
void set_predicates(Warp& warp, const Instr& in, Mask active) {
  const Modifiers& m = in.mods;
  for (int lane : Lanes{active}) {
    const u64 a = warp[in.src[0]][lane], b = warp[in.src[1]][lane], c = warp[in.src[2]][lane];
    const bool first = satisfies(m, a, b, 0), second = m.from.elements == 2 ? satisfies(m, a, b, 1) : !first;
    warp[in.dst[0]][lane] = combined(m, first, c);
    warp[in.dst[1]][lane] = combined(m, second, c);
  }
}

u64 set_value(const Modifiers& m, u64 a, u64 b, u64 c) {
  const u64 truth = m.type.is_float() ? m.type.format.encode(1.0) : ~u64{0};
  const auto outcome = [&](int i) { return combined(m, satisfies(m, a, b, i), c) ? truth : 0; };
  return m.from.elements == 2 ? per_element(m.from, outcome) : outcome(0);
}

void take_comparison(Decoder& dec) {
  static constexpr u8 kUnsignedForms[] = {kLess, kLess | kEqual, kGreater, kGreater | kEqual};
  Modifiers& mods = dec.mods;
  const int unsigned_form = dec.take_one_of({".lo", ".ls", ".hi", ".hs"});
  mods.mode = unsigned_form >= 0 ? kUnsignedForms[unsigned_form]
                                 : 1 + dec.require_one_of({".lt", ".eq", ".le", ".gt", ".ne", ".ge", ".num", ".nan",
                                                           ".ltu", ".equ", ".leu", ".gtu", ".neu", ".geu"});
  mods.combine = 1 + dec.take_one_of({".and", ".or", ".xor"});
  mods.ftz = dec.take(".ftz");
  dec.set_integer_width(mods.from = dec.take_type());
  dec.in.src[0] = dec.source(1, mods.from);
  dec.in.src[1] = dec.source(2, mods.from);
  if (mods.combine) dec.in.src[2] = dec.predicate(3);
}

}  // namespace

bool decode_compare(Decoder& dec) {
  Modifiers& mods = dec.mods;
  if (dec.op == "setp") {
    take_comparison(dec);
    const bool plain = dec.spread(0, dec.in.dst) == 1 && !mods.combine;
    if (plain && !mods.from.is_float())
      dec.in.run = LANEWISE((m.mode & relate(m.rank(a), m.rank(b))) != 0);
    else if (plain && mods.from.format == kF32)
      dec.in.run = LANEWISE((m.mode & relate(as_f32(m, a), as_f32(m, b))) != 0);
    else
      dec.in.run = set_predicates;
  } else if (dec.op == "set") {
    mods.type = dec.take_type();
    take_comparison(dec);
    dec.in.dst[0] = dec.source(0);
    dec.in.run = LANEWISE(set_value(m, a, b, c));
  } else if (dec.op == "selp") {
    mods.type = dec.take_type();
    dec.simple(3, LANEWISE(c & 1 ? a : b));
  } else if (dec.op == "slct") {
    mods.type = dec.take_type();
    dec.set_integer_width(mods.from = dec.take_type());
    mods.ftz = dec.take(".ftz");
    mods.mode = kGreater | kEqual;
    dec.simple(3, LANEWISE(satisfies(m, c, 0, 0) ? a : b));
    dec.in.src[2] = dec.source(3, mods.from);
  } else {
    return false;
  }
  return true;
}

}  // namespace cudasim
