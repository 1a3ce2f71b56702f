// Lets the walk, access by path and the mode guard work on TorchScript's modules.
#pragma once

#include <halfamp/module/path.hpp>
#include <halfamp/module/walk.hpp>

#include <torch/csrc/jit/api/module.h>

namespace halfamp::detail::aten {

/// A torch::jit::Module is a handle, and libtorch makes a new one each time that it gives a child. This is what lasts.
using script_object = c10::ivalue::Object;

template <class T>
concept script_module = std::same_as<std::remove_const_t<T>, torch::jit::Module>;

inline torch::jit::Module handle_on(const script_object& object) {
  return c10::intrusive_ptr<script_object>::reclaim_copy(const_cast<script_object*>(&object));
}

}  // namespace halfamp::detail::aten

namespace halfamp {

/// A module's members are its submodules. A module that `torch::jit::freeze` made has no mode, and is left alone.
template <std::same_as<detail::aten::script_object> T>
struct module_traits<T> {
  static constexpr bool recursive = true;

  static bool is_training(const T& module) {
    const auto slot = module.type()->findAttributeSlot("training");
    return !slot || module.getSlot(*slot).toBool();
  }

  static void set_training(T& module, bool training) {
    if (const auto slot = module.type()->findAttributeSlot("training")) module.setSlot(*slot, training);
    for_each_child(module, [&](std::size_t, T& child) { set_training(child, training); });
  }

  static void visit_members(T& module, member_visitor& visit) {
    for_each_child(module, [&](std::size_t slot, T& child) {
      visit.pinned(module.type()->getAttributeName(slot), &child,
                   "its parent's compiled methods depend on its type. Call setattr() on the parent, with a module of "
                   "the same type");
    });
  }

 private:
  static void for_each_child(T& module, const auto& use) {
    for (std::size_t slot = 0; slot < module.slots().size(); ++slot)
      if (const c10::IValue& value = module.getSlot(slot); value.isModule()) use(slot, value.toObjectRef());
  }
};

template <std::derived_from<torch::jit::Module> T>
struct module_traits<T> {
  static detail::aten::script_object* target(const T& handle) {
    try {
      return handle._ivalue().get();
    } catch (const c10::Error&) {  // the only way in which it tells that it is empty
      return nullptr;
    }
  }
};

/// `for_each_module<torch::jit::Module>` passes a handle that is made for the call, and may be copied.
template <class T, module_tree Tree, class Function>
  requires detail::aten::script_module<T>
void for_each_module(Tree& tree, Function&& function) {
  halfamp::for_each_module<const detail::aten::script_object>(tree, [&](std::string_view name, const auto& object) {
    detail::tree::found_t<T, Tree> handle = detail::aten::handle_on(object);
    function(name, handle);
  });
}

/// `get_by_path<torch::jit::Module>` returns a new handle.
template <class T, module_tree Tree>
  requires detail::aten::script_module<T>
[[nodiscard]] torch::jit::Module get_by_path(Tree& tree, std::string_view path) {
  return detail::aten::handle_on(halfamp::get_by_path<const detail::aten::script_object>(tree, path));
}

/// `find_by_path<torch::jit::Module>` returns a new handle, or nothing.
template <class T, module_tree Tree>
  requires detail::aten::script_module<T>
[[nodiscard]] std::optional<torch::jit::Module> find_by_path(Tree& tree, std::string_view path) {
  const auto* found = halfamp::find_by_path<const detail::aten::script_object>(tree, path);
  return found != nullptr ? std::optional{detail::aten::handle_on(*found)} : std::nullopt;
}

}  // namespace halfamp
