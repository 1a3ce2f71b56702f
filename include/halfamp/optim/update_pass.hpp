// The one pass that unscales and clips gradients, runs an update rule, and writes the weights in their own type.
#pragma once

#include <halfamp/ops/multiplier.hpp>
#include <halfamp/optim/update_rule.hpp>
#include <halfamp/optim/weight_form.hpp>
#include <halfamp/scaling/verdict.hpp>

namespace halfamp::detail {

// What changes from step to step lives in the executor's memory, where a captured graph sees it.
struct optimizer_memory {
  std::int64_t steps;
  /// One less the average's decay.
  float average_rate;
};

template <class Rule>
struct group_memory {
  Rule rule;
  float lr;
  float weight_decay;
};

template <class Rule>
struct tensor_settings {
  const group_memory<Rule>* group;
  /// The steps that the tensor has taken.
  std::int64_t* steps;
  float lr_scale;
  /// Negative for the group's.
  float weight_decay;
};

enum : int { gradient_operand = first_other_operand, first_moment_operand };

template <class Rule>
using update_row = row<first_moment_operand + moment_count<Rule>, tensor_settings<Rule>>;

/// What all launches of one step share.
template <class Rule>
struct step_inputs {
  optimizer_memory* memory;
  const group_memory<Rule>* first_group;
  /// Null in a step with no check.
  const verdict* decided;
  std::uint64_t seed;
  bool rounds_at_random;
  bool zeroes_gradients;
  /// Each pair of types has a launch of its own, and the last counts the step.
  bool is_last;

  HALFAMP_DETAIL_INLINE void end_row(const tensor_settings<Rule>& tensor) const {
    if (applies(decided)) ++*tensor.steps;
  }

  HALFAMP_DETAIL_INLINE void operator()(no_result = {}) const {
    if (is_last && applies(decided)) ++memory->steps;
  }
};

/// The moments that a signature has: all of its rule's, or none.
template <class Signature>
using moments_of =
    std::make_integer_sequence<int,
                               Signature::reads(first_moment_operand) ? Signature::operands - first_moment_operand : 0>;

template <class Update>
struct update_tensor {
  Update update;
  step_info info;
  multiplier factor;
  weight_rounding rounding;
  bool is_skipped, zeroes_gradients;

  /// For `cpu_loop::name_callees`. It is never run.
  template <class Pack>
  void call_user_code() const {
    values<Pack> any[2 + max_moments] = {};
    update(any[0], any[1], any + 2, info);
  }

  template <class Run>
  HALFAMP_DETAIL_INLINE void operator()(const Run& run, no_result&) const {
    if (!is_skipped) {
      HALFAMP_DETAIL_UNROLL
      for (int i = 0; i < run.packs(); ++i) update_pack(run, i, moments_of<typename Run::signature>{});
    }
    if (zeroes_gradients) {
      HALFAMP_DETAIL_UNROLL
      for (int i = 0; i < run.packs(); ++i) run.template store<gradient_operand>(i, Run::pack::from_bits(0));
    }
  }

 private:
  HALFAMP_DETAIL_ANY_CALLEE
  template <class Run, int... Moment>
  HALFAMP_DETAIL_INLINE void update_pack(const Run& run, int at, std::integer_sequence<int, Moment...>) const {
    using floats = values<typename Run::pack>;
    using form = typename Run::signature::form;
    const floats gradient = factor(floats{run.template load<gradient_operand>(at)});
    floats weight = form::load(run, at);
    floats moments[max_moments] = {run.template load<first_moment_operand + Moment>(at)...};
    HALFAMP_DETAIL_INLINE_CALL update(weight, gradient, +moments, info);

    (run.template store<first_moment_operand + Moment>(at, moments[Moment].packed()), ...);
    form::store(run, at, weight.packed(), rounding);
  }
};

template <class Form, class Gradient, class Moment, int... Each>
auto updating_with(std::integer_sequence<int, Each...>) ->
    typename Form::template updating<in_out<Gradient>, std::conditional_t<Each >= 0, Moment, void>...>;

/// A signature for each form, and then, if the rule can do without its moments, each again with none.
template <class Rule, class Gradient, class... Forms>
auto update_signatures(form_list<Forms...>) {
  constexpr std::make_integer_sequence<int, moment_count<Rule>> each;
  if constexpr (has_optional_moments<Rule>) {
    return one_of<decltype(updating_with<Forms, Gradient, in_out<float>>(each))...,
                  decltype(updating_with<Forms, Gradient, absent>(each))...>{};
  } else {
    return one_of<decltype(updating_with<Forms, Gradient, in_out<float>>(each))...>{};
  }
}

template <class Rule>
std::uint8_t kind_of_update(dtype weights, bool has_master, int moments) {
  const int forms = weights == dtype::bfloat16 ? 2 : 1;
  return static_cast<std::uint8_t>((has_master ? 0 : forms - 1) + (moments < moment_count<Rule> ? forms : 0));
}

/// For one pair of types.
template <class Rule, class Weight, class Gradient>
struct update_pass {
  using signatures = decltype(update_signatures<Rule, Gradient>(forms_of<Weight>{}));
  using partial = no_result;
  using settings = tensor_settings<Rule>;
  using update = decltype(rule_at(std::declval<const Rule&>(), 1));
  static constexpr bool flushes = true;

  /// For the first group's tensors that have missed no step, which are nearly all.
  update usual;
  const group_memory<Rule>* first_group;
  std::int64_t step;
  multiplier factor;
  weight_rounding rounding;
  bool is_skipped, zeroes_gradients, idle;

  [[nodiscard]] HALFAMP_DETAIL_INLINE auto for_row(std::uint32_t index, const settings& tensor) const {
    const group_memory<Rule>& group = *tensor.group;
    const step_info info{rate_product(group.lr, tensor.lr_scale),
                         to_bits(tensor.weight_decay) >> 31 != 0 ? group.weight_decay : tensor.weight_decay,
                         *tensor.steps + 1};
    return update_tensor<update>{
        tensor.group == first_group && info.step == step ? update{usual} : rule_at(group.rule, info.step),
        info,
        factor,
        {rounding.key.of_tensor(index), rounding.at_random},
        is_skipped,
        zeroes_gradients};
  }

  struct maker {
    step_inputs<Rule> inputs;

    HALFAMP_DETAIL_INLINE update_pass operator()() const {
      const std::int64_t step = inputs.memory->steps + 1;
      const bool is_skipped = !applies(inputs.decided);
      return {rule_at(inputs.first_group->rule, step),
              inputs.first_group,
              step,
              multiplier{inputs.decided != nullptr ? inputs.decided->factor : 1},
              {random_key::of_step(inputs.seed, static_cast<std::uint64_t>(step)), inputs.rounds_at_random},
              is_skipped,
              inputs.zeroes_gradients,
              is_skipped && !inputs.zeroes_gradients};
    }
  };
};

}  // namespace halfamp::detail
