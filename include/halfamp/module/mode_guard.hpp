// Puts a module tree in training or evaluation mode for a scope.
#pragma once

#include <halfamp/core/warning.hpp>
#include <halfamp/module/saved_modes.hpp>

namespace halfamp {

/// Sets the mode of every module in a tree while it lives, and then gives each one its own mode back. A module with a
/// `train(bool)` has that called, both ways. If one throws on the way in, all modes are restored and the exception goes
/// on; on the way out it becomes a warning. Modules behind a pointer to const are left alone.
///
/// The root must outlive the guard, but the rest of the tree may change. A module held by a `shared_ptr` gets its mode
/// back, and so does all inside it, even if it was removed. Any other gets the mode saved for its path from that holder
/// or the root. One at a new path is left alone.
///
/// The memory that the guard needs to end, even if every module was replaced, is set aside when it begins.
class [[nodiscard]] module_mode_guard {
 public:
  template <module_tree Tree>
    requires(!std::is_const_v<Tree> || detail::tree::pointer_like<std::remove_const_t<Tree>>)
  [[nodiscard]] module_mode_guard(Tree& tree, bool training) {
    enter(modes_.saved.save(detail::tree::node_of(tree)), training);
  }

  module_mode_guard(const module_mode_guard&) = delete;
  module_mode_guard& operator=(const module_mode_guard&) = delete;

 private:
  using record = detail::tree::saved_modes::record;

  /// A member, so that its destructor also runs when the guard's constructor throws.
  struct restorer {
    detail::tree::saved_modes saved;
    bool entered = false;

    ~restorer() {
      // A setter may undo a module that is already restored, such as a child that it shares. So once any has run, the
      // tree is gone over again. The limit is for modules that undo each other for ever.
      constexpr int most_passes = 64;
      bool unsettled = entered;
      for (int pass = 0; unsettled && pass < most_passes; ++pass) {
        unsettled = false;
        const auto reach = [&](const detail::tree::node& at, record& was) {
          attempt([&] { unsettled |= restore(at, was); });
        };
        attempt([&] { saved.revisit(reach, [](const auto& action) { attempt(action); }); });
      }
      if (unsettled)
        detail::warn_without_throwing(
            "a module_mode_guard could not restore every mode, because the train(bool) of some modules keep undoing "
            "each other: let each set only itself and its members");
    }
  };

  template <class Action>
  static void attempt(const Action& action) noexcept {
    detail::catching(action, [](const char* what) {
      detail::warn_without_throwing("a module threw while a module_mode_guard was restoring its mode: ", what);
    });
  }

  /// Returns whether a setter has run and done its work.
  static bool restore(const detail::tree::node& at, record& was) {
    const detail::tree::node_type& type = *at.type;
    if (!type.has_setter) {
      type.set_training(at.object, was.training);
      return false;
    }
    if (!std::exchange(was.told, false) && type.is_training(at.object) == was.training) return false;
    attempt([&] { type.set_training(at.object, was.training); });
    if (type.write_flag != nullptr) type.write_flag(at.object, was.training);
    return type.is_training(at.object) == was.training;
  }

  void enter(const std::vector<detail::tree::node>& objects, bool training) {
    modes_.entered = true;
    if (std::none_of(objects.begin(), objects.end(), [](const auto& at) { return at.type->has_setter; })) {
      for (const detail::tree::node& at : objects)
        if (detail::tree::is_module(at)) at.type->set_training(at.object, training);
      return;
    }
    // A setter may change its module's members, so each is found anew.
    const auto set = [&](const detail::tree::node& at, record& was) {
      if (at.type->recursive && at.type->is_training(at.object) == training) return;
      was.told = true;
      at.type->set_training(at.object, training);
    };
    const auto set_if_missed = [&](const detail::tree::node& at, record& was) {
      if (at.type->is_training(at.object) != training) set(at, was);
    };
    const auto at_once = [](const auto& action) { action(); };
    modes_.saved.revisit(set, at_once);
    if (modes_.saved.has_lost_a_holder()) modes_.saved.revisit(set_if_missed, at_once);
  }

  restorer modes_;
};

}  // namespace halfamp
