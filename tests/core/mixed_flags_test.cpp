// Linked before and after a file that has no exceptions and no RTTI.
#include "mixed_flags.hpp"

#include "support/refusal.hpp"

TEST_CASE("a refusal is thrown") { CHECK_REFUSED("no policy named", halfamp::precision_policy::from_name("half")); }

TEST_CASE("a guard's end catches what a module throws, and what the warning handler throws") {
  std::string warnings;
  halfamp::set_warning_handler([&](std::string_view message) {
    warnings += message;
    throw std::logic_error("from the handler");
  });
  pair_of_members tree;
  tree.first.hook = [] { throw std::logic_error("no way back"); };
  {
    const halfamp::module_mode_guard eval{tree, false};
  }
  halfamp::set_warning_handler(nullptr);
  CHECK((tree.training && tree.first.training));
  CHECK(warnings.ends_with("no way back"));
}

TEST_CASE("both files tell types apart") {
  pair_of_members tree;
  CHECK_EQ(look_up_in_bare_file(tree, "first"), std::pair{true, false});
  CHECK_EQ(look_up_in_bare_file(tree, "second"), std::pair{false, true});
  CHECK_EQ(&halfamp::get_by_path<leaf>(tree, "first"), &tree.first);
  CHECK_EQ(halfamp::find_by_path<const leaf>(tree, "second"), nullptr);
  CHECK_REFUSED(", not a ", halfamp::get_by_path<int>(tree, "second"));
}
