// Linked before and after a file that has no exceptions, no RTTI and no OpenMP.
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

#ifdef _OPENMP
TEST_CASE("an executor has its threads, whichever file makes it") {
  const halfamp::cpu_executor exec{2};
  CHECK_EQ(exec.threads(), 2);
  CHECK_EQ(ask_in_a_pass(exec, omp_get_num_threads), 2);
  CHECK_EQ(ask_in_bare_file(3, omp_get_num_threads), 3);
}
#endif

TEST_CASE("the assembler's syntax does not change a step") {
  using enum halfamp::instruction_set;
  for (const auto set : {portable, avx2, avx512, neon})
    if (is_supported(set)) CHECK_EQ(train_in_bare_file(set), doctest::Approx(0.9).epsilon(1e-6));
}
