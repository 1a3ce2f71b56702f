// The names that an optimizer's tensors have in a file.
#pragma once

#include <halfamp/interop/safetensors/header.hpp>
#include <halfamp/optim/rule_settings.hpp>
#include <halfamp/optim/state_view.hpp>

namespace halfamp::detail::safetensors {

/// JSON holds only UTF-8, so another byte becomes "\xff". So does a backslash before an x, which keeps names apart.
inline std::string as_utf8(std::string_view name) {
  std::string text;
  while (!name.empty()) {
    const std::size_t length = name.starts_with("\\x") ? 0 : character_length(name);
    text += length == 0 ? "\\x" + hex_of(static_cast<unsigned char>(name[0])) : name.substr(0, length);
    name.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return text;
}

class tensor_names {
 public:
  template <class Rule>
  tensor_names(const parameter_list& parameters, std::type_identity<Rule>)
      : moments(std::begin(Rule::moments), std::end(Rule::moments)), tensors(stored_names(parameters)) {
    for (std::string& name : moments) name = as_utf8(name);
    for (std::string& name : tensors) name = as_utf8(name);
    const std::vector<std::string_view> views(moments.begin(), moments.end());
    for (int slot = 0; slot < state_slots; ++slot)
      if (has_slot(slot)) roles_[slot] = role_of(slot, state_format::float32, views);
    roles_[state_slots] = role_of(master_slot, state_format::remainder16, views);
  }

  std::vector<std::string> moments;
  /// For each of `parameters.all()`.
  std::vector<std::string> tensors;

  /// Whether the rule has such an array in any size.
  [[nodiscard]] bool has_slot(int slot) const {
    if (slot == master_slot || slot == average_slot) return true;
    return std::cmp_less(slot - (is_scales_slot(slot) ? first_scales_slot : first_moment_slot), moments.size());
  }

  [[nodiscard]] std::string of_state(std::string_view tensor, int slot, bool as_remainder = false) const {
    return concat(tensor, '.', roles_[as_remainder ? state_slots : slot]);
  }

  /// The tensor's own name, unless the format has that, or another tensor's state may. `is_tensor(name)` tells which
  /// tensors there are.
  template <class IsTensor>
  [[nodiscard]] std::string of_weights(const std::string& tensor, const IsTensor& is_tensor) const {
    const auto is_state = [&](const std::string& role) {
      return !role.empty() && tensor.ends_with('.' + role) &&
             is_tensor(tensor.substr(0, tensor.size() - role.size() - 1));
    };
    if (tensor != metadata_key && std::none_of(std::begin(roles_), std::end(roles_), is_state)) return tensor;
    std::string name = tensor + '#';
    while (is_tensor(name)) name += '#';
    return name;
  }

 private:
  /// For each slot, and then for a remainder.
  std::string roles_[state_slots + 1];
};

}  // namespace halfamp::detail::safetensors
