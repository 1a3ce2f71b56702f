#include "stats.h"

#include <algorithm>
#include <cstdio>

namespace cudasim::stats {
namespace {

struct KernelRecord {
  std::string name;
  std::vector<std::string> shapes;
  Counters counters{};
};

constexpr size_t kShapesShown = 4;
Counters whole_run, resettable;
auto& kernel_records = immortal<std::vector<KernelRecord>>();

void print_device_work(const Counters& c) {
  const u64 moved = c.read + c.written;
  std::fprintf(
      stderr,
      "    global read %lu B, written %lu B, in sectors %lu B, 16-byte share %.1f%%, local %lu B, atomics %lu, "
      "thread-instructions %lu\n",
      c.read, c.written, 32 * c.sectors, moved ? 100.0 * double(c.wide) / double(moved) : 0.0, c.local_bytes, c.atomics,
      c.instructions);
}

}  // namespace

void add(u64 Counters::* counter, u64 amount) {
  whole_run.*counter += amount;
  resettable.*counter += amount;
}

void add_launch(const Launch& launch, const Counters& counters) {
  KernelRecord unreported, *record = &unreported;
  if (settings().stats) {
    const auto known = std::ranges::find(kernel_records, launch.program->name, &KernelRecord::name);
    record = known != kernel_records.end()
                 ? &*known
                 : &kernel_records.emplace_back(launch.program->name, std::vector<std::string>{});
    const std::string shape = launch.grid.str() + "x" + launch.block.str();
    if (record->shapes.size() <= kShapesShown && !std::ranges::count(record->shapes, shape))
      record->shapes.push_back(shape);
  }
  for (u64 Counters::* counter :
       {&Counters::launches, &Counters::read, &Counters::written, &Counters::wide, &Counters::local_bytes,
        &Counters::atomics, &Counters::instructions, &Counters::sectors}) {
    add(counter, counters.*counter);
    record->counters.*counter += counters.*counter;
  }
  add(&Counters::argument_bytes, launch.params.size());
}

Counters& since_reset() { return resettable; }

void print_report() {
  std::fflush(stdout);
  std::fprintf(stderr, "cudasim: counts from a CPU simulation, not from a GPU\n");
  for (const KernelRecord& record : kernel_records) {
    std::string shapes;
    for (size_t i = 0; i < record.shapes.size(); ++i) shapes += i < kShapesShown ? " " + record.shapes[i] : " ...";
    std::fprintf(stderr, "  kernel %s\n    launches %lu, grid x block%s\n", record.name.c_str(),
                 record.counters.launches, shapes.c_str());
    print_device_work(record.counters);
  }
  const Counters& c = whole_run;
  std::fprintf(stderr, "  total\n    launches %lu, host syncs %lu, copies %lu (%lu B), memsets %lu, allocations %lu\n",
               c.launches, c.waits, c.copies, c.copy_bytes, c.memsets, c.allocations);
  print_device_work(c);
  std::fprintf(stderr, "    runtime calls %lu, pointer queries %lu\n", c.runtime_calls, c.pointer_queries);
}

}  // namespace cudasim::stats
