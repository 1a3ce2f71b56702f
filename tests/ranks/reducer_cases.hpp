// Checks across ranks through a user's own reducer, on any executor. The ranks take turns in one thread.
#pragma once

#include "scaling/scaler_cases.hpp"
#include "support/allocations.hpp"

namespace test {

/// Stands in for a network. While `listening`, it keeps a rank's record and then fails, as a collective may.
struct wire {
  int size;
  halfamp::gradients kind = halfamp::gradients::sharded;
  bool listening = true;
  int collectives = 0;
  std::vector<char> records = {};

  [[nodiscard]] int ranks() const { return size; }
  [[nodiscard]] halfamp::gradients layout() const { return kind; }

 protected:
  void note(const void* mine, std::size_t bytes) {
    ++collectives;
    if (!listening) return;
    records.resize(records.size() + bytes);
    copy(&records[records.size() - bytes], mine, bytes);
    throw halfamp::error{"the wire is down"};
  }
};

struct host_wire : wire {
  void all_gather(const void* mine, void* all, std::size_t bytes) {
    note(mine, bytes);
    std::memcpy(all, records.data(), records.size());
  }
};

#ifdef __CUDACC__
struct stream_wire : wire {
  void all_gather(const void* mine, void* all, std::size_t bytes, cudaStream_t on) {
    note(mine, bytes);
    check(cudaMemcpyAsync(all, records.data(), records.size(), cudaMemcpyHostToDevice, on));
  }
};
#define TEST_WIRES test::host_wire, test::stream_wire
#else
#define TEST_WIRES test::host_wire
#endif

/// Two ranks that happen to hold the same values. A failing collective loses the bytes from `first_lost` to `end_lost`.
struct host_mirror {
  std::size_t first_lost = 0, end_lost = 0;

  [[nodiscard]] int ranks() const { return 2; }
  [[nodiscard]] halfamp::gradients layout() const { return halfamp::gradients::sharded; }

  void all_gather(const void* mine, void* all, std::size_t bytes) const {
    for (std::size_t at = 0; at < 2 * bytes; ++at)
      if (at < first_lost || at >= end_lost) static_cast<char*>(all)[at] = static_cast<const char*>(mine)[at % bytes];
  }
};

/// Each rank has a scaler and a list.
template <class Wire>
struct job {
  job(double scale, std::vector<halfamp::tensor_list> given, halfamp::gradients layout = halfamp::gradients::sharded)
      : lists(std::move(given)), link{{static_cast<int>(lists.size()), layout}} {
    while (scalers.size() < lists.size()) scalers.push_back(scaler_at(scale));
  }

  halfamp::verdict call(std::size_t rank) {
    return (in_place ? scalers[rank].unscale(lists[rank], options, link)
                     : scalers[rank].check(lists[rank], options, link))
        .get();
  }

  /// Collects the records. That each rank can then call again shows that a failed collective changes nothing.
  void listen() {
    for (std::size_t rank = 0; rank < lists.size(); ++rank) CHECK_REFUSED("the wire is down", call(rank));
    link.listening = false;
    link.collectives = 0;
  }

  /// The verdict that all ranks share.
  halfamp::verdict step() {
    listen();
    const halfamp::verdict first = call(0);
    for (std::size_t rank = 1; rank < lists.size(); ++rank) {
      const halfamp::verdict other = call(rank);
      CHECK_UNARY(same(other.norm, first.norm) && same(other.factor, first.factor) && other.finite == first.finite &&
                  other.rank == first.rank && other.first_nonfinite == first.first_nonfinite);
    }
    CHECK_EQ(link.collectives, link.size);
    for (auto& scaler : scalers) scaler.update();
    return first;
  }

  std::vector<halfamp::tensor_list> lists;
  Wire link;
  std::vector<halfamp::loss_scaler<executor>> scalers;
  halfamp::check_options options;
  bool in_place = false;
};

}  // namespace test

TEST_CASE_TEMPLATE("a norm across ranks counts each shard, and a replicated tensor once", Wire, TEST_WIRES) {
  const test::buffer<float> three{3}, four{4};
  const test::buffer<halfamp::bfloat16> twelve{12};
  auto first = test::list_of(three, twelve, twelve), second = test::list_of(twelve, four);
  const auto unmarked = second;
  first.mark_replicated(2);  // tied to the one before it
  second.mark_replicated(0);
  CHECK_REFUSED("there is no tensor 2", second.mark_replicated(2));

  const auto verdict = test::job<Wire>{1, {first, second}}.step();
  CHECK_UNARY(verdict.finite && verdict.rank == -1 && verdict.first_nonfinite == -1);
  CHECK_EQ(verdict.norm, 13);
  CHECK_EQ(test::job<Wire>{1, {{}, first, {}, second}}.step().norm, 13);
  CHECK_EQ(test::job<Wire>{1, {unmarked, unmarked, unmarked, unmarked}}.step().norm, std::sqrt(640.0));
  CHECK_EQ(test::job<Wire>{1, {second, unmarked}, halfamp::gradients::replicated}.step().norm, std::sqrt(160.0));
}

