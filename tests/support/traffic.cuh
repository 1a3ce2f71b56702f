// Checks under cudasim that a pass moves each byte once, in whole sectors.
#pragma once

#include "support/graph.cuh"

namespace test {

/// Where a pass's first two tensors begin, in elements past an aligned address.
struct placement {
  std::size_t first, second;
};

inline constexpr placement placements[] = {{0, 0}, {1, 1}, {3, 0}, {7, 13}};

/// Large enough that what a launch reads beside its tensors does not count.
inline constexpr std::size_t traffic_count = (1 << 16) + 5;

template <class T>
buffer<T> ones(std::size_t offset) {
  return buffer<T>{std::vector<T>(traffic_count, convert<T>(1.0F)), offset};
}

template <class Work>
void check_traffic(doctest::String pass, placement place, std::size_t bytes_each, const Work& work) {
  INFO(pass, " at offsets ", place.first, " and ", place.second);
  const cudasim::Counters counts = count(work);
  const auto bytes = static_cast<double>(bytes_each * traffic_count);
  CHECK_GE(static_cast<double>(counts.read + counts.written), bytes);
  CHECK_LE(32 * static_cast<double>(counts.sectors) / bytes, place.first + place.second == 0 ? 1.1 : 1.25);
  CHECK_EQ(counts.local_bytes, 0);
}

}  // namespace test
