// Finite steps that the caller rules out.
#pragma once

#include "ranks/reducer_cases.hpp"

TEST_CASE("a finite step is vetoed by its norm before clipping, or by a flag, and the scale takes it as clean") {
  auto scaler = test::scaler_at(8, 1);
  const test::buffer<float> gradient{24, 32}, bad{test::nan};
  const test::buffer<int> flags{0, -1};
  const auto is_vetoed = [&](const test::buffer<float>& tensor, halfamp::check_options options) {
    options.staging = true;
    return scaler.check(test::list_of(tensor), options).get().vetoed;
  };
  CHECK_FALSE(is_vetoed(gradient, halfamp::check_options{.skip_above_norm = 5, .skip_if = flags.data()}));
  CHECK(is_vetoed(gradient, halfamp::check_options{.max_norm = 1, .skip_above_norm = 4.9}));
  CHECK(is_vetoed(gradient, halfamp::check_options{.skip_if = flags.data() + 1}));
  scaler.update();
  CHECK_EQ(scaler.scale(), 16);
  CHECK_EQ(flags.values(), std::vector<double>{0, -1});

  CHECK_FALSE(is_vetoed(bad, halfamp::check_options{.skip_above_norm = 1, .skip_if = flags.data() + 1}));
  scaler.update();
  CHECK_EQ(scaler.scale(), 8);
  CHECK(scaler.unscale(test::list_of(gradient), halfamp::check_options{.skip_above_norm = 4.9}).get().vetoed);
  for (const double limit : {0.0, -1.0, test::nan})
    CHECK_REFUSED("skip_above_norm is", is_vetoed(gradient, halfamp::check_options{.skip_above_norm = limit}));
}

TEST_CASE_TEMPLATE("one rank's flag, or the norm over all ranks, vetoes the step on each", Wire, TEST_WIRES) {
  const test::buffer<float> three{3}, four{4};
  const test::buffer<int> flags{0, 1};
  const auto vetoes = [&](double limit, int flagged_rank) {
    test::job<Wire> job{1, {test::list_of(three), test::list_of(four), {}}};
    const auto call = [&](int rank) {
      job.options.skip_above_norm = limit;
      job.options.skip_if = flags.data() + (rank == flagged_rank ? 1 : 0);
      return job.call(static_cast<std::size_t>(rank));
    };
    for (const int rank : {0, 1, 2}) CHECK_REFUSED("the wire is down", call(rank));
    job.link.listening = false;
    return call(0).vetoed + call(1).vetoed + call(2).vetoed;
  };
  CHECK_EQ(vetoes(5, -1), 0);
  CHECK_EQ(vetoes(4.5, -1), 3);
  for (const int rank : {0, 1, 2}) CHECK_EQ(vetoes(5, rank), 3);
}
