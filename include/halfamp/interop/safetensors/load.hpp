// Resumes an optimizer from a file. All that can be refused, or run out of memory, comes before the first change.
#pragma once

#include <halfamp/interop/safetensors/match.hpp>
#include <halfamp/interop/safetensors/rule_settings.hpp>

namespace halfamp::detail::safetensors {

inline json optimizer_in(const reader& from) {
  const auto found = from.contents().entries.find("optimizer");
  if (found == from.contents().entries.end()) from.file.damaged("it lacks 'halfamp.optimizer'");
  return parse_json(from.file, "halfamp.optimizer", found->second);
}

/// Refuses a file from an optimizer that was set up in another way.
inline void require_same_setup(const json& saved, const tensor_names& names, std::size_t groups, bool has_average) {
  const source& file = *saved.file;
  json_writer theirs, ours;
  for (const json& name : saved.at("moments").list()) theirs.add(quote(name.text()));
  for (const std::string& name : names.moments) ours.add(quote(name));
  if (theirs.list() != ours.list())
    file.refuse("it is from an optimizer with the moments ", theirs.list().substr(0, 1000), ", and this one has ",
                ours.list(), ": load it into the kind that saved it");
  if (const std::size_t had = saved.at("groups").list().size(); had != groups)
    file.refuse("its number of groups is ", had, ", and this optimizer's is ", groups, ": add the same groups");
  if (saved.at("average_decay").is_null() == has_average)
    file.refuse(has_average ? "it has no average of the weights: call keep_average after loading, not before"
                            : "it has an average of the weights: call keep_average first");
}

/// Where each array goes, in `targets`, which has room. A master copy that the file lacks is made from the weights, one
/// that the optimizer lacks is left out, and moments that the file lacks are cleared.
inline void place_arrays(const parameter& tensor, const saved_tensor& saved, memory_space& space,
                         std::vector<array_to_read>& targets) {
  if (tensor.weights.count == 0) return;
  targets.push_back({saved.weights, const_cast<void*>(tensor.weights.data), tensor.weights.type});
  const auto place = [&](const stored_array* from, std::byte* to) {
    if (to != nullptr && from != nullptr) targets.push_back({from, to, dtype::float32});
    if (to != nullptr && from == nullptr) space.zero(to, tensor.weights.count * sizeof(float));
  };
  place(saved.master != nullptr ? saved.master : saved.weights, tensor.array(master_slot));
  for (std::size_t i = 0; i < max_moments; ++i)
    place(saved.moments[i], tensor.array(first_moment_slot + static_cast<int>(i)));
  place(saved.average, tensor.array(average_slot));
}

inline void resume_tensors(parameter_list& parameters, std::span<const saved_tensor> tensors, const reader& from,
                           const staging& through, std::vector<array_to_read>& targets) {
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const parameter& tensor = parameters.all()[i];
    const saved_tensor& saved = tensors[i];
    through.space.write(tensor.steps, &saved.steps, sizeof saved.steps);
    if (tensor.is_active != saved.is_active || tensor.saved_index.value_or(tensor.index) != saved.index)
      parameters.change(tensor.index, [&](parameter& changed) {
        changed.is_active = saved.is_active;
        changed.saved_index = saved.index;
      });
    place_arrays(tensor, saved, through.space, targets);
  }
  std::sort(targets.begin(), targets.end(), [](const auto& a, const auto& b) { return a.array < b.array; });
  from.read(targets, through);
}

/// `resume_scaler()` must not throw.
template <class Executor, class Rule>
void load(const reader& from, fused_optimizer<Executor, Rule>& optimizer, const std::function<void()>& resume_scaler) {
  auto& state = access::inside(optimizer);
  group_table<Rule>& groups = access::edit(optimizer);
  const call_scope call{state.engine()};
  state.require_setting_up("load_checkpoint");
  state.parameters.require_apart();
  const tensor_names names{state.parameters, std::type_identity<Rule>{}};
  const json saved = optimizer_in(from);
  require_same_setup(saved, names, groups.size(), state.average.is_kept());

  const std::int64_t steps = steps_in(saved);
  const std::uint64_t seed = saved.at("seed").is_null() ? state.seed : saved.at("seed").count();
  const double average_decay = state.average.is_kept() ? saved.at("average_decay").number() : 0;
  require_fraction("the saved average's decay", average_decay);
  std::vector<std::pair<Rule, optimizer_options>> settings;
  std::vector<bool> needs_moments;
  bool has_all_settings = true;
  for (const json& group : saved.at("groups").list()) {
    Rule rule = optimizer.rule(settings.size());
    if (!read_settings(group, rule)) has_all_settings = false;
    const optimizer_options rates{group.at("lr").number(), group.at("weight_decay").number()};
    settings.emplace_back(rule, groups.checked(rule, rates)).second.seed = seed;
    needs_moments.push_back(moments_needed_by(rule) != 0);
  }
  const auto tensors = tensor_matcher{from, saved, names, needs_moments}.match(state.parameters);
  const staging through{state.exec};
  from.verify(through);

  std::vector<array_to_read> targets;
  targets.reserve(tensors.size() * (3 + max_moments));
  state.parameters.prepare_to_change();
  if constexpr (has_optional_moments<Rule>) {
    const auto needs = [&](const parameter& tensor) {
      const auto place = static_cast<std::size_t>(&tensor - state.parameters.all().data());
      return needs_moments[tensor.options.group] || tensors[place].moments[0] != nullptr;
    };
    state.provide_moments(needs, moment_count<Rule>, [] {});
  }

  state.seed = seed;
  for (std::size_t i = 0; i < settings.size(); ++i)
    groups.set(state.engine(), i, settings[i].first, settings[i].second);
  if (state.average.is_kept()) state.set_average_decay(average_decay);
  through.space.write(&state.memory()->steps, &steps, sizeof steps);
  resume_scaler();
  resume_tensors(state.parameters, tensors, from, through, targets);
  if (!has_all_settings)
    warn("a checkpoint was saved with another rule, so the settings that it lacks stay as they were: ", from.file.path);
}

}  // namespace halfamp::detail::safetensors
