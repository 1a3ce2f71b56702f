// accumulate, on any executor.
#pragma once

#include "support/allocations.hpp"
#include "support/executor.hpp"

TEST_CASE("4,096 bfloat16 micro-batches of 1 sum to 4,096") {
  const auto exec = test::make_executor();
  const test::buffer<halfamp::bfloat16> gradient{1};
  const test::buffer<float> sum{test::nan};
  const auto sums = test::list_of(sum), micro_batch = test::list_of(gradient);
  halfamp::accumulate(exec, sums, micro_batch, {.first = true});
  for (int i = 1; i < 4096; ++i) halfamp::accumulate(exec, sums, micro_batch);
  CHECK_EQ(sum.values(), std::vector<double>{4096});
}

TEST_CASE_TEMPLATE("accumulate takes any type, length and alignment, and tied gradients once", T, TEST_ELEMENTS) {
  std::vector<double> values(5001), expected(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<double>(i % 13) - 6;
    expected[i] = 2 * values[i];
  }
  const test::buffer<T> gradient{test::elements<T>(values), 3}, none{std::vector<T>{}};
  const test::buffer<float> sum{std::vector<float>(values.size(), 9), 1};
  for (const bool first : {true, false})
    halfamp::accumulate(test::make_executor(), test::list_of(sum, none, sum), test::list_of(gradient, none, gradient),
                        halfamp::accumulate_options{.first = first});
  CHECK_EQ(test::first_difference(sum.values(), expected), -1);
}

TEST_CASE("an accumulate that is refused, or runs out of memory, has changed no sum") {
  const auto exec = test::make_executor();
  const test::buffer<float> a{1}, b{2}, of_a{10}, of_b{20}, pair{1, 2};
  const test::buffer<halfamp::float16> half{1};
  const auto sums = test::list_of(a, b), parts = test::list_of(of_a, of_b);
  CHECK_REFUSED("2 sums for 1 gradients", halfamp::accumulate(exec, sums, test::list_of(of_a)));
  CHECK_REFUSED("tensors of one size", halfamp::accumulate(exec, sums, test::list_of(of_a, pair)));
  CHECK_REFUSED("give writable floats", halfamp::accumulate(exec, test::list_of(a, half), parts));
  CHECK_REFUSED("overlaps the sum", halfamp::accumulate(exec, sums, test::list_of(of_a, a)));
  CHECK_REFUSED("listed twice", halfamp::accumulate(exec, test::list_of(a, a), parts));
  test::fail_each_allocation([&] { halfamp::accumulate(exec, sums, parts); },
                             [&] { CHECK_EQ(a.values()[0] + b.values()[0], 3); });
  CHECK_EQ(a.values()[0] + b.values()[0], 33);
}

TEST_CASE("accumulate allocates nothing for lists that it has seen, and notices when one has changed") {
  const auto exec = test::make_executor();
  const test::buffer<float> sum{0}, other_sum{0}, one{1}, ten{10};
  auto sums = test::list_of(sum), ones = test::list_of(one), tens = test::list_of(ten);
  const auto unchanged = [&] { CHECK_EQ(sum.values()[0], 0); };
  CHECK_GT(test::fail_each_allocation([&] { halfamp::accumulate(exec, sums, ones); }, unchanged), 0);
  halfamp::accumulate(exec, sums, tens);
  CHECK(test::succeeds_within(0, [&] {
    halfamp::accumulate(exec, sums, ones);
    halfamp::accumulate(exec, sums, tens);
  }));
  CHECK_EQ(sum.values()[0], 22);

  sums.add(other_sum);
  ones.add(ten);
  tens.add(sum);
  halfamp::accumulate(exec, sums, ones);
  CHECK_REFUSED("overlaps the sum", halfamp::accumulate(exec, sums, tens));
  CHECK((sum.values()[0] == 23 && other_sum.values()[0] == 10));
}
