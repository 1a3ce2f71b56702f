// One thread's share of a tile: the packs that a functor gets in one call, held in registers.
#pragma once

#include <halfamp/cuda/tiles.cuh>
#include <halfamp/engine/pack.hpp>

#include <cuda_runtime.h>

namespace halfamp::detail {

/// Sixteen bytes of elements.
template <class Bits>
struct wide_word {
  static constexpr int lanes = wide_access_bytes / sizeof(Bits);

  __device__ __forceinline__ static void unpack(const uint4& word, Bits* lane) {
    const std::uint32_t part[4] = {word.x, word.y, word.z, word.w};
#pragma unroll
    for (int i = 0; i < lanes; ++i) {
      if constexpr (sizeof(Bits) == 8) {
        lane[i] = part[2L * i] | Bits{part[2 * i + 1]} << 32;
      } else {
        lane[i] = static_cast<Bits>(part[i * sizeof(Bits) / 4] >> (i * sizeof(Bits) % 4 * 8));
      }
    }
  }

  __device__ __forceinline__ static uint4 pack(const Bits* lane) {
    std::uint32_t part[4] = {};
#pragma unroll
    for (int i = 0; i < lanes; ++i) {
      part[i * sizeof(Bits) / 4] |= static_cast<std::uint32_t>(lane[i]) << (i * sizeof(Bits) % 4 * 8);
      if constexpr (sizeof(Bits) == 8) part[2 * i + 1] = static_cast<std::uint32_t>(lane[i] >> 32);
    }
    return {part[0], part[1], part[2], part[3]};
  }
};

/// Every load is issued before the functor starts, so that they are all in flight together. Elements outside the
/// tensor read as zero and are never written.
template <class Functor, class Signature>
class cuda_run {
  using shape = tile_shape<Functor, Signature>;
  static constexpr int streams = Signature::streams;

 public:
  using signature = Signature;
  using pack = detail::pack<scalar_isa<typename Signature::value>, shape::lanes>;

  __device__ __forceinline__ cuda_run(const tiled_row<Functor>& row, std::uint64_t tile)
      : row_(row), start_(static_cast<std::int64_t>(tile * shape::elements) - row.lead) {
    const std::int64_t left = static_cast<std::int64_t>(row.count) - start_;
    begin_ = tile == 0 ? row.lead : 0;
    end_ = left < shape::elements ? static_cast<int>(left) : shape::elements;
    // The first branch takes all but a tensor's first and last tiles, and has no test between its loads.
    if (begin_ == 0 && end_ == shape::elements && row.aligned == Signature::present) {
      fetch<true>(std::make_integer_sequence<int, streams>{});
    } else {
      fetch<false>(std::make_integer_sequence<int, streams>{});
    }
  }

  [[nodiscard]] HALFAMP_DETAIL_INLINE static constexpr int packs() { return shape::packs; }
  [[nodiscard]] HALFAMP_DETAIL_INLINE std::uint32_t index() const { return row_.index; }

  /// Whether this block is about to leave the row.
  [[nodiscard]] __device__ __forceinline__ bool is_last() const {
    return static_cast<std::int64_t>(row_.count) - start_ <= std::int64_t{gridDim.x} * shape::elements;
  }

  /// The low 32 bits of the index in the row of a pack's first element. Its other lanes follow that one.
  [[nodiscard]] __device__ __forceinline__ std::uint32_t element(int at) const {
    return static_cast<std::uint32_t>(start_ + offset(at));
  }

  /// Which of the row's blocks a pack is, for a signature that has them. It may lie past the last.
  [[nodiscard]] __device__ __forceinline__ std::uint64_t block(int at) const {
    return static_cast<std::uint64_t>(start_ + offset(at)) / Signature::block;
  }

  template <int Stream>
  [[nodiscard]] __device__ __forceinline__ pack load(int at) const {
    using word = wide_word<bits<Stream>>;
    bits<Stream> lane[shape::lanes];
#pragma unroll
    for (int i = 0; i < words(Stream); ++i) word::unpack(held_[at][Stream][i], lane + i * word::lanes);
    return pack::template load<Signature::format(Stream)>(lane, 1);
  }

  template <int Stream>
  __device__ __forceinline__ void store(int at, const pack& x) const {
    using word = wide_word<bits<Stream>>;
    bits<Stream> lane[shape::lanes];
    x.template store<Signature::format(Stream)>(lane, 1);
#pragma unroll
    for (int i = 0; i < words(Stream); ++i) {
      const int first = offset(at) + i * word::lanes;
      if (is_wide<Stream>(first)) {
        __stwb(reinterpret_cast<uint4*>(address<Stream>(first)), word::pack(lane + i * word::lanes));
      } else if (first < end_) {
#pragma unroll
        for (int j = 0; j < word::lanes; ++j)
          if (is_inside(first + j)) __stwb(address<Stream>(first) + j, lane[i * word::lanes + j]);
      }
    }
  }

 private:
  template <int Stream>
  using bits = bits_t<Signature::format(Stream)>;

  /// Wide accesses to a pack.
  HALFAMP_HOST_DEVICE static constexpr int words(int stream) {
    return shape::lanes * Signature::bytes(stream) / wide_access_bytes;
  }

  /// Where a pack lies in the tile. Neighbouring threads get neighbouring packs.
  __device__ __forceinline__ static int offset(int at) {
    return (at * block_threads + static_cast<int>(threadIdx.x)) * shape::lanes;
  }

  template <int Stream>
  [[nodiscard]] __device__ __forceinline__ bits<Stream>* address(int element) const {
    return reinterpret_cast<bits<Stream>*>(row_.address[Stream]) + start_ + element;
  }

  [[nodiscard]] __device__ __forceinline__ bool is_inside(int element) const {
    return begin_ <= element && element < end_;
  }

  template <int Stream>
  [[nodiscard]] __device__ __forceinline__ bool is_wide(int first) const {
    return (row_.aligned >> Stream & 1) != 0 && begin_ <= first && first + wide_word<bits<Stream>>::lanes <= end_;
  }

  template <bool Whole, int... Stream>
  __device__ __forceinline__ void fetch(std::integer_sequence<int, Stream...>) {
    (fetch<Whole, Stream>(), ...);
  }

  template <bool Whole, int Stream>
  __device__ __forceinline__ void fetch() {
    using word = wide_word<bits<Stream>>;
    if constexpr (shape::reads >> Stream & 1) {
#pragma unroll
      for (int at = 0; at < shape::packs; ++at) {
#pragma unroll
        for (int i = 0; i < words(Stream); ++i) {
          const int first = offset(at) + i * word::lanes;
          uint4& held = held_[at][Stream][i];
          if (Whole || is_wide<Stream>(first)) {
            held = __ldca(reinterpret_cast<const uint4*>(address<Stream>(first)));
          } else if (first < end_) {
            bits<Stream> lane[word::lanes] = {};
#pragma unroll
            for (int j = 0; j < word::lanes; ++j)
              if (is_inside(first + j)) lane[j] = __ldca(address<Stream>(first) + j);
            held = word::pack(lane);
          } else {
            held = {};
          }
        }
      }
    }
  }

  const tiled_row<Functor>& row_;
  /// The tile's first element, counted from the tensor's.
  std::int64_t start_;
  /// The part of the tile that lies inside the tensor.
  int begin_, end_;
  uint4 held_[shape::packs][streams][shape::lanes * sizeof(typename Signature::value) / wide_access_bytes];
};

}  // namespace halfamp::detail
