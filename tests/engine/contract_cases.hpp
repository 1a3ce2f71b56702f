// Holds an engine to engine/contract.hpp. Buffers have an element more than their row, which must stay as it is.
#pragma once

#include "engine/functors.hpp"

#include <functional>

TEST_CASE("the largest of each block of 32 among 0 to 127") {
  const test::buffer<std::uint16_t> elements{test::tabulate<std::uint16_t>(128, std::identity{})}, blocks{0, 0, 0, 0};
  test::map(test::exchange_with_block<32>{}, 128, elements, blocks);
  CHECK_EQ(blocks.values(), std::vector<double>{31, 63, 95, 127});
}

TEST_CASE_TEMPLATE("blocks begin with the row, and each has its own value", Block, std::integral_constant<int, 16>,
                   std::integral_constant<int, 32>, std::integral_constant<int, 64>, std::integral_constant<int, 128>) {
  constexpr std::size_t block = Block::value;
  for (const std::size_t count : test::ragged_counts())
    for (const std::size_t offset : {0, 3}) {
      CAPTURE(count);
      auto elements = test::tabulate<std::uint16_t>(count + 1, [](std::size_t i) { return i * 7919 % 50021; });
      const auto old = test::tabulate<std::uint16_t>((count - 1) / block + 2, [](std::size_t i) { return i % 999; });
      const test::buffer<std::uint16_t> first{elements, offset}, second{old, offset};
      test::map(test::exchange_with_block<Block::value>{}, count, first, second);

      std::vector<std::uint16_t> largest(old.size());
      largest.back() = old.back();
      for (std::size_t i = 0; i < count; ++i) {
        largest[i / block] = std::max(largest[i / block], elements[i]);
        elements[i] += old[i / block];
      }
      CHECK(first.read() == elements);
      CHECK(second.read() == largest);
    }
}

TEST_CASE("a load sees an earlier store") {
  for (const std::size_t count : test::ragged_counts())
    for (const std::size_t offset : {0, 1}) {
      CAPTURE(count);
      const test::buffer<float> tensor{test::tabulate<float>(count + 1, [](std::size_t i) { return i + 1; }), offset};
      test::map(test::double_twice{}, count, tensor);
      CHECK(tensor.read() ==
            test::tabulate<float>(count + 1, [&](std::size_t i) { return (i + 1) * (i < count ? 4 : 1); }));
    }
}

TEST_CASE("a functor that reads nothing is told each element's index") {
  for (const std::size_t count : test::ragged_counts())
    for (const std::size_t offset : {0, 5}) {
      CAPTURE(count);
      const test::buffer<std::uint32_t> tensor{std::vector<std::uint32_t>(count + 1, 7), offset};
      test::map(test::write_indices{}, count, tensor);
      CHECK(tensor.read() ==
            test::tabulate<std::uint32_t>(count + 1, [&](std::size_t i) { return i < count ? i : 7; }));
    }
}

TEST_CASE("integers of each width keep every bit at any alignment, and an operand with no store is left alone") {
  const auto mixed = [](std::size_t i) { return (i + 1) * 2654435761U; };
  for (const std::size_t count : test::ragged_counts())
    for (const std::size_t offset : {0, 1, 6}) {
      CAPTURE(count);
      auto bytes = test::tabulate<std::uint8_t>(count + 1, mixed);
      auto halves = test::tabulate<std::uint16_t>(count + 1, mixed);
      auto words = test::tabulate<std::uint32_t>(count + 1, mixed);
      const test::buffer<std::uint8_t> a{bytes, offset};
      const test::buffer<std::uint16_t> b{halves, offset % 3}, untouched{halves};
      const test::buffer<std::uint32_t> c{words, offset % 4};
      test::map(test::rotate_integers{}, count, a, b, c, untouched);

      CHECK(untouched.read() == halves);
      for (std::size_t i = 0; i < count; ++i) {
        const std::uint32_t word = std::exchange(words[i], std::uint32_t{bytes[i]} << 24 | halves[i]);
        bytes[i] = static_cast<std::uint8_t>(halves[i] >> 8);
        halves[i] = static_cast<std::uint16_t>(word >> 16);
      }
      CHECK_UNARY(a.read() == bytes && b.read() == halves && c.read() == words);
    }
}

TEST_CASE("padding reads as zero, and a mask keeps it out of a count and a minimum") {
  const auto exec = test::make_executor();
  const std::size_t most = test::ragged_counts().back();
  const test::buffer<std::uint8_t> bytes{std::vector<std::uint8_t>(most + 9, 200)};
  const test::buffer<std::uint32_t> words{std::vector<std::uint32_t>(most + 9, 0xf0000000)}, result{9, 9, 9, 9};
  std::vector<halfamp::detail::row<1>> rows;
  const auto add = [&](std::size_t count, std::size_t offset, std::uint8_t kind) {
    void* data = kind == 0 ? static_cast<void*>(bytes.data() + offset) : words.data() + offset;
    halfamp::detail::append_row(rows, {{data}, count, static_cast<std::uint32_t>(rows.size()), kind});
  };
  const auto census = [&] {
    halfamp::detail::engine_of(exec).reduce(std::span<const halfamp::detail::row<1>>{rows},
                                            halfamp::detail::ready<test::take_census>{},
                                            test::write_census{result.data()});
    rows.clear();
    return result.values();
  };

  CHECK_EQ(census(), std::vector<double>{0, 0xffffffff, 0, 0});
  for (const std::size_t count : test::ragged_counts())
    for (const std::uint8_t kind : {0, 1}) {
      add(count, count % 8, kind);
      CHECK_EQ(census(), std::vector<double>{static_cast<double>(count), kind == 0 ? 200.0 : 0xf0000000, 0, 0});
    }

  // More rows than a launch takes, of both kinds, with empty ones first, last and between.
  for (std::size_t i = 0; i <= 600; ++i) add(i % 3 * 50, i % 8, static_cast<std::uint8_t>(i % 2));
  CHECK_EQ(census(), std::vector<double>{30000, 200, 0, 599});
}