TEST_CASE_TEMPLATE("an overflow on one rank makes every rank back off, and is located", Wire, TEST_WIRES) {
  const test::buffer<float> clean{8}, bad{test::infinity}, worse{test::nan};
  for (const auto layout : {halfamp::gradients::sharded, halfamp::gradients::replicated}) {
    auto marked = test::list_of(clean, bad);
    marked.mark_replicated(1);
    test::job<Wire> job{8, {test::list_of(clean), marked, test::list_of(worse)}, layout};
    const auto verdict = job.step();
    CHECK_FALSE(verdict.finite);
    CHECK_EQ(verdict.rank, 1);
    CHECK_EQ(verdict.first_nonfinite, 1);
    CHECK_UNARY(test::is_nan(verdict.norm));
    for (const auto& scaler : job.scalers) CHECK_EQ(scaler.scale(), 4);
  }
  CHECK_EQ(test::scaler_at(8).check(test::list_of(bad)).get().rank, 0);
}

TEST_CASE_TEMPLATE("unscale clips every shard by the norm over all ranks", Wire, TEST_WIRES) {
  const test::buffer<double> a{0x3p1000}, b{0x4p1000};
  test::job<Wire> job{1024, {test::list_of(a), test::list_of(b)}};
  job.options = {.max_norm = 5, .divisor = 2};
  job.in_place = true;
  const auto verdict = job.step();
  CHECK_EQ(verdict.norm, 0x5p989);
  CHECK_EQ(verdict.factor, 1);
  CHECK_EQ(a.values(), std::vector<double>{3});
  CHECK_EQ(b.values(), std::vector<double>{4});
}

TEST_CASE("ranks whose scales differ are all refused") {
  const test::buffer<float> gradient{8};
  test::job<test::host_wire> job{8, {test::list_of(gradient), {}}};
  job.scalers[1].load({.scale = 4});
  job.in_place = true;
  job.listen();
  CHECK_REFUSED("but rank 1 with scale 4", job.call(0));
  CHECK_REFUSED("but rank 1 with scale 4", job.call(1));
  CHECK_EQ(gradient.read()[0], 8);
  CHECK_REFUSED("follows no check", job.scalers[0].update());
  CHECK_REFUSED("the reducer has 0 ranks", job.scalers[0].check({}, {}, test::host_wire{{0}}));
}

TEST_CASE("a reducer that returns without every record is refused") {
  auto scaler = test::scaler_at(8);
  const test::buffer<float> gradient{24};
  const auto list = test::list_of(gradient);
  CHECK_REFUSED("without the record of rank 0", scaler.unscale(list, {}, test::host_mirror{0, 1000}));
  CHECK_REFUSED("without the record of rank 0", scaler.unscale(list, {}, test::host_mirror{0, 16}));
  CHECK_REFUSED("without the record of rank 1", scaler.unscale(list, {}, test::host_mirror{200, 1000}));
  CHECK_EQ(gradient.read()[0], 24);
  CHECK_REFUSED("follows no check", scaler.update());
}

TEST_CASE("a call through a reducer that runs out of memory has changed nothing") {
  const test::buffer<float> earlier{8}, gradient{24}, copy{32};
  const auto first = test::list_of(earlier);
  auto list = test::list_of(gradient, copy);
  list.mark_replicated(1);
  const int failures = test::fail_each_allocation(
      [&] {
        auto scaler = test::scaler_at(8);
        (void)scaler.check(first, {}, test::host_mirror{});
        return scaler;
      },
      [&](auto& scaler) { scaler.unscale(list, {}, test::host_mirror{}); },
      [&](auto& scaler) {
        CHECK_EQ(gradient.read()[0], 24);
        CHECK_EQ(scaler.check(list, {}, test::host_mirror{}).get().norm, std::sqrt(34.0));
      });
  CHECK_GT(failures, 0);
  CHECK_EQ(gradient.read()[0], 3);
}
