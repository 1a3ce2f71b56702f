// What of an optimizer goes into a file.
#pragma once

#include <halfamp/interop/safetensors/rule_settings.hpp>
#include <halfamp/interop/safetensors/writer.hpp>

namespace halfamp::detail::safetensors {

inline std::string json_of(const std::optional<double>& number) { return number ? json_of(*number) : "null"; }

inline std::vector<array_to_write> arrays_of(const parameter_list& parameters, const tensor_names& names) {
  const std::set<std::string> tensors(names.tensors.begin(), names.tensors.end());
  std::set<std::string> taken;
  std::vector<array_to_write> arrays;
  for (std::size_t i = 0; i < names.tensors.size(); ++i) {
    const parameter& tensor = parameters.all()[i];
    const tensor_shape shape = tensor.options.shape ? tensor.options.shape : tensor_shape{tensor.weights.count};
    const auto add = [&](const std::string& name, dtype type, const void* data) {
      if (!taken.insert(name).second)
        fail("two arrays would be saved as ", quote(name), ": give the rule's moments names of their own");
      arrays.push_back({{name, type, {shape.begin(), shape.end()}}, data});
    };
    const auto add_state = [&](std::string_view role, const std::byte* array) {
      if (array != nullptr && tensor.weights.count != 0)
        add(names.of_state(names.tensors[i], role), dtype::float32, array);
    };
    add(names.of_weights(names.tensors[i], [&](const std::string& name) { return tensors.contains(name); }),
        tensor.weights.type, tensor.weights.data);
    add_state(master_role, tensor.array(master_slot));
    for (std::size_t moment = 0; moment < names.moments.size(); ++moment)
      add_state(names.moments[moment], tensor.array(first_moment_slot + static_cast<int>(moment)));
    add_state(average_role, tensor.array(average_slot));
  }
  return arrays;
}

/// By name, so that the text does not depend on the order of `add`.
inline std::string json_of_tensors(const parameter_list& parameters, const tensor_names& names, memory_space& space) {
  std::map<std::string_view, const parameter*> sorted;
  for (std::size_t i = 0; i < names.tensors.size(); ++i) sorted.emplace(names.tensors[i], &parameters.all()[i]);
  json_writer tensors;
  for (const auto& [name, tensor] : sorted) {
    std::int64_t steps = 0;
    space.read(&steps, tensor->steps, sizeof steps);
    tensors.add(name, json_writer{}
                          .add("index", concat(tensor->saved_index.value_or(tensor->index)))
                          .add("group", concat(tensor->options.group))
                          .add("steps", concat(steps))
                          .add("active", json_of(tensor->is_active))
                          .add("lr_scale", json_of(tensor->options.lr_scale))
                          .add("weight_decay", json_of(tensor->options.weight_decay))
                          .object());
  }
  return tensors.object();
}

template <class Executor, class Rule>
void save(const fs::path& path, const fused_optimizer<Executor, Rule>& optimizer, metadata entries) {
  auto& state = access::inside(optimizer);
  const call_scope call{state.engine()};
  state.require_setting_up("save_checkpoint");
  const tensor_names names{state.parameters, std::type_identity<Rule>{}};

  json_writer moments, groups;
  for (const std::string& name : names.moments) moments.add(json_string(name));
  for (std::size_t i = 0; i < optimizer.groups(); ++i) {
    json_writer group;
    group.add("lr", json_of(optimizer.lr(i))).add("weight_decay", json_of(optimizer.options(i).weight_decay));
    write_settings(optimizer.rule(i), group);
    groups.add(group.object());
  }
  entries.emplace("optimizer", json_writer{}
                                   .add("steps", concat(state.steps()))
                                   .add("seed", state.rounds_at_random ? concat(state.seed) : "null")
                                   .add("average_decay", json_of(state.average_decay()))
                                   .add("moments", moments.list())
                                   .add("groups", groups.list())
                                   .add("tensors", json_of_tensors(state.parameters, names, state.engine()))
                                   .object());
  write_file(path, std::move(entries), arrays_of(state.parameters, names), staging{state.exec});
}

}  // namespace halfamp::detail::safetensors
