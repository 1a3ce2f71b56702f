// Moves, conversions between types and between address spaces, and the special registers.
#include <algorithm>

#include "decoder.h"
#include "floats.h"

namespace cudasim {
namespace {

u64 pack(const Modifiers& m, u64 a, u64 b, u64 c, u64 d) {
  const int width = m.type.bits / m.count;
  const u64 mask = low_bits(width), low = (a & mask) | (b & mask) << width;
  return m.count == 2 ? low : low | (c & mask) << 2 * width | (d & mask) << 3 * width;
}

void unpack(Warp& warp, const Instr& in, Mask active) {
  const int count = in.mods.count, width = in.mods.type.bits / count;
  for (int lane : Lanes{active}) {
    const u64 whole = warp[in.src[0]][lane];
    for (int i = 0; i < count; ++i) warp[in.dst[i]][lane] = whole >> i * width;
  }
}

// Time is the number of instructions run so far; reading it counts as polling.
void read_clock(Warp& warp, const Instr& in, Mask active) {
  ++warp.polls;
  ++warp.grid->progress;
  for (int lane : Lanes{active}) warp[in.dst[0]][lane] = warp.grid->counters.instructions;
}

void decode_mov(Decoder& dec) {
  Modifiers& mods = dec.mods;
  mods.type = dec.take_type();
  const size_t destinations = dec.spread(0, dec.in.dst);
  if (const auto name = dec.operand(1).name; name == "%clock" || name == "%clock64" || name == "%globaltimer") {
    dec.in.run = read_clock;
    return;
  }
  const size_t sources = dec.spread(1, dec.in.src, mods.type);
  mods.count = std::max(destinations, sources);
  dec.in.run = destinations > 1 ? unpack : sources > 1 ? LANEWISE(pack(m, a, b, c, d)) : LANEWISE(a);
}

// In a conversion, m.type is the destination, and m.mask and m.sign describe the source.
u64 fit_integer(Type type, u64 value) {
  const int unused = 64 - type.bits;
  return type.is_signed() ? i64(value << unused) >> unused : value << unused >> unused;
}

u64 clamp_integer(Type type, __int128 value) {
  const __int128 most = low_bits(type.bits - type.is_signed());
  return std::clamp<__int128>(value, type.is_signed() ? -most - 1 : 0, most);
}

double round_to_integer(double value, Round round) {
  switch (round) {
    case Round::Zero: return std::trunc(value);
    case Round::Down: return std::floor(value);
    case Round::Up: return std::ceil(value);
    default: return std::nearbyint(value);
  }
}

// In cvt, .ftz applies to f32 only.
double source_float(const Modifiers& m, u64 a, int index) {
  return decode_element(m.from, a, index, m.ftz && m.from.format == kF32);
}

u64 float_to_integer(const Modifiers& m, u64 a) {
  const double value = round_to_integer(source_float(m, a, 0), m.round);
  if (!std::isnan(value)) return clamp_integer(m.type, __int128(std::clamp(value, -0x1p65, 0x1p65)));
  return m.from.bits == 64 || m.type.bits == 64 ? fit_integer(m.type, u64{1} << (m.type.bits - 1)) : 0;
}

u64 integer_to_float(const Modifiers& m, u64 a) {
  const bool negative = a & m.sign;
  const u64 magnitude = negative ? -m.extend(a) : m.extend(a);
  if (m.sat) return m.type.format.encode(!negative && magnitude ? 1.0 : 0.0);
  return m.type.format.encode(negative, magnitude, 0, m.round);
}

// With two scalar sources, the first goes to the upper half.
u64 float_to_float(const Modifiers& m, u64 a, u64 b) {
  const bool two_sources = m.type.elements > m.from.elements;
  const u64 result = per_element(m.type, [&](int i) {
    double value = two_sources ? source_float(m, i ? a : b, 0) : source_float(m, a, i);
    if (m.mode) value = round_to_integer(value, m.round);
    return encode_element(m, value, m.ftz && m.type.format == kF32);
  });
  return m.type.format == kTF32 ? result << 13 : result;
}

void decode_cvt(Decoder& dec) {
  Modifiers& mods = dec.mods;
  const Type to = mods.type = dec.take_type(), from = mods.from = dec.take_type();
  dec.set_integer_width(from);
  const int integer_rounding = dec.take_one_of({".rni", ".rzi", ".rmi", ".rpi"});
  if ((mods.mode = integer_rounding >= 0))
    mods.round = Round(integer_rounding);
  else
    dec.take_rounding();
  mods.ftz = dec.take(".ftz");
  mods.sat = dec.take(".sat");
  mods.satfinite = dec.take(".satfinite");
  mods.relu = dec.take(".relu");

  Handler handler;
  if (from.format == kBF16 && to.format == kF32 && !mods.ftz && !mods.sat)
    handler = LANEWISE(a << 16);
  else if (from.is_float() && to.is_float())
    handler = LANEWISE(float_to_float(m, a, b));
  else if (from.is_float())
    handler = LANEWISE(float_to_integer(m, a));
  else if (to.is_float())
    handler = LANEWISE(integer_to_float(m, a));
  else if (!mods.sat)
    handler = LANEWISE(fit_integer(m.type, m.extend(a)));
  else
    handler = LANEWISE(clamp_integer(m.type, m.sign ? __int128(i64(m.extend(a))) : __int128(a & m.mask)));
  const size_t sources = to.elements > from.elements ? 2 : 1;
  dec.simple(sources, handler);
  for (size_t i = 0; i < sources; ++i) dec.in.src[i] = dec.source(i + 1, from);
}

void decode_cvta(Decoder& dec) {
  const bool to_space = dec.take(".to");
  dec.take_space();
  if (dec.take_type().bits != 64) throw Unsupported{};
  if (dec.in.space != Space::Shared)
    dec.simple(1, LANEWISE(a));
  else
    dec.simple(1, to_space ? LANEWISE(u32(a)) : LANEWISE(in_window(kSharedWindow, u32(a))));
}

void decode_isspacep(Decoder& dec) {
  dec.take_space();
  switch (dec.in.space) {
    case Space::Global: dec.mods.mode = kGlobalWindow; break;
    case Space::Shared: dec.mods.mode = kSharedWindow; break;
    case Space::Local: dec.mods.mode = kLocalWindow; break;
    case Space::Param: dec.mods.mode = kParamWindow; break;
    default: throw Unsupported{};
  }
  dec.simple(1, LANEWISE(a >> 48 == m.mode));
}

}  // namespace

bool decode_move(Decoder& dec) {
  if (dec.op == "mov")
    decode_mov(dec);
  else if (dec.op == "cvt")
    decode_cvt(dec);
  else if (dec.op == "cvta")
    decode_cvta(dec);
  else if (dec.op == "isspacep")
    decode_isspacep(dec);
  else
    return false;
  return true;
}

u64 (*special_register(std::string_view name))(const Warp&, int lane) {
#define SPECIAL(spelling, ...) \
  if (name == spelling)        \
  return []([[maybe_unused]] const Warp& w, [[maybe_unused]] int lane) -> u64 { return __VA_ARGS__; }
#define SPECIAL_XYZ(spelling, dim) \
  SPECIAL(spelling ".x", (dim).x); \
  SPECIAL(spelling ".y", (dim).y); \
  SPECIAL(spelling ".z", (dim).z)
  SPECIAL_XYZ("%tid", w.grid->launch.block.position(w.thread(lane)));
  SPECIAL_XYZ("%ntid", w.grid->launch.block);
  SPECIAL_XYZ("%ctaid", w.block->index);
  SPECIAL_XYZ("%nctaid", w.grid->launch.grid);
  SPECIAL("%laneid", lane);
  SPECIAL("%warpid", w.index);
  SPECIAL("%nwarpid", 64);
  SPECIAL("%smid", w.block->linear_index % settings().sms);
  SPECIAL("%nsmid", settings().sms);
  SPECIAL("%lanemask_eq", 1u << lane);
  SPECIAL("%lanemask_lt", low_bits(lane));
  SPECIAL("%lanemask_le", low_bits(lane + 1));
  SPECIAL("%lanemask_gt", ~low_bits(lane + 1));
  SPECIAL("%lanemask_ge", ~low_bits(lane));
  SPECIAL("%dynamic_smem_size", w.grid->launch.dynamic_shared);
  SPECIAL("%total_smem_size", w.grid->shared.declared);
  SPECIAL("%reserved_smem_offset_1", kReservedSharedOffset);
  SPECIAL("%envreg1", w.grid->launch.grid_workspace >> 32);
  SPECIAL("%envreg2", u32(w.grid->launch.grid_workspace));
#undef SPECIAL_XYZ
#undef SPECIAL
  return nullptr;
}

}  // namespace cudasim
