// Built with -fno-exceptions and -fno-rtti. It gives the linker such a copy of what mixed_flags_test.cpp calls.
#include "mixed_flags.hpp"

std::pair<bool, bool> look_up_in_bare_file(pair_of_members& tree, std::string_view path) {
  const halfamp::policy_guard plain{halfamp::precision_policy::from_name(halfamp::global_policy().name())};
  const halfamp::module_mode_guard eval{tree, false};
  return {halfamp::find_by_path<leaf>(tree, path) != nullptr, halfamp::find_by_path<other>(tree, path) != nullptr};
}
