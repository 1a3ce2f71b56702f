// A rule's settings, to store or to compare: by name for the built-in rules, and as bytes for a user's own.
#pragma once

#include <halfamp/optim/adamw.hpp>
#include <halfamp/optim/sgd.hpp>

#include <vector>

namespace halfamp::detail {

template <class T>
struct bytes_of_type {
  unsigned char at[sizeof(T)];
};

/// A constant expression only if the type holds no pointer or union, and the byte is no padding.
template <class T>
constexpr int through_type(std::size_t byte) {
  const T value = __builtin_bit_cast(T, bytes_of_type<T>{});
  return __builtin_bit_cast(bytes_of_type<T>, value).at[byte];
}

template <class T, std::size_t Byte>
concept holds_number_at = requires { typename std::integral_constant<int, through_type<T>(Byte)>; };

/// The bytes of a functor that mean the same in another process. One with a pointer in it has none.
template <class T, std::size_t... Byte>
std::vector<unsigned char*> numbers_in(T& functor, std::index_sequence<Byte...>) {
  const bool is_number[] = {holds_number_at<T, Byte>...};
  std::vector<unsigned char*> bytes;
  for (std::size_t i = 0; i < sizeof(T); ++i)
    if (is_number[i]) bytes.push_back(reinterpret_cast<unsigned char*>(std::addressof(functor)) + i);
  return bytes;
}

/// Calls `use(name, setting)` with each double, each bool, and the bytes of each functor of the user's.
template <class Use>
struct settings_visitor {
  const Use& use;
  int functors = 0;

  void operator()(adamw_rule& rule) {
    use("beta1", rule.beta1);
    use("beta2", rule.beta2);
    use("eps", rule.eps);
    use("coupled_decay", rule.coupled_decay);
  }

  void operator()(sgd_rule& rule) {
    use("momentum", rule.momentum);
    use("dampening", rule.dampening);
    use("nesterov", rule.nesterov);
  }

  template <class Rule, class Around>
  void operator()(wrapped_rule<Rule, Around>& wrapped) {
    (*this)(wrapped.rule);
    (*this)(wrapped.around);
  }

  template <class Functor>
  void operator()(Functor& functor) {
    const std::vector<unsigned char*> bytes = numbers_in(functor, std::make_index_sequence<sizeof(Functor)>{});
    if (!bytes.empty()) use(concat("functor", functors++), bytes);
  }
};

template <class Rule, class Use>
void visit_settings(Rule& rule, const Use& use) {
  settings_visitor<Use>{use}(rule);
}

inline std::string hex_of(unsigned char byte) { return {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]}; }

inline std::string text_of(const std::vector<unsigned char*>& bytes) {
  std::string digits;
  for (const unsigned char* byte : bytes) digits += hex_of(*byte);
  return digits;
}

}  // namespace halfamp::detail
