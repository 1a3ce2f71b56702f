// An optimizer's state as named arrays.
#pragma once

#include <halfamp/optim/parameter_list.hpp>

#include <set>
#include <vector>

namespace halfamp {

/// One array of an optimizer's state, in the executor's memory. It is valid while the optimizer lives, until its tensor
/// is resized.
struct state_view {
  /// The tensor's name, or else its index; a dot; and "master", the moment's name or "average". No two are the same: a
  /// tensor's name that an earlier one has taken gets '#' and its index, as in "weight#3.master".
  std::string name;
  float* data = nullptr;
  std::size_t count = 0;
};

namespace detail {

/// The name that each of `parameters.all()` is stored under. Those with elements choose first.
inline std::vector<std::string> stored_names(const parameter_list& parameters) {
  std::vector<std::string> names(parameters.all().size());
  std::set<std::string> taken;
  for (const bool empty : {false, true})
    for (std::size_t i = 0; i < names.size(); ++i) {
      const parameter& tensor = parameters.all()[i];
      if ((tensor.weights.count == 0) != empty) continue;
      names[i] = parameters.gradients()[tensor.index].name;
      if (names[i].empty()) names[i] = concat(tensor.index);
      while (!taken.insert(names[i]).second) names[i] += concat('#', tensor.index);
    }
  return names;
}

/// Calls `use(role, array)` for each array that a tensor has.
template <class Rule, class Use>
void for_each_array(const parameter& tensor, const Use& use) {
  if (tensor.weights.count == 0) return;
  if (tensor.has_master) use("master", tensor.state.master.get());
  for (int i = 0; i < tensor.moments; ++i)
    use(std::data(Rule::moments)[i], tensor.state.moments[static_cast<std::size_t>(i)].get());
  if (tensor.state.average) use("average", tensor.state.average.get());
}

template <class Rule>
std::vector<state_view> state_views_of(const parameter_list& parameters) {
  const std::vector<std::string> names = stored_names(parameters);
  std::vector<state_view> views;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const parameter& tensor = parameters.all()[i];
    for_each_array<Rule>(tensor, [&](std::string_view role, float* array) {
      views.push_back({concat(names[i], '.', role), array, tensor.weights.count});
    });
  }
  return views;
}

}  // namespace detail
}  // namespace halfamp
