// Counts values in bins on a device. Counts are integers, so the order in which threads add them changes nothing.
#pragma once

#include <halfamp/cuda/executor.cuh>

namespace halfamp::detail {

/// As in cpu/bin_counter.hpp. A CTA's threads share one table.
template <int Bins>
class bin_counter<cuda_engine, Bins> : public no_result {
 public:
  /// Called by one thread of each CTA.
  __device__ __forceinline__ static void prepare() {
    for (int bin = 0; bin < Bins; ++bin) table()[bin] = 0;
  }

  template <int Lanes>
  __device__ __forceinline__ void count(const std::uint32_t (&bins)[Lanes]) {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) atomicAdd(table() + bins[i], 1U);
  }

  __device__ __forceinline__ void see_peak(std::uint64_t bits) { peak_ = bits > peak_ ? bits : peak_; }

  /// Called by all threads of the CTA together.
  __device__ __forceinline__ void flush(std::uint64_t* totals, std::uint64_t* peak) {
    using word = unsigned long long;
    __syncthreads();
    for (unsigned bin = threadIdx.x; bin < Bins; bin += cta_threads) {
      if (table()[bin] != 0) atomicAdd(reinterpret_cast<word*>(totals + bin), word{table()[bin]});
      table()[bin] = 0;
    }
    for (int distance = 16; distance != 0; distance /= 2) see_peak(__shfl_xor_sync(~0U, peak_, distance));
    if (threadIdx.x % 32 == 0 && peak_ != 0) atomicMax(reinterpret_cast<word*>(peak), word{peak_});
    peak_ = 0;
    __syncthreads();
  }

 private:
  __device__ __forceinline__ static unsigned* table() {
    __shared__ unsigned counts[Bins];
    return counts;
  }

  std::uint64_t peak_ = 0;
};

}  // namespace halfamp::detail
