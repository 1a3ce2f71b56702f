// Calls that two files of one program both make, of which one is built with -fno-exceptions and -fno-rtti.
#pragma once

#include <halfamp/module/mode_guard.hpp>
#include <halfamp/module/path.hpp>
#include <halfamp/scope/global_policy.hpp>

struct leaf {
  bool training = true;
  void (*hook)() = nullptr;
  void train(bool on) {
    if (on && hook != nullptr) hook();
    training = on;
  }
};

struct other {
  int number = 0;
};

struct pair_of_members {
  bool training = true;
  leaf first;
  other second;
  void visit_members(auto&& visit) {
    visit("first", first);
    visit("second", second);
  }
};

/// In the file that has neither. Returns whether `path` names a leaf, and whether it names an `other`.
std::pair<bool, bool> look_up_in_bare_file(pair_of_members& tree, std::string_view path);
