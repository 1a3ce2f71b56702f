// The one pass that unscales and clips gradients, runs an update rule, and writes the weights in their own type.
#pragma once

#include <halfamp/engine/rows.hpp>
#include <halfamp/ops/multiplier.hpp>
#include <halfamp/ops/stochastic.hpp>
#include <halfamp/optim/update_rule.hpp>
#include <halfamp/scaling/verdict.hpp>

namespace halfamp::detail {

/// What changes from step to step, and so lives in the executor's memory.
struct optimizer_memory {
  double lr;
  std::int64_t steps;
};

struct tensor_settings {
  float lr_scale;
  float weight_decay;
  /// The optimizer's steps that this tensor had no part in.
  std::int64_t missed_steps;
};

/// A row's streams. The rule updates `exact_stream`, which is the master copy if there is one, and else the weights.
enum : int { gradient_stream, exact_stream, rounded_stream, first_moment_stream };

enum class weight_storage : std::uint8_t { float32, float16_and_master, bfloat16_and_master, stochastic_bfloat16 };

inline constexpr int weight_storages = 4, gradient_formats = 3;

constexpr std::uint8_t kind_of(dtype gradient, weight_storage weights, bool has_moments) {
  const int format = gradient == dtype::float32 ? 0 : gradient == dtype::float16 ? 1 : 2;
  return static_cast<std::uint8_t>(format + gradient_formats *
                                                (static_cast<int>(weights) + (has_moments ? 0 : weight_storages)));
}

/// The inverse of kind_of.
template <int Kind, int Moments>
struct update_signature {
  static constexpr auto storage = static_cast<weight_storage>(Kind / gradient_formats % weight_storages);
  static constexpr bool is_stochastic = storage == weight_storage::stochastic_bfloat16;
  static constexpr bool has_master = storage != weight_storage::float32 && !is_stochastic;
  static constexpr int moments = Kind < gradient_formats * weight_storages ? Moments : 0;

  using value = float;
  static constexpr int block = 0;
  static constexpr int streams = first_moment_stream + Moments;
  static constexpr unsigned present =
      ((1U << (first_moment_stream + moments)) - 1) & ~(has_master ? 0 : 1U << rounded_stream);

  HALFAMP_HOST_DEVICE static constexpr dtype format(int stream) {
    constexpr int gradient = Kind % gradient_formats;
    if (stream == gradient_stream)
      return gradient == 0 ? dtype::float32 : gradient == 1 ? dtype::float16 : dtype::bfloat16;
    if (stream == rounded_stream)
      return storage == weight_storage::float16_and_master ? dtype::float16 : dtype::bfloat16;
    return stream == exact_stream && is_stochastic ? dtype::bfloat16 : dtype::float32;
  }

  HALFAMP_HOST_DEVICE static constexpr int bytes(int stream) { return static_cast<int>(size_of(format(stream))); }
};

template <int Moments, int... Kinds>
signatures<update_signature<Kinds, Moments>...> update_signatures(std::integer_sequence<int, Kinds...>);

/// A rule whose settings may make its moments needless, as SGD's do. It then finds zeros in their place.
struct optional_moments {
  bool needs_moments;
};

template <class Rule>
concept has_optional_moments = std::is_base_of_v<optional_moments, Rule>;

template <class Update>
struct update_row {
  Update update;
  step_info info;
  multiplier factor;
  random_key key;

  template <class Run>
  HALFAMP_DETAIL_INLINE void operator()(const Run& run, no_result&) const {
    HALFAMP_DETAIL_UNROLL
    for (int i = 0; i < run.packs(); ++i)
      update_pack(run, i, std::make_integer_sequence<int, Run::signature::moments>{});
  }

 private:
  HALFAMP_DETAIL_ANY_CALLEE
  template <class Run, int... Moment>
  HALFAMP_DETAIL_INLINE void update_pack(const Run& run, int at, std::integer_sequence<int, Moment...>) const {
    using floats = values<typename Run::pack>;
    const floats gradient = factor(run.template load<gradient_stream>(at));
    floats weight = run.template load<exact_stream>(at);
    floats moments[] = {run.template load<first_moment_stream + Moment>(at)..., 0.0F};
    update(weight, gradient, +moments, info);

    (run.template store<first_moment_stream + Moment>(at, moments[Moment].packed()), ...);
    if constexpr (Run::signature::is_stochastic) {
      run.template store<exact_stream>(at, round_stochastically(weight.packed(), key, run.element(at)));
    } else {
      run.template store<exact_stream>(at, weight.packed());
    }
    if constexpr (Run::signature::has_master) run.template store<rounded_stream>(at, weight.packed());
  }
};

template <class Rule>
struct fused_pass {
  static constexpr int kinds = gradient_formats * weight_storages * (has_optional_moments<Rule> ? 2 : 1);
  using formats = decltype(update_signatures<moment_count<Rule>>(std::make_integer_sequence<int, kinds>{}));
  using partial = no_result;
  using settings = tensor_settings;
  using update = decltype(rule_at(std::declval<const Rule&>(), 1));
  static constexpr int streams = first_moment_stream + moment_count<Rule>;
  static constexpr unsigned reads = ~(1U << rounded_stream), writes = ~(1U << gradient_stream);

  Rule rule;
  /// For the tensors that have missed no step, which are nearly all.
  update usual;
  std::int64_t step;
  float lr;
  multiplier factor;
  random_key key;
  bool idle;

  [[nodiscard]] HALFAMP_DETAIL_INLINE update_row<update> for_row(std::uint32_t index, const settings& tensor) const {
    // A captured graph keeps its `missed_steps` when the count is set back below them.
    const std::int64_t own_step = step > tensor.missed_steps ? step - tensor.missed_steps : 1;
    const step_info info{mul(lr, tensor.lr_scale), tensor.weight_decay, own_step};
    return {tensor.missed_steps == 0 ? update{usual} : rule_at(rule, info.step), info, factor, key.of_tensor(index)};
  }
};

template <class Rule>
struct make_fused_pass {
  Rule rule;
  const optimizer_memory* memory;
  const verdict* decided;
  std::uint64_t seed;

  HALFAMP_DETAIL_INLINE fused_pass<Rule> operator()() const {
    const std::int64_t step = memory->steps + 1;
    return {rule,
            rule_at(rule, step),
            step,
            convert_in_kernel<float>(memory->lr),
            multiplier{decided->factor},
            random_key::of_step(seed, static_cast<std::uint64_t>(step)),
            !decided->finite};
  }
};

struct count_step {
  optimizer_memory* memory;
  const verdict* decided;

  HALFAMP_DETAIL_INLINE void operator()(no_result) const {
    if (decided->finite) ++memory->steps;
  }
};

}  // namespace halfamp::detail
