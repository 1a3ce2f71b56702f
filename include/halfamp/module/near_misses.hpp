// Refuses types that are almost modules. A walk would take them for plain members, and leave their modes as they are.
#pragma once

#include <halfamp/module/traits.hpp>

namespace halfamp::detail::tree {

template <class T>
concept has_part_of_a_mode =
    traits_get_mode<T> || traits_set_mode<T> || has_train<T> || has_is_training<T> || requires(T& object) {
      { object.training } -> std::same_as<const bool&>;
    } || requires(T& object) {
      { object.training.load() } -> std::same_as<bool>;
    };

// The name is ambiguous here if T has a member of that name, even a private one or a template.
struct with_visit_members {
  int visit_members;
};
template <class T>
struct visit_members_probe : T, with_visit_members {};

template <class T>
concept declares_visit_members = std::is_class_v<T> && !std::is_final_v<T> && std::is_destructible_v<T> &&
                                 !requires { &visit_members_probe<T>::visit_members; };

template <class T>
concept unknown_pointer_to_modules = !pointer_like<T> && !container<T> && requires(T& object) {
  sizeof(*object);
  requires holds_modules<decltype(*object)>();
};

template <class T>
constexpr void refuse_near_misses() {
  static_assert(
      has_members<T> || handle<T> || !requires(T& object) { object.named_children(); },
      "this module has children that halfamp cannot see: for a libtorch module include "
      "<halfamp/interop/libtorch.hpp>, and give any other type a visit_members");
  if constexpr (module_like<T>) {
    static_assert(has_members<T> || !declares_visit_members<T>,
                  "halfamp cannot call this module's visit_members: make it public, with one parameter that is "
                  "auto&& or halfamp::member_visitor&");
  } else if constexpr (!wrapper<T>) {
    static_assert(!has_part_of_a_mode<T>,
                  "halfamp cannot both read and set this type's mode: give it a public and plain bool training, or "
                  "is_training() and train(bool), or a module_traits with is_training and set_training");
    static_assert(has_members<T> || !unknown_pointer_to_modules<T>,
                  "halfamp does not know this pointer type: list its get(), or give it a module_traits with target");
    if constexpr (is_array_pointer<T>) {
      static_assert(!holds_modules<pointee_t<T>>(),
                    "a pointer to an array of modules has no length: hold them in a std::vector, or list each one");
    } else if constexpr (pointer_like<T> && !std::is_pointer_v<T>) {
      static_assert(!std::is_class_v<pointee_t<T>> || std::is_volatile_v<pointee_t<T>>,
                    "this smart pointer leads to an incomplete type: include that type's definition");
    }
  }
}

}  // namespace halfamp::detail::tree
