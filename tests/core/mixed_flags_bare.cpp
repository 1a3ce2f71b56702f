// Built with -fno-exceptions, -fno-rtti and on x86 -masm=intel, and without OpenMP. It gives the linker such a copy of
// what mixed_flags_test.cpp calls.
#include "mixed_flags.hpp"

#include <halfamp/optim/adamw.hpp>

int ask_in_bare_file(int threads, int (*ask)()) { return ask_in_a_pass(halfamp::cpu_executor{threads}, ask); }

float train_in_bare_file(halfamp::instruction_set set) {
  float weight = 1, gradient = 1;
  halfamp::adamw adamw{halfamp::cpu_executor{1, set}, {.lr = 0.1, .weight_decay = 0}};
  adamw.add(&weight, &gradient, 1);
  adamw.step();
  return weight;
}

std::pair<bool, bool> look_up_in_bare_file(pair_of_members& tree, std::string_view path) {
  const halfamp::policy_guard plain{halfamp::precision_policy::from_name(halfamp::global_policy().name())};
  const halfamp::module_mode_guard eval{tree, false};
  return {halfamp::find_by_path<leaf>(tree, path) != nullptr, halfamp::find_by_path<other>(tree, path) != nullptr};
}
