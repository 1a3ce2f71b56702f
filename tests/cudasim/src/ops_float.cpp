// Floating-point arithmetic. The .approx forms give the correctly rounded result.
#include <cfenv>

#include "decoder.h"
#include "floats.h"

namespace cudasim {
namespace {

using FloatFunction = double (*)(double, double, double);

// Any format: computes in double, then rounds to the destination.
u64 through_double(const Modifiers& m, FloatFunction function, u64 a, u64 b, u64 c) {
  return per_element(m.type, [&](int i) {
    const auto value = [&](u64 bits) { return decode_element(m.type, bits, i, m.ftz); };
    return encode_element(m, function(value(a), value(b), value(c)), m.ftz);
  });
}

#define THROUGH_DOUBLE(...)                                                                                          \
  LANEWISE(through_double(                                                                                           \
      m, [](double x, [[maybe_unused]] double y, [[maybe_unused]] double z) -> double { return __VA_ARGS__; }, a, b, \
      c))

void with_directed_rounding(Warp& warp, const Instr& in, Mask active) {
  static constexpr int kModes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  std::fesetround(kModes[int(in.mods.round)]);
  in.inner(warp, in, active);
  std::fesetround(FE_TONEAREST);
}

// An IEEE operation: the host's own for f32 and f64, `narrow` for the 16-bit formats.
template <class Op>
void ieee(Decoder& dec, size_t sources, Op, Handler narrow = nullptr) {
  const Format format = dec.mods.type.format;
  dec.take_rounding();
  dec.simple(sources, format == kF32   ? LANEWISE(f32_bits(m, Op{}(as_f32(m, a), as_f32(m, b), as_f32(m, c))))
                      : format == kF64 ? LANEWISE(f64_bits(Op{}(as_f64(a), as_f64(b), as_f64(c))))
                                       : narrow);
  if (!dec.in.run) throw Unsupported{};
  if (dec.mods.round != Round::Nearest) dec.in.inner = std::exchange(dec.in.run, with_directed_rounding);
}

enum MinMaxMode : u8 { kMaximum = 1, kPropagateNan = 2, kXorSign = 4 };

u64 min_max(const Modifiers& m, u64 a, u64 b) {
  const Format format = m.type.format;
  return per_element(m.type, [&](int i) {
    double x = decode_element(m.type, a, i, m.ftz), y = decode_element(m.type, b, i, m.ftz);
    if (m.mode & kPropagateNan ? std::isunordered(x, y) : std::isnan(x) && std::isnan(y)) return format.nan();
    u64 sign = 0;
    if (m.mode & kXorSign) {
      sign = element(m.type, a ^ b, i) & format.sign();
      x = std::fabs(x);
      y = std::fabs(y);
    }
    const bool x_is_less = x < y || (x == y && std::signbit(x));  // -0 is below +0
    const bool take_x = std::isnan(y) || (!std::isnan(x) && x_is_less != bool(m.mode & kMaximum));
    return format.encode(take_x ? x : y) | sign;
  });
}

// abs and neg act on the sign bit alone.
u64 change_sign(const Modifiers& m, u64 a, bool clear) {
  const Format format = m.type.format;
  return per_element(m.type, [&](int i) {
    const u64 bits = m.ftz ? format.flush(element(m.type, a, i)) : element(m.type, a, i);
    return clear ? bits & ~format.sign() : bits ^ format.sign();
  });
}

bool has_class(const Modifiers& m, u64 a) {
  const Format format = m.type.format;
  const u64 magnitude = a & (format.sign() - 1), infinity = format.infinity();
  const bool subnormal = magnitude && !(magnitude & infinity);
  const bool classes[] = {magnitude < infinity,
                          magnitude == infinity,
                          magnitude <= infinity,
                          magnitude > infinity,
                          magnitude < infinity && !subnormal,
                          subnormal};
  return classes[m.mode];
}

// div.approx is x * (1 / y) with a reciprocal that underflows to zero beyond 2^126.
double approximate_quotient(double x, double y) { return std::fabs(y) > 0x1p126 ? x * std::copysign(0.0, y) : x / y; }

bool decode_approximation(Decoder& dec) {
  const std::string_view op = dec.op;
  if (op == "div")
    dec.simple(2, THROUGH_DOUBLE(approximate_quotient(x, y)));
  else if (op == "rcp")
    dec.simple(1, THROUGH_DOUBLE(1 / x));
  else if (op == "sqrt")
    dec.simple(1, THROUGH_DOUBLE(std::sqrt(x)));
  else if (op == "rsqrt")
    dec.simple(1, THROUGH_DOUBLE(1 / std::sqrt(x)));
  else if (op == "ex2")
    dec.simple(1, THROUGH_DOUBLE(std::exp2(x)));
  else if (op == "lg2")
    dec.simple(1, THROUGH_DOUBLE(std::log2(x)));
  else if (op == "sin")
    dec.simple(1, THROUGH_DOUBLE(std::sin(x)));
  else if (op == "cos")
    dec.simple(1, THROUGH_DOUBLE(std::cos(x)));
  else if (op == "tanh")
    dec.simple(1, THROUGH_DOUBLE(std::tanh(x)));
  else
    return false;
  return true;
}

}  // namespace

bool decode_float(Decoder& dec) {
  const std::string_view op = dec.op;
  Modifiers& mods = dec.mods;
  mods.type = dec.take_type();
  mods.ftz = dec.take(".ftz");
  mods.sat = dec.take(".sat");
  mods.relu = dec.take(".relu");
  if (dec.take(".approx")) return decode_approximation(dec);

  if (op == "add") {
    ieee(dec, 2, [](auto x, auto y, auto) { return x + y; }, THROUGH_DOUBLE(x + y));
  } else if (op == "sub") {
    ieee(dec, 2, [](auto x, auto y, auto) { return x - y; }, THROUGH_DOUBLE(x - y));
  } else if (op == "mul") {
    ieee(dec, 2, [](auto x, auto y, auto) { return x * y; }, THROUGH_DOUBLE(x * y));
  } else if (op == "fma" || op == "mad") {
    ieee(dec, 3, [](auto x, auto y, auto z) { return std::fma(x, y, z); }, THROUGH_DOUBLE(fma_to_odd(x, y, z)));
  } else if (op == "div") {
    dec.ignore({".full"});
    ieee(dec, 2, [](auto x, auto y, auto) { return x / y; });
  } else if (op == "rcp") {
    ieee(dec, 1, [](auto x, auto, auto) { return 1 / x; });
  } else if (op == "sqrt") {
    ieee(dec, 1, [](auto x, auto, auto) { return std::sqrt(x); });
  } else if (op == "min" || op == "max") {
    if (op == "max") mods.mode |= kMaximum;
    if (dec.take(".NaN")) mods.mode |= kPropagateNan;
    if (dec.take(".xorsign") && dec.take(".abs")) mods.mode |= kXorSign;
    dec.simple(2, LANEWISE(min_max(m, a, b)));
  } else if (op == "abs" || op == "neg") {
    mods.mode = op == "abs";
    dec.simple(1, LANEWISE(change_sign(m, a, m.mode)));
  } else if (op == "copysign") {
    dec.simple(2, LANEWISE((a & m.type.format.sign()) | (b & ~m.type.format.sign())));
  } else if (op == "testp") {
    mods.mode = dec.require_one_of({".finite", ".infinite", ".number", ".notanumber", ".normal", ".subnormal"});
    dec.simple(1, LANEWISE(has_class(m, a)));
  } else {
    return false;
  }
  return true;
}

}  // namespace cudasim
