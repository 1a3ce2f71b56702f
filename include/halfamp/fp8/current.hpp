// FP8 with a scale from the tensor itself, and the way back from any one scale.
#pragma once

#include <halfamp/fp8/matrix.hpp>

namespace halfamp {

struct current_options {
  /// Rounds the scale down to a power of two, so that scaling itself rounds nothing.
  bool power_of_two = false;
  /// An int in the executor's memory, which becomes 1 if the source has an infinity or a NaN, and is otherwise left as
  /// it is. Give the same address to a check's `skip_if`, and clear it after that check.
  int* set_if_nonfinite = nullptr;
};

namespace detail {

template <dtype Format>
struct choose_current_scale {
  bool power_of_two;
  quantized* result;

  HALFAMP_DETAIL_INLINE void operator()(const amax_bits& amax) const {
    float scale = is_usable_amax(amax.bits) ? scale_for(detail::bit_cast<float>(+largest_bits<Format>), amax.bits) : 1;
    if (power_of_two) scale = detail::bit_cast<float>(to_bits(scale) & float_infinity_bits);
    *result = describe_quantized<Format>(scale, amax);
  }
};

/// Ends the second pass, so that a call that throws has left the flag alone.
struct flag_amax {
  int* flag;
  HALFAMP_DETAIL_INLINE void operator()(const amax_bits& amax) const { amax.raise(flag); }
};

}  // namespace detail

/// Current scaling: one pass finds the amax, and a second stores fp8(x × scale), where the scale is the format's
/// largest value over the amax, or 1 if the amax is 0 or not finite. Does not wait. Refuses overlapping tensors.
template <executor Executor, class From, class Fp8>
[[nodiscard]] pending<quantized> quantize(const Executor& exec, const From* source, Fp8* target, std::size_t count,
                                          const current_options& options = {}) {
  const detail::call_scope call{detail::engine_of(exec)};
  const detail::row<2> row = detail::fp8_row<From, Fp8>(exec, source, target, count, options.set_if_nonfinite);
  detail::new_result<quantized> result{exec};
  auto& engine = detail::engine_of(exec);
  engine.reduce(detail::only(detail::row<1>{{row.data[0]}, count}), detail::ready<detail::find_amax<dtype_of<From>>>{},
                detail::choose_current_scale<dtype_of<Fp8>>{options.power_of_two, result.address});
  using functor = detail::scale_to_fp8<dtype_of<From>, dtype_of<Fp8>>;
  engine.reduce(detail::only(row), detail::with_factor<functor>{&result.address->scale},
                detail::flag_amax{options.set_if_nonfinite});
  return std::move(result.value);
}

/// The same between two contiguous ranges of one size.
template <executor Executor, detail::memory_range Source, detail::memory_range Target>
[[nodiscard]] pending<quantized> quantize(const Executor& exec, const Source& source, Target&& target,
                                          const current_options& options = {}) {
  return halfamp::quantize(exec, detail::data_of(source), detail::data_of(target), detail::common_size(source, target),
                           options);
}

/// The same for a matrix. The second pass writes its rows to `target` and its columns to `transposed`, either of which
/// may be null. Each is a pointer or a contiguous range. Also refuses a bad shape, and a range that is too short.
template <executor Executor, detail::memory_argument Source, detail::memory_argument Target,
          detail::memory_argument Transposed>
[[nodiscard]] pending<quantized> quantize(const Executor& exec, const Source& source, Target&& target,
                                          Transposed&& transposed, const matrix_shape& shape,
                                          const current_options& options = {}) {
  using fp8 = detail::element_in_t<Target, Transposed>;
  constexpr dtype from = dtype_of<detail::element_in_t<const Source>>;
  auto& engine = detail::engine_of(exec);
  const detail::call_scope call{engine};
  const auto job = detail::quantizing_job<fp8>(exec, source, target, transposed, shape, options.set_if_nonfinite);
  detail::new_result<quantized> result{exec};
  detail::reduce_matrix(engine, {job.source, job.rows, job.columns, job.stride},
                        detail::ready<detail::find_amax<from>>{},
                        detail::choose_current_scale<dtype_of<fp8>>{options.power_of_two, result.address});
  detail::reduce_matrix(engine, job,
                        detail::with_factor<detail::scale_to_fp8<from, dtype_of<fp8>>>{&result.address->scale},
                        detail::flag_amax{options.set_if_nonfinite});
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
  using functor = detail::scale_from_fp8<dtype_of<Fp8>, dtype_of<To>>;
  detail::engine_of(exec).map(detail::only(row), detail::with_factor<functor>{inverse_scale});
}

/// With the scale that the source was made with, by current or by delayed scaling, whatever has been updated since.
template <executor Executor, class Fp8, class To>
void dequantize(const Executor& exec, const Fp8* source, To* target, std::size_t count,
                const pending<quantized>& made_with) {
  halfamp::dequantize(exec, source, target, count, &made_with.ptr()->inverse_scale);
}

/// Either, between two contiguous ranges of one size.
template <executor Executor, detail::memory_range Source, detail::memory_range Target, class Scale>
void dequantize(const Executor& exec, const Source& source, Target&& target, const Scale& scale) {
  halfamp::dequantize(exec, detail::data_of(source), detail::data_of(target), detail::common_size(source, target),
                      scale);
}

}  // namespace halfamp
