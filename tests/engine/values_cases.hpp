// The arithmetic of update rules, whose bits are the same on every engine.
#pragma once

#include "engine/functors.hpp"

namespace test {

struct example {
  double a, b, result;
};

inline void check_examples(operation wanted, std::initializer_list<example> examples) {
  std::vector<float> a, b;
  for (const example& each : examples) {
    a.push_back(convert<float>(each.a));
    b.push_back(convert<float>(each.b));
  }
  const buffer<float> first{a}, second{b};
  map(compute{wanted}, a.size(), first, second);
  const std::vector<float> results = first.read();
  for (std::size_t i = 0; i < results.size(); ++i) {
    CAPTURE(i);
    CHECK_EQ(bits_of(results[i]), bits_of(convert<float>(std::data(examples)[i].result)));
  }
}

inline const double negative_zero = from_bits<double>(0x8000000000000000);

}  // namespace test

TEST_CASE("a result is rounded to 24 bits, and is then zero if it lies below the least normal float") {
  const double zero = test::negative_zero;
  test::check_examples(test::operation::multiply,
                       {{0x1p-63, 0x1p-63, 0x1p-126},
                        {0x1.000002p-63, 0x1.fffffcp-64, 0x1p-126},  // 1 - 2^-46 of the least normal
                        {-0x1.fffffcp-64, 0x1.000002p-63, -0x1p-126},
                        {0x1p-63, 0x1.fffffep-64, 0},  // among subnormals, this would round up
                        {-0x1p-63, 0x1.fffffep-64, zero},
                        {0x1.000002p-63, 0x1p-63, 0x1.000002p-126},
                        {0x1p-126, 0x1.fffffep127, 0x1.fffffep1},
                        {0, 0x1.fffffep127, 0}});
  test::check_examples(test::operation::divide, {{0x1p-100, 0x1p26, 0x1p-126},
                                                 {0x1.8p-100, -0x1.8p26, -0x1p-126},
                                                 {0x1.fffffep-101, 0x1p26, 0},
                                                 {0x1.fffffcp-100, -0x1.fffffep26, zero},
                                                 {0x1.000002p-100, 0x1p26, 0x1.000002p-126}});
  test::check_examples(test::operation::add, {{0x1p-125, -0x1p-126, 0x1p-126}, {-0x1.8p-126, 0x1p-126, zero}});
  test::check_examples(test::operation::subtract, {{0x1.fffffep-126, 0x1p-126, 0}});
}

TEST_CASE("a subnormal operand is a zero") {
  test::check_examples(test::operation::multiply, {{0x1p-127, 0x1p100, 0}, {0x1p100, -0x1p-127, test::negative_zero}});
  test::check_examples(test::operation::divide, {{0x1p-127, 0x1p-100, 0}, {0x1p-100, 0x1p-127, test::infinity}});
  test::check_examples(test::operation::add, {{0x1p-126, 0x1p-127, 0x1p-126}});
  test::check_examples(test::operation::root, {{0x1p-128, 0, 0}, {0x1p-126, 0, 0x1p-63}});
}

TEST_CASE("comparisons and select treat zeros, infinities and NaNs as floats do") {
  // The sum of 1 for <, 2 for <=, 4 for ==, 8 for >=, 16 for >, 32 for != and 64 for none of <, > and ==.
  constexpr double below = 35, equal = 14, above = 56, unordered = 96;
  test::check_examples(test::operation::compare, {{-2, -1, below},
                                                  {1, -2, above},
                                                  {3, 3, equal},
                                                  {0, test::negative_zero, equal},
                                                  {0x1p-130, -0x1p-140, equal},
                                                  {0x1p-126, 0, above},
                                                  {-test::infinity, test::infinity, below},
                                                  {test::infinity, test::infinity, equal},
                                                  {test::nan, 1, unordered},
                                                  {1, test::nan, unordered},
                                                  {test::nan, test::nan, unordered}});
}
