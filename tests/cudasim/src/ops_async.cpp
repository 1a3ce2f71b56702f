// cp.async, its bulk form and mbarrier, which cub::DeviceTransform uses. Copies finish at once,
// so a missing wait for one goes unnoticed.
#include <algorithm>

#include "access.h"
#include "decoder.h"

namespace cudasim {
namespace {

struct Mbarrier {  // lives in the 8 bytes of shared memory that the program provides
  u64 phase : 1, expected : 20, pending : 20;
  i64 bytes_due : 23;
};

Mbarrier& mbarrier_at(Warp& warp, const Instr& in, int lane, u64 address) {
  return *reinterpret_cast<Mbarrier*>(locate(warp, in, lane, address, sizeof(Mbarrier), Access::Atomic));
}

void update_mbarrier(Warp& warp, Mbarrier& barrier, u32 arrivals, i64 bytes) {
  barrier.pending -= arrivals;
  barrier.bytes_due += bytes;
  ++warp.grid->progress;
  if (barrier.pending || barrier.bytes_due) return;
  barrier.phase ^= 1;
  barrier.pending = barrier.expected;
  warp.block->races.block_barrier();
}

enum MbarrierOp : u8 { kInit, kArrive, kArriveExpecting, kExpect, kTest };

// The state that `arrive` returns is just the phase, so waiting on a state is waiting on a parity.
void run_mbarrier(Warp& warp, const Instr& in, Mask active) {
  ++warp.polls;
  for (int lane : Lanes{active}) {
    Mbarrier& barrier = mbarrier_at(warp, in, lane, operand_address(warp, in, lane));
    const u32 value = warp[in.src[0]][lane];
    warp[in.dst[0]][lane] = in.mods.mode == kTest ? barrier.phase != (value & 1) : barrier.phase;
    switch (in.mods.mode) {
      case kInit: barrier = {0, value, value, 0}; break;
      case kArrive: update_mbarrier(warp, barrier, value, 0); break;
      case kArriveExpecting: update_mbarrier(warp, barrier, 1, value); break;
      case kExpect: update_mbarrier(warp, barrier, 0, value); break;
    }
  }
}

void decode_mbarrier(Decoder& dec) {
  dec.take_space();
  dec.take_type();
  dec.ignore({".release", ".acquire", ".relaxed", ".cta", ".cluster", ".parity", ".noComplete"});
  if (dec.take(".arrive"))
    dec.mods.mode = dec.take(".expect_tx") ? kArriveExpecting : kArrive;
  else if (dec.take(".expect_tx"))
    dec.mods.mode = kExpect;
  else if (dec.take(".test_wait") || dec.take(".try_wait"))
    dec.mods.mode = kTest;
  else
    dec.require_one_of({".init", ".inval"});
  size_t next = 0;
  if (dec.operand(0).kind != ptx::Operand::Address) dec.in.dst[0] = dec.source(next++);
  dec.address(next++);
  dec.in.src[0] = next < dec.operand_count() ? dec.source(next) : dec.linker.constant(1);
  dec.in.strong = true;
  dec.in.run = run_mbarrier;
}

// From global memory at src[0] + src[1] to shared memory at the usual address. src[2] is the size.
// `valid` bytes are read and the rest are zero.
void copy_to_shared(Warp& warp, const Instr& in, int lane, u32 valid) {
  const u64 from = warp[in.src[0]][lane] + warp[in.src[1]][lane], to = operand_address(warp, in, lane);
  const u32 size = warp[in.src[2]][lane], unit = std::min(size, 16u);
  for (u32 done = 0; done < size; done += unit) {
    u8 bytes[16] = {};
    const u32 wanted = std::min(unit, valid - std::min(valid, done)), step = wanted == unit ? unit : 1;
    for (u32 i = 0; i < wanted; i += step)
      std::memcpy(bytes + i, locate(warp, in, lane, from + done + i, step, Access::Read), step);
    std::memcpy(locate(warp, in, lane, to + done, unit, Access::Write, bytes), bytes, unit);
  }
}

void run_copy(Warp& warp, const Instr& in, Mask active) {
  for (int lane : Lanes{active}) copy_to_shared(warp, in, lane, warp[in.src[3]][lane]);
}

void run_bulk_copy(Warp& warp, const Instr& in, Mask active) {
  for (int lane : Lanes{active}) {
    const u32 size = warp[in.src[2]][lane];
    if (size % 16) warp.fault(in, lane, "the size of a bulk copy must be a multiple of 16");
    copy_to_shared(warp, in, lane, size);
    update_mbarrier(warp, mbarrier_at(warp, in, lane, in_window(kSharedWindow, u32(warp[in.src[3]][lane]))), 0,
                    -i64{size});
  }
}

void decode_copy(Decoder& dec) {
  if (dec.take_one_of({".commit_group", ".wait_group", ".wait_all"}) >= 0) {
    dec.in.run = [](Warp&, const Instr&, Mask) {};
    return;
  }
  const bool bulk = dec.take(".bulk"), hinted = dec.take(".L2::cache_hint");
  dec.take_space();
  if (dec.in.space != Space::Shared || !dec.take(".global")) throw Unsupported{};
  dec.ignore({".ca", ".cg", ".mbarrier::complete_tx::bytes"});
  dec.ignore_prefixed(".L2::");
  dec.address(0);
  dec.in.src[0] = dec.linker.named(dec.operand(1).name);
  dec.in.src[1] = dec.linker.constant(dec.operand(1).value);
  dec.in.src[2] = dec.in.src[3] = dec.source(2);
  if (bulk)
    dec.in.src[3] = dec.linker.named(dec.operand(3).name, dec.operand(3).value);
  else if (dec.operand_count() - hinted > 3)
    dec.in.src[3] = dec.source(3);
  dec.in.strong = bulk;
  dec.in.run = bulk ? run_bulk_copy : run_copy;
}

}  // namespace

bool decode_async(Decoder& dec) {
  if (dec.op == "mbarrier")
    decode_mbarrier(dec);
  else if (dec.op == "cp" && dec.take(".async"))
    decode_copy(dec);
  else
    return false;
  return true;
}

}  // namespace cudasim
