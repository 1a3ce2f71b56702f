// What a step does with its verdict, or without one.
#pragma once

#include "optim/fixtures.hpp"
#include "support/warnings.hpp"

namespace test {

/// SGD with a rate of 1 on two weights, whose gradients are the middle of a flat buffer.
struct small_trainer {
  small_trainer() { sgd.add(weights.data(), flat.data() + 1, 2, "fc"); }

  /// Of some elements of the flat buffer.
  halfamp::pending<halfamp::verdict> check(std::initializer_list<std::pair<int, int>> ranges) {
    halfamp::tensor_list list;
    for (const auto& [begin, end] : ranges) list.add(flat.data() + begin, static_cast<std::size_t>(end - begin));
    return scaler.check(list, halfamp::check_options{.staging = true});
  }

  executor exec = make_executor();
  halfamp::loss_scaler<executor> scaler{exec, halfamp::scale_rule::fixed(1)};
  halfamp::sgd<executor> sgd{exec, halfamp::sgd_options{.lr = 1}};
  buffer<float> weights{10, 10}, flat{9, 3, 4, 9};
  warnings warned;
};

/// Two ranks with the same record.
struct twin_ranks {
  halfamp::gradients kind;

  [[nodiscard]] int ranks() const { return 2; }
  [[nodiscard]] halfamp::gradients layout() const { return kind; }

  void all_gather(const void* mine, void* all, std::size_t bytes) const {
    for (const std::size_t rank : {0, 1}) std::memcpy(static_cast<char*>(all) + rank * bytes, mine, bytes);
  }
};

}  // namespace test

TEST_CASE_FIXTURE(test::small_trainer, "a spent verdict is applied, with one warning") {
  const auto verdict = check({{1, 3}});
  SUBCASE("it was applied in the step before") {
    sgd.step(verdict);
    scaler.update();
    CHECK_EQ(warned.take(), "");
    sgd.step(verdict);
    CHECK_EQ(warned.take(), doctest::Contains("has been applied already"));
    CHECK_EQ(weights.values(), std::vector<double>{4, 2});
  }
  SUBCASE("the gradients have been checked again since") {
    scaler.update();
    (void)check({{1, 3}});
    sgd.step(verdict);
    CHECK_EQ(warned.take(), doctest::Contains("older than the latest check"));
  }
  sgd.step(verdict);
  CHECK_EQ(warned.take(), "");
}

TEST_CASE_FIXTURE(test::small_trainer, "gradients that a verdict has not checked in full draw one warning") {
  sgd.step(check({{0, 4}}));
  sgd.step(check({{2, 4}, {0, 2}}));
  CHECK_EQ(warned.take(), "");
  const test::buffer<float> other{1}, of_other{1};
  SUBCASE("the end is missing") {
    sgd.step(check({{0, 2}}));
    CHECK_EQ(warned.take(), doctest::Contains("has not checked from element 1 on"));
  }
  SUBCASE("the start is missing") {
    sgd.step(check({{2, 4}}));
    CHECK_EQ(warned.take(), doctest::Contains("'fc'"));
  }
  SUBCASE("a tensor was added since, unless it is inactive") {
    sgd.set_active(sgd.add(other, of_other, "forgotten"), false);
    sgd.step(check({{0, 4}}));
    CHECK_EQ(warned.take(), "");
    const auto verdict = scaler.check(sgd.gradients(), halfamp::check_options{.staging = true});
    sgd.set_active(1, true);
    sgd.step(verdict);
    CHECK_EQ(warned.take(), doctest::Contains("'forgotten'"));
  }
  sgd.step(check({}));
  CHECK_EQ(warned.take(), "");
}

TEST_CASE_FIXTURE(test::small_trainer, "a sharded verdict vouches for an expert's gradient that another rank lists") {
  sgd.step(scaler.check({}, {}, test::twin_ranks{halfamp::gradients::sharded}));
  CHECK_EQ(warned.take(), "");
  sgd.step(scaler.check({}, {}, test::twin_ranks{halfamp::gradients::replicated}));
  CHECK_EQ(warned.take(), doctest::Contains("has not checked"));
}

TEST_CASE_FIXTURE(test::small_trainer, "zero_gradients clears active gradients in applied, vetoed and bad steps") {
  const test::buffer<halfamp::bfloat16> frozen{1}, of_frozen{5};
  sgd.set_active(sgd.add(frozen, of_frozen), false);
  for (const double gradient : {4.0, 400.0, test::nan}) {
    flat.write(test::elements<float>({9, 3, gradient, 9}));
    sgd.step(scaler.check(sgd.gradients(), {.skip_above_norm = 100}), {.zero_gradients = true});
    scaler.update();
    CHECK_EQ(test::first_difference(flat.values(), std::vector<double>{9, 0, 0, 9}), -1);
    CHECK_EQ(weights.values(), std::vector<double>{7, 6});
  }
  CHECK_EQ(of_frozen.values(), std::vector<double>{5});
  CHECK_EQ(sgd.steps(), 1);
  CHECK_EQ(sgd.tensor_steps(0), 1);

  sgd.rebind(0, weights, static_cast<const float*>(flat.data()));
  CHECK_REFUSED("const gradients of tensor 0, 'fc'", sgd.step({.zero_gradients = true}));
  CHECK_EQ(sgd.steps(), 1);
}

TEST_CASE_FIXTURE(test::small_trainer, "a step with no check applies whatever the gradients are") {
  flat.write(test::elements<float>({9, 3, test::nan, 9}));
  sgd.step();
  CHECK_EQ(test::first_difference(weights.values(), std::vector{7.0, test::nan}), -1);
  CHECK_EQ(sgd.steps(), 1);
  CHECK_EQ(warned.take(), "");
}
