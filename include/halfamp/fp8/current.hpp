// FP8 with a scale from the tensor itself, and the way back from any one scale.
#pragma once

#include <halfamp/fp8/passes.hpp>

namespace halfamp {

struct current_options {
  /// Rounds the scale down to a power of two, so that scaling itself rounds nothing.
  bool power_of_two = false;
};

namespace detail {

template <dtype Format>
struct choose_current_scale {
  current_options options;
  quantized* result;

  HALFAMP_DETAIL_INLINE void operator()(const amax_bits& amax) const {
    float scale = is_usable_amax(amax.bits) ? scale_for(detail::bit_cast<float>(+largest_bits<Format>), amax.bits) : 1;
    if (options.power_of_two) scale = detail::bit_cast<float>(to_bits(scale) & float_infinity_bits);
    *result = describe_quantized<Format>(scale, amax);
  }
};

}  // namespace detail

/// Current scaling: one pass finds the amax, and a second stores fp8(x × scale), where the scale is the format's
/// largest value over the amax, or 1 if the amax is 0 or not finite. Does not wait. Refuses overlapping tensors.
template <executor Executor, class From, class Fp8>
[[nodiscard]] pending<quantized> quantize(const Executor& exec, const From* source, Fp8* target, std::size_t count,
                                          const current_options& options = {}) {
  const detail::call_scope call{detail::engine_of(exec)};
  const detail::row<2> row = detail::fp8_row<From, Fp8>(exec, source, target, count);
  detail::new_result<quantized> result{exec};
  auto& engine = detail::engine_of(exec);
  engine.reduce(detail::only(detail::row<1>{{row.data[0]}, count}), detail::ready<detail::find_amax<dtype_of<From>>>{},
                detail::choose_current_scale<dtype_of<Fp8>>{options, result.address});
  using functor = detail::scale_values<dtype_of<From>, dtype_of<Fp8>>;
  engine.map(detail::only(row), detail::with_factor<functor>{&result.address->scale});
  return std::move(result.value);
}

/// Stores x × `*inverse_scale`, a value in the executor's memory. It multiplies in float, and then rounds as `cast`
/// does, but a value that only FP8's rounding has taken past the target's largest becomes that. Does not wait. Refuses
/// overlapping tensors.
template <executor Executor, class Fp8, class To>
void dequantize(const Executor& exec, const Fp8* source, To* target, std::size_t count, const float* inverse_scale) {
  const detail::call_scope call{detail::engine_of(exec)};
  const detail::row<2> row = detail::fp8_row<To, Fp8>(exec, source, target, count);
  detail::require_value(exec, inverse_scale, "inverse_scale");
  if (detail::overlap(detail::view_of(target, count, {}), detail::view_of(inverse_scale, 1, {})))
    detail::fail("inverse_scale lies inside the target: keep it in memory of its own");
  using functor = detail::scale_values<dtype_of<Fp8>, dtype_of<To>>;
  detail::engine_of(exec).map(detail::only(row), detail::with_factor<functor>{inverse_scale});
}

/// With the scale that the source was made with, by current or by delayed scaling, whatever has been updated since.
template <executor Executor, class Fp8, class To>
void dequantize(const Executor& exec, const Fp8* source, To* target, std::size_t count,
                const pending<quantized>& made_with) {
  halfamp::dequantize(exec, source, target, count, &made_with.ptr()->inverse_scale);
}

}  // namespace halfamp
