// The cases of fp8/ and report/ that every executor shares, and those for CUDA alone.
#include "fp8/block_cases.hpp"
#include "fp8/delayed_cases.hpp"
#include "fp8/quantize_cases.hpp"
#include "report/histogram_cases.hpp"
#include "report/recorder_cases.hpp"
#include "report/training_cases.hpp"

#include "support/graph.cuh"

TEST_CASE("delayed quantizing is one launch, 3 bytes an element and no wait" * doctest::skip(!test::simulated)) {
  constexpr std::size_t count = 1 << 18;
  const test::buffer<halfamp::bfloat16> source{std::vector<halfamp::bfloat16>(count)};
  const test::buffer<test::e4m3> target{std::vector<test::e4m3>(count)};
  auto scaler = halfamp::make_delayed_scaler<test::e4m3>(test::make_executor());
  const auto counts = test::count([&] { scaler.quantize(source.data(), target.data(), count); });
  CHECK_EQ(counts.launches, 1);
  CHECK_EQ(counts.waits + counts.copies + counts.memsets + counts.allocations + counts.local_bytes, 0);
  CHECK_LE(32 * counts.sectors, 33 * count / 10);
  CHECK_LT(counts.read + counts.written, 3 * count + 512);
}

TEST_CASE("many scalers update in one launch" * doctest::skip(!test::simulated)) {
  const auto exec = test::make_executor();
  std::vector<halfamp::delayed_scaler<test::e4m3, test::executor>> scalers;
  while (scalers.size() < 300) scalers.emplace_back(exec);
  const auto counts = test::count([&] { halfamp::update_all(exec, scalers); });
  CHECK_EQ(counts.launches, 1);
  CHECK_EQ(counts.waits + counts.copies + counts.memsets + counts.allocations, 0);
}

TEST_CASE("a recorder adds no wait, and a sample reads each element once" * doctest::skip(!test::simulated)) {
  constexpr std::size_t count = 1 << 18;
  const auto exec = test::make_executor();
  const test::buffer<float> gradient{std::vector<float>(count, 1)};
  halfamp::loss_scaler scaler{exec};
  halfamp::recorder recorder{exec, test::list_of(gradient)};
  recorder.watch_weights(test::list_of(gradient));
  const auto verdict = scaler.check(test::list_of(gradient));
  const auto counts = test::count([&] {
    recorder.record(scaler, verdict);
    recorder.sample(scaler);
  });
  CHECK_EQ(counts.launches, 3);
  CHECK_EQ(counts.waits + counts.copies + counts.allocations + counts.local_bytes, 0);
  CHECK_LT(counts.read + counts.written, 4 * count + 4096);
}

TEST_CASE("a captured graph quantizes, updates and records as direct calls do") {
  const auto exec = test::make_executor();
  const test::buffer<float> source{0};
  const test::buffer<test::e4m3> target{0};
  auto fp8 = halfamp::make_delayed_scaler<test::e4m3>(exec, {.history = 2});
  halfamp::loss_scaler scaler{exec, {.initial = 4}};
  halfamp::recorder recorder{exec, test::list_of(source)};
  const test::captured_graph graph{[&] {
    fp8.quantize(source.data(), target.data(), 1);
    halfamp::update_all(exec, fp8);
    recorder.record(scaler, scaler.check(test::list_of(source)));
    recorder.sample(scaler);
    scaler.update();
    CHECK_REFUSED("while the stream is captured", recorder.read());
    CHECK_REFUSED("while the stream is captured", recorder.watch_weights({}));
    CHECK_REFUSED("while the stream is captured", fp8.load({}));
    CHECK_REFUSED("the same host values", recorder.record(halfamp::initial_state(), {}, {}));
  }};
  std::vector<double> scales;
  for (const double amax : {8.0, test::infinity, 1.0, 1.0}) {
    source.write(test::elements<float>({amax}));
    graph.replay();
    scales.push_back(fp8.scale());
  }
  CHECK_EQ(scales, std::vector<double>{56, 56, 56, 448});
  const halfamp::run_report report = recorder.read();
  CHECK_EQ(report.totals.sample_step, 3);
  CHECK_EQ(report.timeline[1].skipped_steps, 1);
  CHECK_EQ(report.timeline[3].max_scale, 2);
  CHECK_EQ(report.tensors[0].histogram.at(0), 1);
}

TEST_CASE("host memory is refused for exponents, scales and histograms") {
  const auto exec = test::make_executor();
  const test::buffer<float> wide{1};
  const test::buffer<test::e4m3> narrow{1};
  std::uint8_t exponent = 0;
  const float one = 1;
  halfamp::tensor_list list;
  list.add(&one, 1);
  CHECK_REFUSED("host memory", halfamp::quantize_blocks(exec, wide.data(), narrow.data(), &exponent, 1));
  CHECK_REFUSED("host memory", halfamp::dequantize(exec, narrow.data(), wide.data(), 1, &one));
  CHECK_REFUSED("host memory", halfamp::histograms(exec, list));
}
