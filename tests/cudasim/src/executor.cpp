#include "executor.h"

#include <algorithm>
#include <memory>
#include <numeric>

namespace cudasim {
namespace {

constexpr u32 kPollsPerTurn = 16;
constexpr u64 kIdleTurnsUntilHang = 50'000;

Mask true_lanes(const u64* predicate) {
  Mask mask = 0;
  for (int lane = 0; lane < kLanes; ++lane) mask |= Mask(predicate[lane] & 1) << lane;
  return mask;
}

[[noreturn]] void report_deadlock(const Block& block) {
  // A lane stuck in a warp-level operation explains more than those that wait for it at a barrier.
  for (const Warp& warp : block.warps)
    for (int lane : Lanes{warp.at_collective})
      warp.fault(*warp.at[lane], lane, "deadlock: not all the lanes named in the mask reach this operation");
  for (const Warp& warp : block.warps)
    for (int lane : Lanes{warp.at_barrier})
      warp.fault(*warp.at[lane], lane, "deadlock: not all the expected threads reach this barrier");
  fail("deadlock in " + block.grid.program.name);
}

[[noreturn]] void report_hang(const Block& block) {
  for (const Warp& warp : block.warps)
    for (int lane : Lanes{warp.yielded})
      warp.fault(block.grid.program.code[warp.pc[lane]], lane,
                 "deadlock: every resident block is polling memory that nothing changes");
  fail("deadlock in " + block.grid.program.name);
}

}  // namespace

std::string describe(const Program& program, const Instr& in) {
  const ptx::Statement& statement = *in.statement;
  std::string result = text("PTX line %u: ", statement.line);
  for (char c : statement.source)
    if (!std::isspace(u8(c)))
      result += c;
    else if (result.back() != ' ')
      result += ' ';
  if (statement.file && statement.file < program.unit->files.size())
    result += text("  [%s:%u]", std::string(program.unit->files[statement.file]).c_str(), statement.file_line);
  return result;
}

std::string Warp::where(const Instr& in, int lane) const {
  return "\n  kernel " + grid->program.name + "\n  block " + block->index.str() + " thread " +
         grid->launch.block.position(thread(lane)).str() + "\n  " + describe(grid->program, in);
}

void Warp::fault(const Instr& in, int lane, const std::string& what) const { fail(what + where(in, lane)); }

void Warp::set_pc(Mask lanes, u32 value) {
  for (int lane = 0; lane < kLanes; ++lane) pc[lane] = lanes >> lane & 1 ? value : pc[lane];
}

void Warp::exit(Mask lanes) {
  live &= ~lanes;
  block->live_threads -= std::popcount(lanes);
  ++grid->progress;
  for (Barrier& barrier : block->barriers) block->release_if_complete(barrier);
}

bool Warp::all_members_present(const Instr& in, Mask active) {
  Mask named = 0;
  for (int lane : Lanes{active}) {
    at[lane] = &in;
    if (!(members(lane) >> lane & 1))
      fault(in, lane, text("the thread is not in the mask %#010x that it passes", members(lane)));
    named |= members(lane);
  }
  return (named & live & ~active) == 0;
}

// Lanes may meet at different copies of an operation, as long as they pass the same mask.
void Warp::release_collectives() {
  for (int lane : Lanes{at_collective}) {
    if (!(at_collective >> lane & 1)) continue;
    const Mask needed = members(lane) & live;
    bool complete = (needed & ~at_collective) == 0;
    for (int other : Lanes{complete ? needed : 0})
      complete &= at[other]->run == at[lane]->run && at[other]->mods.mode == at[lane]->mods.mode &&
                  members(other) == members(lane);
    if (!complete) continue;
    at_collective &= ~needed;
    at[lane]->run(*this, *at[lane], needed);
  }
}

void Warp::run() {
  for (;;) {
    if (at_collective) release_collectives();
    const Mask candidates = ready();
    if (!candidates) return;
    u32 first = ~0u, second = ~0u;
    Mask group = 0;
    for (int lane = 0; lane < kLanes; ++lane) first = std::min(first, candidates >> lane & 1 ? pc[lane] : ~0u);
    for (int lane = 0; lane < kLanes; ++lane) group |= Mask{pc[lane] == first} << lane;
    group &= candidates;
    for (int lane : Lanes{candidates & ~group}) second = std::min(second, pc[lane]);
    run_group(group, first, second);
  }
}

// Runs lanes that stand at the same instruction until they split, stop or catch up with others.
void Warp::run_group(Mask group, u32 here, u32 next_group_pc) {
  const Instr* code = grid->program.code.data();
  const int width = std::popcount(group);
  while (here < next_group_pc) {
    const Instr& in = code[here++];
    grid->counters.instructions += width;
    Mask active = group;
    if (in.guarded) active &= true_lanes((*this)[in.guard]) ^ -Mask{in.guard_negated};
    if (!active) continue;
    if (in.flow == Flow::Next || (in.flow == Flow::Collective && all_members_present(in, active))) {
      in.run(*this, in, active);
      continue;
    }
    // A loop that polls memory gives way, since it may be waiting for some other thread.
    const bool give_way = in.flow == Flow::Branch && in.target < here && polls >= kPollsPerTurn;
    if (in.flow == Flow::Branch && active == group && !give_way) {
      here = in.target;
      continue;
    }
    set_pc(group, here);
    if (in.flow == Flow::Branch)
      set_pc(active, in.target);
    else if (in.flow == Flow::Collective)
      at_collective |= active;
    else
      in.run(*this, in, active);
    if (give_way) {
      yielded |= active;
      polls = 0;
    }
    return;
  }
  set_pc(group, here);
}

Block::Block(Grid& grid)
    : grid(grid),
      warps((grid.launch.block.volume() + kLanes - 1) / kLanes),
      registers(warps.size() * grid.program.registers * kLanes, ~u64{0}),
      shared(grid.shared.used ? grid.shared.valid.size() : 0),
      local(grid.launch.block.volume() * grid.program.local.valid.size()),
      races(shared.size(), grid.launch.block.volume()) {
  for (Warp& warp : warps) {
    warp.block = this;
    warp.grid = &grid;
    warp.index = order.size();
    warp.banks = {&registers[u64{warp.index} * grid.program.registers * kLanes],
                  const_cast<u64*>(grid.program.constants.data())};
    order.push_back(&warp);
  }
}

void Block::start(u64 linear) {
  linear_index = linear;
  index = grid.launch.grid.position(linear);
  live_threads = grid.launch.block.volume();
  epoch = grid.fences.open_epoch(linear);
  std::fill(shared.begin(), shared.end(), kPoison);
  std::fill(local.begin(), local.end(), kPoison);
  races.block_barrier();
  for (Barrier& barrier : barriers)
    if (barrier.arrived) barrier = {};
  for (Warp& warp : warps) {
    warp.live = low_bits(live_threads - warp.thread(0));
    warp.at_barrier = warp.at_collective = warp.yielded = warp.polls = 0;
    warp.pc.fill(grid.program.entry);
    for (const Routine& routine : grid.program.routines) std::fill_n(warp[routine.return_pc], kLanes, 0);
    for (const SpecialRegister& special : grid.program.specials)
      for (int lane : Lanes{warp.live}) warp[special.slot][lane] = special.value(warp, lane);
  }
}

bool Block::run() {
  for (Warp& warp : warps) warp.yielded = 0;
  for (;;) {
    shuffle(order);
    for (Warp* warp : order) warp->run();
    if (live_threads == 0) return true;
    if (std::ranges::any_of(warps, &Warp::ready)) continue;
    if (std::ranges::any_of(warps, &Warp::yielded)) return false;
    report_deadlock(*this);
  }
}

void Block::release_if_complete(Barrier& barrier) {
  if (!barrier.arrived || barrier.arrived < (barrier.expected ? barrier.expected : live_threads)) return;
  const u32 exited = barrier.expected ? 0 : grid.launch.block.volume() - live_threads;
  for (Warp& warp : warps) {
    for (int lane : Lanes{barrier.waiting[warp.index]}) {
      const Instr& in = *warp.at[lane];
      if (exited && grid.strict)
        warp.fault(in, lane, text("barrier divergence: %u threads exited without reaching this barrier", exited));
      const u64 reductions[] = {barrier.votes, barrier.votes == barrier.arrived, barrier.votes != 0};
      warp[in.dst[0]][lane] = reductions[in.mods.combine];
    }
    warp.at_barrier &= ~barrier.waiting[warp.index];
  }
  barrier = {};
  races.block_barrier();
}

// Blocks run one after another in shuffled order. Only when one polls memory does a second start,
// and then the lowest-numbered one, on which single-pass scans rely.
Counters execute(const Launch& launch) {
  Grid grid{launch, *launch.program, launch.program->shared};
  grid.shared.add(launch.dynamic_shared, 1, 0);

  std::vector<u64> shuffled(launch.grid.volume());
  std::iota(shuffled.begin(), shuffled.end(), 0);
  shuffle(shuffled);
  std::vector<bool> started(shuffled.size());
  u64 unstarted = shuffled.size(), lowest = 0, idle_turns = 0;
  std::vector<std::unique_ptr<Block>> resident, spare;

  while (unstarted || !resident.empty()) {
    const u64 progress = grid.progress;
    if (unstarted && resident.size() < std::max(2u, launch.resident_blocks)) {
      while (started[lowest]) ++lowest;
      while (started[shuffled.back()]) shuffled.pop_back();
      const u64 index = resident.empty() ? shuffled.back() : lowest;
      started[index] = true;
      --unstarted;
      if (spare.empty()) spare.push_back(std::make_unique<Block>(grid));
      resident.push_back(std::move(spare.back()));
      spare.pop_back();
      resident.back()->start(index);
    }
    shuffle(resident);
    for (auto& block : resident)
      if (block->run()) spare.push_back(std::move(block));
    std::erase(resident, nullptr);

    idle_turns = grid.progress == progress ? idle_turns + 1 : 0;
    if (idle_turns * resident.size() > kIdleTurnsUntilHang && idle_turns > launch.resident_blocks)
      report_hang(*resident[0]);
  }
  grid.counters.launches = 1;
  return grid.counters;
}

}  // namespace cudasim
