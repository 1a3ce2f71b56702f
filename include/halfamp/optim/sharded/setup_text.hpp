// What ranks must agree on, in words. They compare hashes of these lines, and show the first that differs.
#pragma once

#include <halfamp/optim/rule_settings.hpp>

namespace halfamp::detail {

inline std::string text_of(double setting) { return concat(setting); }
inline std::string text_of(bool setting) { return setting ? "true" : "false"; }

/// Calls `use(line)` for the optimizer's own options, and for each group's.
template <class Executor, class Rule, class Size, class Use>
void describe_options(const fused_optimizer<Executor, Rule, Size>& optimizer, const Use& use) {
  const auto& state = access::inside(optimizer);
  const std::optional<double> decay = state.average_decay();
  use(concat("has ", name_of(state.size), ", seed ", state.seed, state.rounds_at_random ? ", stochastic_rounding" : "",
             state.rounds_at_random && !state.drops_masters ? ", keep_master" : "",
             decay ? concat(", an average with decay ", *decay) : "", " and ", optimizer.groups(), " groups"));
  for (std::size_t group = 0; group < optimizer.groups(); ++group) {
    std::string line = concat("has group ", group, " with lr ", optimizer.lr(group), ", weight_decay ",
                              optimizer.options(group).weight_decay);
    Rule rule = optimizer.rule(group);
    visit_settings(
        rule, [&](std::string_view name, const auto& setting) { line += concat(", ", name, ' ', text_of(setting)); });
    use(line);
  }
}

/// The same for each tensor.
template <class Use>
void describe_tensors(const parameter_list& whole, const Use& use) {
  for (std::size_t index = 0; index < whole.size(); ++index) {
    const parameter& tensor = whole[index];
    const tensor_options& options = tensor.options;
    std::string line = concat("has ", whole.describe(index), ", of ", tensor.weights.count, ' ',
                              name_of(tensor.weights.type), " with ", name_of(tensor.gradients.type),
                              " gradients, in group ", options.group, ", lr_scale ", options.lr_scale);
    if (options.weight_decay) line += concat(", weight_decay ", *options.weight_decay);
    if (options.shape) line += ", shape";
    for (const std::size_t size : options.shape) line += concat(' ', size);
    if (tensor.index != index) line += concat(", tied to tensor ", tensor.index);
    use(tensor.is_active ? line : line + ", inactive");
  }
}

}  // namespace halfamp::detail
