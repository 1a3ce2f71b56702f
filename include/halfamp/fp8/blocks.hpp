// MXFP8: FP8 with one power-of-two scale for each block of 32 elements.
#pragma once

#include <halfamp/fp8/passes.hpp>

namespace halfamp {

/// The elements that share an exponent byte.
inline constexpr std::size_t mx_block_size = 32;

/// The exponent bytes of `count` elements. A last block may be short.
HALFAMP_HOST_DEVICE constexpr std::size_t mx_blocks(std::size_t count) {
  return count / mx_block_size + (count % mx_block_size != 0 ? 1 : 0);
}

namespace detail {

/// The value of an exponent byte (OCP's E8M0): 2^(byte - 127), or a NaN for 255.
HALFAMP_DETAIL_INLINE float power_of(std::uint32_t byte) {
  return detail::bit_cast<float>(byte << 23 | (byte == 0 || byte == 255 ? 1U << 22 : 0));
}

/// The byte of the least power that brings the amax within the format. 254 if the amax is not finite.
template <dtype Format>
HALFAMP_DETAIL_INLINE std::uint32_t exponent_byte(std::uint32_t amax) {
  constexpr float inverse_largest = 1 / detail::bit_cast<float>(+largest_bits<Format>);
  if (amax >= float_infinity_bits) return 254;
  const std::uint32_t quotient = opaque_bits(mul(detail::bit_cast<float>(amax), inverse_largest));
  return quotient <= least_scale_bits ? 0 : (quotient + 0x7fffffU) >> 23;
}

template <dtype From, dtype To, class Exponents>
using mx_signature =
    one_of<block_signature<mx_block_size, in<element_of<From>>, out<element_of<To>>, per_block<Exponents>>>;

template <dtype From, dtype To>
struct quantize_each_block {
  using signatures = mx_signature<From, To, out<std::uint8_t>>;
  using partial = amax_bits;

  template <class Run>
  HALFAMP_DETAIL_INLINE void operator()(const Run& run, amax_bits& total) const {
    HALFAMP_DETAIL_UNROLL
    for (int block = 0; block < run.blocks(); ++block) {
      const int first = block * Run::packs_in_block;
      typename Run::words peak = 0;
      HALFAMP_DETAIL_UNROLL
      for (int i = 0; i < Run::packs_in_block; ++i) peak = max(peak, run.template load<0>(first + i).magnitudes());
      const std::uint32_t amax = run.largest_in_block(peak), byte = exponent_byte<To>(amax);
      total.merge({amax});
      const auto scale = Run::pack::filled(power_of(254 - byte));
      HALFAMP_DETAIL_UNROLL
      for (int i = 0; i < Run::packs_in_block; ++i)
        run.template store<1>(first + i, run.template load<0>(first + i) * scale);
      run.template store_block<2>(block, byte);
    }
  }
};

template <dtype From, dtype To>
struct dequantize_each_block {
  using signatures = mx_signature<From, To, in<std::uint8_t>>;
  using partial = no_result;

  template <class Run>
  HALFAMP_DETAIL_INLINE void operator()(const Run& run, no_result&) const {
    HALFAMP_DETAIL_UNROLL
    for (int i = 0; i < run.packs(); ++i) {
      const float power = power_of(run.template load_block<2>(i / Run::packs_in_block));
      run.template store<1>(i, dequantized<From, To>(run.template load<0>(i), power));
    }
  }
};

struct write_quantized_blocks {
  quantized_blocks* result;

  HALFAMP_DETAIL_INLINE void operator()(const amax_bits& amax) const {
    *result = {detail::bit_cast<float>(amax.bits), amax.finite()};
  }
};

/// The checked row of a conversion with its exponents.
template <class Wide, class Fp8, executor Executor, class From, class To>
row<3> mx_row(const Executor& exec, const From* source, To* target, const std::uint8_t* exponents, std::size_t count) {
  const row<2> values = fp8_row<Wide, Fp8>(exec, source, target, count);
  const std::size_t blocks = mx_blocks(count);
  if (blocks != 0 && exponents == nullptr) fail("exponents is a null pointer: give ", blocks, " bytes, one a block");
  const auto name = [&] { return concat("exponents (", blocks, " bytes at ", exponents, ')'); };
  engine_of(exec).require_reachable(exponents, blocks, name);
  for (const tensor_view& tensor : {view_of(source, count, "source"), view_of(target, count, "target")})
    if (overlap(tensor, {exponents, blocks, dtype::float8_e4m3}))
      fail(name(), " overlaps ", describe(tensor), ": give each its own memory");
  return {{values.data[0], values.data[1], const_cast<std::uint8_t*>(exponents)}, count};
}

}  // namespace detail

/// In one pass, writes `mx_blocks(count)` exponent bytes e, in the order of the blocks, and stores each element as
/// fp8(x × 2^(127 - e)). A block with an infinity or a NaN gets 254. Does not wait. Refuses overlapping memory.
template <executor Executor, class From, class Fp8>
pending<quantized_blocks> quantize_blocks(const Executor& exec, const From* source, Fp8* target,
                                          std::uint8_t* exponents, std::size_t count) {
  const detail::call_scope call{detail::engine_of(exec)};
  const detail::row<3> row = detail::mx_row<From, Fp8>(exec, source, target, exponents, count);
  detail::new_result<quantized_blocks> result{exec};
  using functor = detail::quantize_each_block<dtype_of<From>, dtype_of<Fp8>>;
  detail::engine_of(exec).reduce(detail::only(row), detail::ready<functor>{},
                                 detail::write_quantized_blocks{result.address});
  return std::move(result.value);
}

/// Stores x × 2^(e - 127), rounded as `dequantize` does. The byte 255 makes its block NaN. Does not wait. Refuses
/// overlapping memory.
template <executor Executor, class Fp8, class To>
void dequantize_blocks(const Executor& exec, const Fp8* source, To* target, const std::uint8_t* exponents,
                       std::size_t count) {
  const detail::call_scope call{detail::engine_of(exec)};
  const detail::row<3> row = detail::mx_row<To, Fp8>(exec, source, target, exponents, count);
  using functor = detail::dequantize_each_block<dtype_of<Fp8>, dtype_of<To>>;
  detail::engine_of(exec).map(detail::only(row), detail::ready<functor>{});
}

}  // namespace halfamp
