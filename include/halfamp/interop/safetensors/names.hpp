// The names that an optimizer's tensors have in a file.
#pragma once

#include <halfamp/interop/safetensors/header.hpp>
#include <halfamp/optim/state_view.hpp>

namespace halfamp::detail::safetensors {

inline constexpr std::string_view master_role = "master", average_role = "average";

inline std::string hex_of(unsigned char byte) { return {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]}; }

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
  }

  std::vector<std::string> moments;
  /// For each of `parameters.all()`.
  std::vector<std::string> tensors;

  static std::string of_state(std::string_view tensor, std::string_view role) { return concat(tensor, '.', role); }

  /// The tensor's own name, unless the format has that, or another tensor's state may. `is_tensor(name)` tells which
  /// tensors there are.
  template <class IsTensor>
  [[nodiscard]] std::string of_weights(const std::string& tensor, const IsTensor& is_tensor) const {
    const auto is_state = [&](std::string_view role) {
      return tensor.ends_with(of_state("", role)) && is_tensor(tensor.substr(0, tensor.size() - role.size() - 1));
    };
    if (tensor != metadata_key && !is_state(master_role) && !is_state(average_role) &&
        std::none_of(moments.begin(), moments.end(), is_state))
      return tensor;
    std::string name = tensor + '#';
    while (is_tensor(name)) name += '#';
    return name;
  }
};

}  // namespace halfamp::detail::safetensors
