// sharded_optimizer with nccl_ranks. It is linked twice: with a mock of NCCL, and with NCCL itself.
#include <halfamp/interop/nccl.hpp>

#include "ranks/nccl_world.hpp"
#include "ranks/sharded_run.hpp"
#include "support/graph.cuh"

namespace {

using small_adamw = halfamp::adamw<test::executor, halfamp::quarter_state_t>;
using twins = test::twin_run<small_adamw, halfamp::nccl_ranks>;

small_adamw make(const test::executor& exec) { return small_adamw{exec, {.seed = 5}}; }

/// Collectives on host memory, as MPI's are.
struct host_ranks {
  halfamp::nccl_ranks nccl;

  [[nodiscard]] int rank() const { return nccl.rank(); }
  [[nodiscard]] int ranks() const { return nccl.ranks(); }

  void all_gather(const void* mine, void* all, std::size_t bytes) const {
    std::vector<std::span<std::byte>> from(ranks());
    for (int i = 0; i < ranks(); ++i) from[i] = {static_cast<std::byte*>(all) + i * bytes, bytes};
    all_to_all(std::vector(from.size(), std::span{static_cast<const std::byte*>(mine), bytes}), from);
  }

  void all_to_all(std::span<const std::span<const std::byte>> to, std::span<const std::span<std::byte>> from) const {
    std::vector<test::buffer<std::byte>> copies;
    std::vector<std::span<const std::byte>> sent;
    std::vector<std::span<std::byte>> received;
    for (std::size_t i = 0; i < to.size(); ++i) {
      sent.emplace_back(copies.emplace_back(std::vector(to[i].begin(), to[i].end())).data(), to[i].size());
      received.emplace_back(copies.emplace_back(std::vector<std::byte>(from[i].size())).data(), from[i].size());
    }
    nccl.all_to_all(sent, received, test::stream);
    for (std::size_t i = 0; i < to.size(); ++i) std::ranges::copy(copies[2 * i + 1].read(), from[i].begin());
  }
};

}  // namespace

TEST_CASE("every GPU has the bits of one that is given the float sums") {
  for (const int ranks : {1, 2, 5})
    test::on_ranks(ranks, [&](ncclComm_t comm) {
      twins run{make, halfamp::nccl_ranks{comm}};
      run.run_until(!test::simulated ? 100 : ranks == 2 ? 22 : 5);
      CHECK_SAME_STATE(run.state(), run.plain_state());
    });
}

TEST_CASE("so it has with collectives on the host") {
  test::on_ranks(2, [](ncclComm_t comm) {
    test::twin_run<small_adamw, host_ranks> run{make, {halfamp::nccl_ranks{comm}}};
    run.run_until(4);
    CHECK_SAME_STATE(run.state(), run.plain_state());
  });
}

TEST_CASE("a sharded step waits for nothing, allocates nothing and can be captured") {
  cudaGraphExec_t replay = nullptr;
  test::on_ranks(3, [&](ncclComm_t comm) {
    twins run{make, halfamp::nccl_ranks{comm}};
    const auto once = [&](const std::function<void()>& action) { test::once_for_stream(comm, action); };
    run.run_until(1);
    run.backward(1);
    once([] { test::simulated ? void(cudasim::take_counters()) : void(); });
    run.set_lr(0.25);
    run.set_active(5, false);
    auto verdict = run.sharded_step();
    once([] {
      const auto counts = test::simulated ? cudasim::take_counters() : cudasim::Counters{};
      CHECK_EQ(counts.waits + counts.allocations, 0);
    });
    run.plain_step(verdict);

    once([] { test::check(cudaStreamBeginCapture(test::stream, cudaStreamCaptureModeRelaxed)); });
    CHECK_REFUSED("has to wait for the other ranks", halfamp::save_checkpoint("never", run.sharded));
    verdict = run.sharded_step();
    once([&] {
      cudaGraph_t graph = nullptr;
      test::check(cudaStreamEndCapture(test::stream, &graph));
      test::check(cudaGraphInstantiate(&replay, graph, 0));
      test::check(cudaGraphDestroy(graph));
    });
    const auto launch = [&] { test::check(cudaGraphLaunch(replay, test::stream)); };
    for (int step = 2; step < 6; ++step) {
      run.set_lr(0.1 / step);
      run.backward(step);
      once(launch);
      run.plain_step(verdict);
    }
    CHECK_SAME_STATE(run.state(), run.plain_state());

    run.sharded.set_lr(run.sharded.rank());
    once(launch);
    CHECK_EQ(verdict.get().rank, run.sharded.ranks() > 1 ? 1 : -1);
    once([&] { test::check(cudaGraphExecDestroy(replay)); });
  });
}

TEST_CASE("GPUs that differ refuse their first step, and skip a later one") {
  test::on_ranks(2, [](ncclComm_t comm) {
    twins run{make, halfamp::nccl_ranks{comm}};
    if (run.sharded.ranks() == 1) return;
    const bool is_odd = run.sharded.rank() == 1;
    run.sharded.set_active(4, !is_odd);
    CHECK_REFUSED("rank 1 has tensor 4, 't4'", run.sharded_step());
    run.sharded.set_active(4, true);
    run.run_until(1);
    const std::vector<double> before = run.coarse[2].weights.values();
    run.backward(1);
    run.sharded.set_active(4, !is_odd);
    const halfamp::verdict verdict = run.sharded_step().get();
    CHECK_UNARY(!verdict.finite && verdict.rank == 1 && verdict.first_nonfinite == -1);
    CHECK(run.coarse[2].weights.values() == before);
  });
}

TEST_CASE("GPUs write the checkpoint of one, and resume from it") {
  const test::folder folder;
  const char* shared = std::getenv("RANKS_FOLDER");
  const test::fs::path file = shared != nullptr ? test::fs::path{shared} / "run.safetensors" : folder.file;
  test::on_ranks(2, [&](ncclComm_t comm) {
    twins run{make, halfamp::nccl_ranks{comm}}, resumed{make, halfamp::nccl_ranks{comm}, -2};
    run.run_until(4);
    halfamp::save_checkpoint(file, run.sharded, run.scaler);
    halfamp::save_checkpoint(folder.path / "plain", run.plain, run.plain_scaler);
    CHECK(test::contents_of(file) == test::contents_of(folder.path / "plain"));
    halfamp::load_checkpoint(file, resumed.sharded, resumed.scaler);
    CHECK_SAME_STATE(resumed.state(), run.state());
  });
}
