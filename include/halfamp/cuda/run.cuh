// One thread's share of a tile: the packs that a functor gets in one call. engine/contract.hpp describes them.
#pragma once

#include <halfamp/cuda/access.cuh>

namespace halfamp::detail {

/// Every load is issued before the functor starts, so that they are all in flight together.
template <class Functor, class Signature>
class cuda_run {
  using shape = tile_shape<Signature>;
  static constexpr int lanes = shape::lanes;

 public:
  using signature = Signature;
  using pack = detail::pack<scalar_isa<typename Signature::value>, lanes>;
  using words = typename pack::words;
  /// A block is one pack in each of several neighbouring threads.
  static constexpr int packs_in_block = 1;

  /// `start` is where this warp's span begins in the row. Some of the span lies inside it.
  __device__ __forceinline__ cuda_run(const tiled_row<Functor>& row, std::int64_t start) : row_(row), start_(start) {
    const std::int64_t left = static_cast<std::int64_t>(row.count) - start;
    begin_ = start < 0 ? static_cast<int>(-start) : 0;
    end_ = left < shape::span ? static_cast<int>(left) : shape::span;
    staged_ = begin_ == 0 && end_ == shape::span ? row.misaligned : ~0U;
    // The first branch takes all but a tensor's first and last spans, and has no test between its loads.
    if (staged_ == 0) {
      fetch<true>(std::make_integer_sequence<int, Signature::operands>{});
    } else {
      fetch<false>(std::make_integer_sequence<int, Signature::operands>{});
    }
  }

  [[nodiscard]] HALFAMP_DETAIL_INLINE static constexpr int packs() { return shape::packs; }
  [[nodiscard]] HALFAMP_DETAIL_INLINE static constexpr int blocks() { return shape::packs; }
  [[nodiscard]] HALFAMP_DETAIL_INLINE std::uint32_t index() const { return row_.index; }

  [[nodiscard]] __device__ __forceinline__ words elements(int at, std::uint32_t factor = 1) const {
    return words::lane_numbers(1) * factor + static_cast<std::uint32_t>(start_ + offset(at)) * factor;
  }

  [[nodiscard]] __device__ __forceinline__ words inside(int at) const {
    const words place = words::lane_numbers(1) + static_cast<word>(offset(at));
    return is_below(place, static_cast<word>(end_)) & ~is_below(place, static_cast<word>(begin_));
  }

  [[nodiscard]] __device__ __forceinline__ bool has_padding() const { return begin_ != 0 || end_ != shape::span; }

  template <int Operand>
  __device__ __forceinline__ auto load(int at) const {
    bits<Operand> lane[lanes];
    held_[at][Operand].to_lanes(lane);
    return decode<operand<Operand>, pack>(lane, 1);
  }

  template <int Operand, bool Fits = false, class Values>
  __device__ __forceinline__ void store(int at, const Values& x) const {
    bits<Operand> lane[lanes];
    encode<operand<Operand>, Fits>(lane, 1, x);
    held_[at][Operand] = raw_pack::from_lanes(lane);
    const auto value = held_[at][Operand].template as<access<Operand>>();
    if ((staged_ >> Operand & 1) == 0) return __stwb(direct<Operand>(at), value);

    const int first = at * warp_threads * lanes;
    __syncwarp();
    static_cast<access<Operand>*>(warp_staging())[thread_in_warp()] = value;
    stage_out<warp_threads * lanes>(span<Operand>() + first, begin_ - first, end_ - first);
  }

  [[nodiscard]] __device__ __forceinline__ typename words::word largest_in_block(const words& x) const {
    word top = x.largest();
#pragma unroll
    for (int distance = 1; distance < block_threads; distance *= 2) {
      const word other = __shfl_xor_sync(~0U, top, distance);
      top = other > top ? other : top;
    }
    return top;
  }

  template <int Operand>
  [[nodiscard]] __device__ __forceinline__ std::uint32_t load_block(int block) const {
    static_assert(operand<Operand>::is_per_block && operand<Operand>::reads);
    return __shfl_sync(~0U, held_[block][Operand].word[0], 0, block_threads);
  }

  template <int Operand>
  __device__ __forceinline__ void store_block(int block, std::uint32_t x) const {
    static_assert(operand<Operand>::is_per_block && operand<Operand>::writes);
    held_[block][Operand].set(static_cast<bits<Operand>>(x));
    if (owns_block(block)) __stwb(block_value<Operand>(block), static_cast<bits<Operand>>(x));
  }

 private:
  using word = typename words::word;
  /// The threads that share a block.
  static constexpr int block_threads = Signature::block == 0 ? 1 : Signature::block / lanes;

  template <int Operand>
  using operand = typename Signature::template at<Operand>;
  template <int Operand>
  using bits = typename operand<Operand>::bits;
  template <int Operand>
  using access = access_of<lanes * sizeof(bits<Operand>)>;

  /// Where this thread's pack lies in the span.
  __device__ __forceinline__ static int offset(int at) { return (at * warp_threads + thread_in_warp()) * lanes; }

  template <int Operand>
  [[nodiscard]] __device__ __forceinline__ bits<Operand>* span() const {
    return reinterpret_cast<bits<Operand>*>(row_.address[Operand]) + start_;
  }

  template <int Operand>
  [[nodiscard]] __device__ __forceinline__ access<Operand>* direct(int at) const {
    return reinterpret_cast<access<Operand>*>(span<Operand>() + offset(at));
  }

  /// A block's first thread reads and writes its value.
  [[nodiscard]] __device__ __forceinline__ bool owns_block(int block) const {
    return thread_in_warp() % block_threads == 0 && offset(block) < end_;
  }

  template <int Operand>
  [[nodiscard]] __device__ __forceinline__ bits<Operand>* block_value(int block) const {
    return reinterpret_cast<bits<Operand>*>(row_.address[Operand]) +
           static_cast<std::uint64_t>(start_ + offset(block)) / Signature::block;
  }

  template <bool Direct, int... Operand>
  __device__ __forceinline__ void fetch(std::integer_sequence<int, Operand...>) {
    (fetch<Direct, Operand>(), ...);
  }

  template <bool Direct, int Operand>
  __device__ __forceinline__ void fetch() {
    if constexpr (operand<Operand>::reads && operand<Operand>::is_per_block) {
#pragma unroll
      for (int at = 0; at < shape::packs; ++at)
        held_[at][Operand].set(owns_block(at) ? __ldca(block_value<Operand>(at)) : bits<Operand>{});
    } else if constexpr (operand<Operand>::reads) {
      if (Direct || (staged_ >> Operand & 1) == 0) {
#pragma unroll
        for (int at = 0; at < shape::packs; ++at) held_[at][Operand].set(__ldca(direct<Operand>(at)));
        return;
      }
      static_assert(shape::packs * sizeof(access<Operand>) <= bytes_in_flight_per_thread);
      stage_in<shape::span>(span<Operand>(), begin_, end_);
#pragma unroll
      for (int at = 0; at < shape::packs; ++at)
        held_[at][Operand].set(
            static_cast<const access<Operand>*>(warp_staging())[at * warp_threads + thread_in_warp()]);
    }
  }

  const tiled_row<Functor>& row_;
  std::int64_t start_;
  /// The part of the span that lies inside the row.
  int begin_, end_;
  /// A bit for each operand that goes through shared memory.
  unsigned staged_;
  mutable raw_pack held_[shape::packs][Signature::operands];
};

}  // namespace halfamp::detail
