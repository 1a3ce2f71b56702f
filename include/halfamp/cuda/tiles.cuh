// How rows are cut into tiles, one block's work at a time, and the table of them that a launch carries.
#pragma once

#include <halfamp/engine/rows.hpp>

#include <span>

namespace halfamp::detail {

// An H100's memory needs about 20 KiB of loads in flight on each SM (3.35 TB/s over 132 SMs, for some 700 ns).
// These give it 48 KiB, and leave a thread 80 registers.
inline constexpr int block_threads = 256;
inline constexpr int blocks_per_sm = 3;
inline constexpr int bytes_in_flight_per_thread = 64;
inline constexpr int wide_access_bytes = 16;

/// Longer lists take more launches. The table travels in the kernel's arguments, so a captured graph owns its copy.
inline constexpr int rows_per_launch = 256;

template <class Functor, class Signature>
struct tile_shape {
  static constexpr unsigned reads = Functor::reads & Signature::present, writes = Functor::writes & Signature::present;

  /// A pack has enough elements to fill a wide access in its narrowest tensor.
  static constexpr int lanes = [] {
    int narrowest = 8;
    for (int i = 0; i < Signature::streams; ++i)
      if ((Signature::present >> i & 1) && Signature::bytes(i) < narrowest) narrowest = Signature::bytes(i);
    return Signature::block != 0 ? Signature::block : wide_access_bytes / narrowest;
  }();

  /// Packs to a thread.
  static constexpr int packs = [] {
    int bytes = 0;
    for (int i = 0; i < Signature::streams; ++i) bytes += reads >> i & 1 ? lanes * Signature::bytes(i) : 0;
    return bytes < bytes_in_flight_per_thread ? bytes_in_flight_per_thread / bytes : 1;
  }();

  static constexpr int elements = block_threads * packs * lanes;
};

template <class Functor>
struct tiled_row {
  std::uintptr_t address[Functor::streams];
  std::uint64_t count;
  /// The tiles of this row and of those before it in the launch.
  std::uint64_t end_tile;
  std::uint32_t index;
  std::uint8_t kind;
  /// The first tile begins this many elements before the tensors do, so that its accesses are aligned.
  std::uint8_t lead;
  /// A bit for each tensor that is aligned with that lead. The others are accessed one element at a time.
  std::uint8_t aligned;
  typename settings_of<Functor>::type settings;
};

template <class Functor, int Capacity>
struct tile_table {
  std::uint64_t tiles;
  int size;
  tiled_row<Functor> rows[Capacity];
};

/// Picks the lead that makes the most bytes wide. Views at one element offset into flat buffers all agree on it.
template <class Functor, class Signature>
void align(tiled_row<Functor>& row) {
  using shape = tile_shape<Functor, Signature>;
  int best = -1;
  constexpr int leads = Signature::block != 0 ? 1 : shape::lanes;  // a lead would move the blocks' borders
  for (int lead = 0; lead < leads && row.aligned != Signature::present; ++lead) {
    int aligned = 0, bytes = 0;
    for (int i = 0; i < Signature::streams; ++i) {
      if ((Signature::present >> i & 1) == 0) continue;
      if ((row.address[i] - static_cast<unsigned>(lead * Signature::bytes(i))) % wide_access_bytes != 0) continue;
      aligned |= 1 << i;
      bytes += Signature::bytes(i) * static_cast<int>((shape::reads >> i & 1) + (shape::writes >> i & 1));
    }
    if (bytes <= best) continue;
    best = bytes;
    row.lead = static_cast<std::uint8_t>(lead);
    row.aligned = static_cast<std::uint8_t>(aligned);
  }
}

template <class Functor, int Capacity>
tile_table<Functor, Capacity> make_tile_table(std::span<const row_for<Functor>> rows) {
  tile_table<Functor, Capacity> table{};
  for (const auto& row : rows) {
    auto& tiled = table.rows[table.size++];
    for (int i = 0; i < Functor::streams; ++i) tiled.address[i] = reinterpret_cast<std::uintptr_t>(row.data[i]);
    tiled.count = row.count;
    tiled.index = row.index;
    tiled.kind = row.kind;
    tiled.settings = row.settings;
    Functor::formats::visit(row.kind, [&]<class Signature>(Signature) {
      constexpr std::uint64_t elements = tile_shape<Functor, Signature>::elements;
      align<Functor, Signature>(tiled);
      table.tiles += (tiled.lead + row.count + elements - 1) / elements;
    });
    tiled.end_tile = table.tiles;
  }
  return table;
}

}  // namespace halfamp::detail
