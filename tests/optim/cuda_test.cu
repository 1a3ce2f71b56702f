// The cases that every executor shares, then graphs and what a step costs the device.
#include "optim/optimizer_cases.hpp"
#include "optim/peer_cases.hpp"
#include "optim/stochastic_cases.hpp"

#include "support/gpt2.hpp"
#include "support/graph.cuh"

TEST_CASE("a captured step replays with the bits of direct steps, under a changing rate") {
  enum class capture : std::uint8_t { nothing, all, all_but_update };
  const auto train = [](capture mode) {
    const auto exec = test::make_executor();
    halfamp::loss_scaler scaler{exec, {.initial = 8, .growth_interval = 1}};
    halfamp::adamw adamw{exec};
    const test::buffer<halfamp::float16> weights{1, 2}, gradients{0, 0};
    adamw.add(weights, gradients);
    const auto step = [&] {
      adamw.step(scaler.check(adamw.gradients(), {.max_norm = 1}));
      if (mode != capture::all_but_update) scaler.update();
    };
    const test::captured_graph graph{[&] {
      CHECK_REFUSED("set_lr was called while the stream is captured", adamw.set_lr(1));
      if (mode != capture::nothing) step();
    }};
    std::vector<double> scales;
    for (const double gradient : {24.0, test::infinity, -3.0}) {
      gradients.write(test::elements<halfamp::float16>({gradient, 1}));
      adamw.set_lr(0.1 / static_cast<double>(1 + scales.size()));
      mode == capture::nothing ? step() : graph.replay();
      if (mode == capture::all_but_update) scaler.update();
      scales.push_back(scaler.scale());
    }
    CHECK_EQ(scales, std::vector<double>{16, 8, 16});
    CHECK_EQ(adamw.steps(), 2);
    return test::state_of(adamw);
  };
  const auto direct = train(capture::nothing);
  CHECK(train(capture::all) == direct);
  CHECK(train(capture::all_but_update) == direct);
}

TEST_CASE("a graph that outlasts a return to an earlier count keeps a late tensor finite") {
  const auto exec = test::make_executor();
  halfamp::loss_scaler scaler{exec, halfamp::scale_rule::fixed(1)};
  halfamp::adamw adamw{exec, {.lr = 0.1, .weight_decay = 0}};
  const test::buffer<float> late{1}, gradient{1};
  test::step(exec, adamw, 3);
  adamw.add(late, gradient);
  const test::captured_graph graph{[&] { adamw.step(scaler.check(adamw.gradients())); }};
  adamw.set_steps(1);
  graph.replay();
  CHECK_LT(test::relative_error(late.values()[0], 0.9L), 1e-6);
}

TEST_CASE("state whose size is a whole number of the device's pages takes no page more") {
  halfamp::adamw adamw{test::make_executor()};
  const std::vector<float> zeros(1 << 19);
  const test::buffer<float> weights{zeros}, gradients{zeros};
  adamw.add(weights, gradients);
  for (const auto& view : adamw.state_views()) CHECK_EQ(reinterpret_cast<std::uintptr_t>(view.data) % 256, 0);
}

TEST_CASE("a step on GPT-2's tensors is three launches and 30 bytes a parameter" * doctest::skip(!test::simulated)) {
  // The tensors are views into flat buffers, with a gap of one element that puts them at every alignment.
  const auto sizes = test::gpt2_sizes(32, 2000, 64);
  std::size_t count = 0;
  for (const std::size_t size : sizes) count += size;
  const std::vector ones(count + sizes.size(), halfamp::float16{1});
  const test::buffer<halfamp::float16> weights{ones}, gradients{ones};
  const auto exec = test::make_executor();
  halfamp::loss_scaler scaler{exec};
  halfamp::adamw adamw{exec};
  std::size_t end = 0;
  for (const std::size_t size : sizes) {
    adamw.add(weights.data() + end + 1, gradients.data() + end + 1, size);
    end += 1 + size;
  }

  for (const double bytes_each : {30, 2}) {
    const auto counts = test::count([&] {
      adamw.step(scaler.check(adamw.gradients(), {.max_norm = 1}));
      scaler.update();
    });
    CHECK_EQ(counts.launches, 3);
    CHECK_EQ(counts.waits + counts.allocations + counts.copies + counts.memsets + counts.local_bytes, 0);
    const auto moved = static_cast<double>(counts.read + counts.written);
    CHECK_GE(moved, bytes_each * static_cast<double>(count));
    CHECK_LE(moved, 1.05 * bytes_each * static_cast<double>(count));
    CHECK_LE(32 * static_cast<double>(counts.sectors), 1.25 * moved);
    CHECK_LE(counts.runtime_calls, 15);
    const halfamp::float16 bad{test::infinity};
    test::copy(gradients.data() + 1, &bad, sizeof bad);
  }
  CHECK_EQ(adamw.steps(), 1);
}
