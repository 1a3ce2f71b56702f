// Loads, stores, atomics and fences. Memory is sequentially consistent here, so orderings matter
// only to the race checks.
#include <algorithm>

#include "access.h"
#include "decoder.h"
#include "floats.h"

namespace cudasim {
namespace {

// One request fetches each 32-byte sector that its lanes touch. An access is aligned, so it lies in one.
void count_sectors(const Warp& warp, const Instr& in, Mask active) {
  if (in.space == Space::Const) return;
  u64 sectors[kLanes], *end = sectors;
  for (int lane : Lanes{active}) {
    const u64 address = operand_address(warp, in, lane);
    if (address >> 48 == kGlobalWindow) *end++ = address / 32;
  }
  std::sort(sectors, end);
  warp.grid->counters.sectors += std::unique(sectors, end) - sectors;
}

template <class Word>
void load(Warp& warp, const Instr& in, Mask active) {
  const int count = in.mods.count;
  warp.polls += in.strong;
  count_sectors(warp, in, active);
  for (int lane : Lanes{active}) {
    const u8* bytes = locate(warp, in, lane, operand_address(warp, in, lane), count * sizeof(Word), Access::Read);
    for (int i = 0; i < count; ++i) {
      Word word;
      std::memcpy(&word, bytes + i * sizeof word, sizeof word);
      warp[in.dst[i]][lane] = in.mods.extend(word);
    }
  }
}

// From a fixed place in the kernel's parameters: one lane's load serves them all.
void load_parameter(Warp& warp, const Instr& in, Mask active) {
  in.inner(warp, in, active & -active);
  for (int i = 0; i < in.mods.count; ++i) {
    u64* values = warp[in.dst[i]];
    const u64 value = values[*Lanes{active}];
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = active >> lane & 1 ? value : values[lane];
  }
}

template <class Word>
void store(Warp& warp, const Instr& in, Mask active) {
  const int count = in.mods.count;
  if (in.publishes) warp.block->fence();
  count_sectors(warp, in, active);
  for (int lane : Lanes{active}) {
    Word words[4];
    for (int i = 0; i < count; ++i) words[i] = warp[in.src[i]][lane];
    u8* bytes = locate(warp, in, lane, operand_address(warp, in, lane), count * sizeof(Word), Access::Write, words);
    for (int i = 0; i < count; ++i) std::memcpy(bytes + i * sizeof(Word), &words[i], sizeof(Word));
  }
}

enum AtomicOp : u8 {
  kAtomAdd,
  kAtomMin,
  kAtomMax,
  kAtomAnd,
  kAtomOr,
  kAtomXor,
  kAtomInc,
  kAtomDec,
  kAtomExch,
  kAtomCas
};

u64 float_atomic_result(const Modifiers& m, u64 old, u64 b, bool global) {
  const bool ftz = global && m.type.format == kF32;  // as the hardware's f32 atomic add does
  return per_element(m.type, [&](int i) {
    const double x = decode_element(m.type, old, i, ftz), y = decode_element(m.type, b, i, ftz);
    return encode_element(m, m.mode == kAtomAdd ? x + y : m.mode == kAtomMin ? std::fmin(x, y) : std::fmax(x, y), ftz);
  });
}

u64 integer_atomic_result(const Modifiers& m, u64 old, u64 b, u64 c) {
  b &= m.mask;
  switch (m.mode) {
    case kAtomAdd: return old + b;
    case kAtomMin: return m.rank(b) < m.rank(old) ? b : old;
    case kAtomMax: return m.rank(b) > m.rank(old) ? b : old;
    case kAtomAnd: return old & b;
    case kAtomOr: return old | b;
    case kAtomXor: return old ^ b;
    case kAtomInc: return old >= b ? 0 : old + 1;
    case kAtomDec: return old == 0 || old > b ? b : old - 1;
    case kAtomExch: return b;
    default: return old == b ? c : old;
  }
}

void atomic(Warp& warp, const Instr& in, Mask active) {
  const Modifiers& m = in.mods;
  const u32 size = m.type.bytes();
  ++warp.polls;
  if (in.publishes) warp.block->fence();
  warp.grid->counters.atomics += std::popcount(active);
  const int first = int(random_below(kLanes));  // the order among lanes is unspecified too
  for (int step : Lanes{std::rotr(active, first)}) {
    const int lane = (first + step) % kLanes;
    const u64 address = operand_address(warp, in, lane);
    u8* bytes = locate(warp, in, lane, address, size * m.count, Access::Atomic);
    u64 old[4] = {};
    for (int i = 0; i < m.count; ++i, bytes += size) {
      std::memcpy(&old[i], bytes, size);
      const u64 b = warp[in.src[i]][lane];
      const u64 result = m.type.is_float() ? float_atomic_result(m, old[i], b, address >> 48 == kGlobalWindow)
                                           : integer_atomic_result(m, old[i], b, warp[in.src[1]][lane]);
      warp.grid->progress += std::memcmp(bytes, &result, size) != 0;
      std::memcpy(bytes, &result, size);
    }
    for (int i = 0; i < m.count; ++i) warp[in.dst[i]][lane] = old[i];
  }
}

// The modifiers that all memory instructions share.
void take_access_modifiers(Decoder& dec) {
  dec.take_space();
  const bool both = dec.take(".acq_rel"), releases = both || dec.take(".release"), block_scope = dec.take(".cta");
  dec.in.acquires = both || dec.take(".acquire");
  dec.in.publishes = releases && !block_scope;
  dec.in.strong = dec.in.acquires || releases || dec.take_one_of({".volatile", ".relaxed"}) >= 0;
  dec.ignore({".weak", ".mmio", ".cluster", ".gpu", ".sys"});
  dec.ignore({".nc", ".ca", ".cg", ".cs", ".lu", ".cv", ".wb", ".wt"});
  dec.ignore_prefixed(".L1::");
  dec.ignore_prefixed(".L2::");
  dec.mods.count = 1 << (1 + dec.take_one_of({".v2", ".v4"}));
  dec.take_operand_type();
  if (dec.mods.count * dec.mods.type.bytes() > 16) throw Unsupported{};
}

void decode_atomic(Decoder& dec) {
  take_access_modifiers(dec);
  dec.ignore({".noftz"});
  dec.in.strong = true;
  dec.mods.mode = dec.require_one_of({".add", ".min", ".max", ".and", ".or", ".xor", ".inc", ".dec", ".exch", ".cas"});
  size_t next = 0;
  if (dec.op == "atom") dec.spread(next++, dec.in.dst);
  dec.address(next++);
  dec.spread(next++, dec.in.src, dec.mods.type);
  if (dec.mods.mode == kAtomCas) dec.in.src[1] = dec.source(next);
  dec.in.run = atomic;
}

}  // namespace

bool decode_memory(Decoder& dec) {
  static constexpr Handler kLoads[] = {load<u8>, load<u16>, load<u32>, load<u64>};
  static constexpr Handler kStores[] = {store<u8>, store<u16>, store<u32>, store<u64>};
  if (dec.op == "ld" || dec.op == "ldu" || dec.op == "st") {
    const bool is_store = dec.op == "st";
    take_access_modifiers(dec);
    dec.address(is_store ? 0 : 1);
    if (dec.spread(is_store ? 1 : 0, is_store ? dec.in.src : dec.in.dst, dec.mods.type) != dec.mods.count)
      throw Unsupported{};
    dec.in.run = (is_store ? kStores : kLoads)[std::countr_zero(dec.mods.type.bytes())];
    const Slot base = dec.in.base;
    if (!is_store && base & kConstantSlot &&
        dec.linker.program().constants[(base - kZero) * kLanes] >> 48 == kParamWindow)
      dec.in.inner = std::exchange(dec.in.run, load_parameter);
  } else if (dec.op == "atom" || dec.op == "red") {
    decode_atomic(dec);
  } else if (dec.op == "fence" || dec.op == "membar") {
    dec.in.publishes = !dec.take(".cta");
    dec.ignore_prefixed(".");
    dec.in.run = [](Warp& warp, const Instr& in, Mask) {
      if (in.publishes) warp.block->fence();
    };
  } else if (dec.op == "prefetch" || dec.op == "prefetchu" || dec.op == "createpolicy" || dec.op == "applypriority") {
    dec.ignore_prefixed(".");
    dec.in.run = [](Warp&, const Instr&, Mask) {};
  } else {
    return false;
  }
  return true;
}

}  // namespace cudasim
