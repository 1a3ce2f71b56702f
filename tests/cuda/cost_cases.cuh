// What passes ask of the device's memory and of the runtime, as cudasim counts it.
#pragma once

#include "scaling/scaler_cases.hpp"
#include "support/traffic.cuh"

#include <halfamp/report/histograms.hpp>

TEST_CASE_TEMPLATE("every pass over a list is coalesced" * doctest::skip(!test::simulated), T, float, double,
                   halfamp::float16, halfamp::bfloat16, halfamp::float8_e4m3, halfamp::float8_e5m2) {
  const auto exec = test::make_executor();
  halfamp::loss_scaler scaler{exec, halfamp::scale_rule::fixed(1)};
  for (const test::placement place : test::placements) {
    const auto tensor = test::ones<T>(place.first);
    const auto floats = test::ones<float>(place.second);
    const auto list = test::list_of(tensor), sums = test::list_of(floats);
    halfamp::check_options options{.allow_float16 = true, .staging = true};
    test::check_traffic("check", place, sizeof(T), [&] { (void)scaler.check(list, options); });
    test::check_traffic("histogram", place, sizeof(T), [&] { (void)halfamp::histograms(exec, list); });
    test::check_traffic("accumulate", place, sizeof(T) + 8, [&] { halfamp::accumulate(exec, sums, list); });
    test::check_traffic("first accumulate", place, sizeof(T) + 4,
                        [&] { halfamp::accumulate(exec, sums, list, halfamp::accumulate_options{.first = true}); });
    if constexpr (sizeof(T) <= 2) {
      test::check_traffic("widening cast", place, sizeof(T) + 4, [&] { halfamp::cast(exec, tensor, floats); });
      test::check_traffic("narrowing cast", place, sizeof(T) + 4, [&] { halfamp::cast(exec, floats, tensor); });
    }
    if constexpr (std::is_same_v<T, halfamp::bfloat16>)
      test::check_traffic("stochastic cast", place, 6,
                          [&] { halfamp::cast(exec, floats, tensor, halfamp::stochastic_rounding{}); });
    if constexpr (sizeof(T) >= 2) {
      test::check_traffic("unscale", place, 2 * sizeof(T), [&] { scaler.unscale(list, options); });
      options.max_norm = 1;
      test::check_traffic("clipping unscale", place, 3 * sizeof(T), [&] { scaler.unscale(list, options); });
    }
  }
}

TEST_CASE("lists that have been checked once need no more pointer queries" * doctest::skip(!test::simulated)) {
  const test::buffer<float> flat{std::vector<float>(170)};
  std::vector<halfamp::tensor_list> lists(17);
  for (std::size_t i = 0; i < flat.size(); ++i) lists[i / 10].add(flat.data() + i, 1);
  auto scaler = test::scaler_at(8);
  const auto step = [&] {
    for (const auto& list : lists) (void)scaler.check(list);
    scaler.update();
  };
  CHECK_GE(test::count(step).pointer_queries, 170);
  CHECK_EQ(test::count(step).pointer_queries, 0);
}

TEST_CASE("a short list's launch carries a small table" * doctest::skip(!test::simulated)) {
  const test::buffer<float> flat{std::vector<float>(200)};
  auto scaler = test::scaler_at(8);
  const auto bytes_for = [&](std::size_t tensors) {
    halfamp::tensor_list list;
    while (list.size() < tensors) list.add(flat.data() + list.size(), 1);
    const auto counts = test::count([&] { (void)scaler.check(list, halfamp::check_options{.staging = true}); });
    CHECK_EQ(counts.launches, 1);
    return counts.argument_bytes;
  };
  CHECK_LT(bytes_for(10), 2048);
  CHECK_GT(bytes_for(200), 200 * 16);
}
