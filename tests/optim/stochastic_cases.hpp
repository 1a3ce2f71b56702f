// Stochastic rounding to bfloat16, in cast and in an optimizer.
#pragma once

#include "optim/fixtures.hpp"

#include <algorithm>

namespace test {

inline std::vector<double> rounded(const std::vector<float>& values, const halfamp::stochastic_rounding& rounding,
                                   std::size_t offset = 0, int threads = 2) {
  const buffer<float> source{values, offset};
  const buffer<halfamp::bfloat16> target{std::vector<halfamp::bfloat16>(values.size()), offset};
  halfamp::cast(make_executor(threads), source.data(), target.data(), values.size(), rounding);
  return target.values();
}

inline double share_of(const std::vector<double>& values, double value) {
  return static_cast<double>(std::count(values.begin(), values.end(), value)) / static_cast<double>(values.size());
}

}  // namespace test

TEST_CASE("a quarter of the way to the next bfloat16 rounds up a quarter of the time, independently in each tensor") {
  const std::size_t count = 1 << 20;
  const auto exec = test::make_executor();
  halfamp::sgd sgd{exec, {.lr = 0x1p-9, .stochastic_rounding = true, .seed = 7}};
  const std::vector ones(count, halfamp::bfloat16{1}), down(count, halfamp::bfloat16{-1});
  const test::buffer<halfamp::bfloat16> a{ones}, b{ones, 3}, of_a{down}, of_b{down, 3};
  sgd.add(a, of_a);
  sgd.add(b, of_b);
  test::step(exec, sgd);
  CHECK(sgd.state_views().empty());

  const auto first = a.values(), second = b.values();
  for (const auto& values : {first, second}) {
    CHECK_LT(std::fabs(test::share_of(values, 1 + 0x1p-7) - 0.25), 0.003);
    CHECK_EQ(test::share_of(values, 1 + 0x1p-7) + test::share_of(values, 1), 1);
  }
  std::vector<double> with_other(count), with_neighbour(count);
  for (std::size_t i = 0; i < count; ++i) {
    with_other[i] = std::min(first[i], second[i]);
    with_neighbour[i] = std::min(first[i], first[(i + 1) % count]);
  }
  CHECK_LT(std::fabs(test::share_of(with_other, 1) - 15.0 / 16), 0.002);
  CHECK_LT(std::fabs(test::share_of(with_neighbour, 1) - 15.0 / 16), 0.002);

  // The same seed, step and tensor repeat, at another alignment and on other threads.
  const auto again = test::rounded(std::vector<float>(count, 1 + 0x1p-9F), {.seed = 7, .step = 1, .tensor = 1}, 0, 1);
  CHECK_EQ(test::first_difference(again, second), -1);
}

TEST_CASE("the random bits follow the seed and the step, and are the same on every executor") {
  const std::vector<float> halves(1000, -1 - 0x1p-8F);
  const auto base = test::rounded(halves, {.seed = 1, .step = 2, .tensor = 3}, 1);
  CHECK_NE(test::first_difference(base, test::rounded(halves, {.seed = 2, .step = 2, .tensor = 3})), -1);
  CHECK_NE(test::first_difference(base, test::rounded(halves, {.seed = 1, .step = 3, .tensor = 3})), -1);

  // Which elements rounded away from zero, as the first release gave it.
  std::uint64_t first = 0, last = 0;
  for (std::size_t i = 0; i < 64; ++i) {
    first |= std::uint64_t{base[i] != -1} << i;
    last |= std::uint64_t{base[936 + i] != -1} << i;
  }
  CHECK_EQ(first, 0x31af76e77110071e);
  CHECK_EQ(last, 0x1cf34f4c0cab60f4);
}

TEST_CASE("stochastic rounding keeps exact values, infinities and NaNs") {
  auto values = test::elements<float>({0, -1.5, 0x1.fep127, 0x1p-133, test::infinity, -test::infinity, test::nan});
  values.insert(values.end(), {test::from_bits<float>(0x7f800001), test::from_bits<float>(0xffffffff)});
  for (std::uint64_t step = 0; step < 20; ++step)
    CHECK_EQ(test::first_difference(test::rounded(values, {.step = step}), test::doubles(values)), -1);
}
