#include "builtins.h"

#include <cstdio>

#include "access.h"

namespace cudasim {
namespace {

// One thread's view of a call.
struct Caller {
  Warp& warp;
  const Instr& in;
  int lane;

  const Call& call() const { return warp.grid->program.calls[in.target]; }

  u64 argument(size_t index) const {
    const Region region = call().arguments.at(index);
    u64 value = 0;
    std::memcpy(&value, warp.local(lane) + region.offset, std::min<size_t>(region.size, sizeof value));
    return value;
  }

  u64 read(u64 address, u32 size) const {
    u64 value = 0;
    std::memcpy(&value, locate(warp, in, lane, address, size, Access::Read), size);
    return value;
  }

  std::string string_at(u64 address) const {
    if (!address) return "(null)";
    std::string result;
    while (const char c = char(read(address++, 1))) result += c;
    return result;
  }
};

void print_formatted(const Caller& caller) {
  const std::string format = caller.string_at(caller.argument(0));
  u64 cursor = caller.argument(1);
  u32 count = 0;
  const auto next = [&](u32 size) {
    ++count;
    cursor = round_up(cursor, size) + size;
    return caller.read(cursor - size, size);
  };
  std::string out;
  for (size_t i = 0; i < format.size(); ++i) {
    const size_t end = format[i] == '%' ? format.find_first_of("%cdiouxXpeEfFgGaAs", i + 1) : format.npos;
    if (end == format.npos) {
      out += format[i];
      continue;
    }
    std::string spec;
    for (; i <= end; ++i) spec += format[i] == '*' ? std::to_string(int(next(4))) : std::string(1, format[i]);
    const char kind = format[--i];
    if (kind == '%')
      out += '%';
    else if (kind == 's')
      out += text(spec.c_str(), caller.string_at(next(8)).c_str());
    else if (std::strchr("eEfFgGaA", kind))
      out += text(spec.c_str(), std::bit_cast<double>(next(8)));
    else if (spec.find_first_of("lzjtp") != spec.npos)
      out += text(spec.c_str(), next(8));
    else
      out += text(spec.c_str(), u32(next(4)));
  }
  std::fwrite(out.data(), 1, out.size(), stdout);
  for (const Region& result : caller.call().results)
    std::memcpy(caller.warp.local(caller.lane) + result.offset, &count, sizeof count);
}

void print_lanes(Warp& warp, const Instr& in, Mask active) {
  for (int lane : Lanes{active}) print_formatted({warp, in, lane});
}

void fail_assertion(Warp& warp, const Instr& in, Mask active) {
  const Caller caller{warp, in, *Lanes{active}};
  std::fprintf(stderr, "cudasim: %s:%u: %s: Assertion `%s` failed.%s\n", caller.string_at(caller.argument(1)).c_str(),
               u32(caller.argument(2)), caller.string_at(caller.argument(3)).c_str(),
               caller.string_at(caller.argument(0)).c_str(), warp.where(in, caller.lane).c_str());
  throw KernelAborted{.assertion = true};
}

}  // namespace

Handler builtin_function(std::string_view name) {
  if (name == "vprintf") return print_lanes;
  if (name == "__assertfail") return fail_assertion;
  return nullptr;
}

}  // namespace cudasim
