// What an update rule is, and the settings that go with any rule.
#pragma once

#include <halfamp/engine/pack_math.hpp>

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace halfamp {

/// What a rule is told about the tensor that it updates.
struct step_info {
  /// The learning rate times the tensor's `lr_scale`.
  float lr;
  float weight_decay;
  /// 1 in the tensor's first step. Skipped steps do not count.
  std::int64_t step;
};

/// For `fused_optimizer`. `adamw_options` and `sgd_options` have the same members, among their own.
struct optimizer_options {
  double lr = 1e-3;
  double weight_decay = 0;
  /// bfloat16 weights get no master copy, and are rounded at random instead, so that small updates add up on average.
  bool stochastic_rounding = false;
  /// The random bits depend on this, `steps()`, the tensor's index and the element's index alone.
  std::uint64_t seed = 0;
};

namespace detail {

inline constexpr std::size_t max_moments = 3;

template <class Rule>
inline constexpr int moment_count = static_cast<int>(std::size(Rule::moments));

/// What updates the tensors that are in their `step`-th step.
template <class Rule>
HALFAMP_DETAIL_INLINE auto rule_at(const Rule& rule, std::int64_t step) {
  if constexpr (requires { rule.at_step(step); }) {
    return rule.at_step(step);
  } else {
    return rule;
  }
}

/// A decay of 0 is left out, as in PyTorch: times an infinite weight, such as a mask, it would give a NaN.
HALFAMP_DETAIL_INLINE bool has_decay(const step_info& info) { return to_bits(info.weight_decay) << 1 != 0; }

using sample_values = values<pack<scalar_isa<float>, 2>>;

}  // namespace detail

/// A small, trivially copyable functor that updates some elements of a tensor:
///
///     struct my_rule {
///       static constexpr std::array moments{"velocity"};  // names of up to three floats kept for each weight
///       template <class V>
///       HALFAMP_HOST_DEVICE void operator()(V& weight, const V& gradient, V* moment, halfamp::step_info info) const;
///     };
///
/// A `V` is several floats. It has + - * / and their assignments, also with a float, and `sqrt`, `abs`, `sign`, `min`
/// and `max`, called without a namespace. The gradient is unscaled and clipped, and moments start at zero. Some lanes
/// may be padding, whose results are dropped.
///
/// For work that is done once a step, such as a bias correction, a rule has `at_step(std::int64_t) const` instead,
/// which returns the functor.
template <class Rule>
concept update_rule =
    std::is_trivially_copyable_v<Rule> && std::size(Rule::moments) <= detail::max_moments &&
    requires(const Rule& rule, detail::sample_values x) { detail::rule_at(rule, 1)(x, x, &x, step_info{}); };

/// For one tensor of an optimizer.
struct tensor_options {
  /// In place of the optimizer's.
  std::optional<double> weight_decay = std::nullopt;
  /// Multiplies the learning rate.
  double lr_scale = 1;
  /// The caller's own buffers, of a float for each weight. The optimizer allocates those that are null.
  float* master = nullptr;
  std::array<float*, detail::max_moments> moments = {};
  /// The caller's buffers hold a checkpoint. Without this, `add` fills the master copy and zeroes the moments.
  bool keep_contents = false;

  friend bool operator==(const tensor_options&, const tensor_options&) = default;
};

}  // namespace halfamp
