// Runs functors on OpenMP threads. The rows are cut into fixed chunks whose results are combined in order, so the
// number of threads never changes a bit.
#pragma once

#include <halfamp/core/memory_space.hpp>
#include <halfamp/core/tensor_list.hpp>
#include <halfamp/cpu/float_mode.hpp>
#include <halfamp/cpu/kernel.hpp>

#include <algorithm>
#include <new>
#include <span>

namespace halfamp::detail {

class cpu_engine final : public memory_space {
 public:
  cpu_engine(int thread_count, instruction_set chosen) : threads(thread_count), set(chosen) {}

  const int threads;
  const instruction_set set;

  std::shared_ptr<std::byte> allocate(std::size_t bytes) override {
    static constexpr std::align_val_t alignment{256};
    return {static_cast<std::byte*>(::operator new(bytes, alignment)),
            [](std::byte* block) { ::operator delete(block, alignment); }};
  }

  /// Allocators start large blocks at one place in a page, where they would compete for the same cache sets.
  [[nodiscard]] bool wants_stagger() const override { return true; }

  void read(void* host, const void* from, std::size_t bytes) override { std::memcpy(host, from, bytes); }
  void write(void* to, const void* host, std::size_t bytes) override { std::memcpy(to, host, bytes); }
  void zero(void* to, std::size_t bytes) override { std::memset(to, 0, bytes); }
  bool capturing() override { return false; }
  void require_reachable(const void*, std::size_t, const auto&) {}
  void require_reachable(const tensor_list&) {}

  template <class Action>
  void once(const Action& action) {
    const default_float_mode mode;
    call_apart(action);
  }

  template <class Action>
  void each(std::uint32_t count, const Action& action) {
    once([&] {
      for (std::uint32_t i = 0; i < count; ++i) action(i);
    });
  }

  template <class Row, std::size_t Extent, class Make, class Finish>
  void reduce(std::span<const Row, Extent> rows, const Make& make, const Finish& finish) {
    once([&] { finish(total_of(std::span<const Row>{rows}, make())); });
  }

  template <class Row, std::size_t Extent, class Make>
  void map(std::span<const Row, Extent> rows, const Make& make) {
    reduce(rows, make, [](no_result) {});
  }

 private:
  /// Long enough for the hardware's prefetcher, and short enough to share a small model among threads.
  static constexpr std::uint64_t chunk_elements = 1 << 17;

  /// A call that is not inlined, so that none of its arithmetic moves ahead of a change of floating-point mode.
  template <class Action>
  __attribute__((noinline)) static void call_apart(const Action& action) {
    action();
  }

  template <class Functor>
  typename Functor::partial total_of(std::span<const row_for<Functor>> rows, const Functor& functor) {
    using partial = typename Functor::partial;
    if (rows.empty() || is_idle(functor)) return {};
    const cpu_kernel<Functor>* kernels = kernels_for<Functor>(set);
    const std::size_t chunks = (next_start(rows.back()) + chunk_elements - 1) / chunk_elements;
    if (chunks == 1) return run_chunk(rows, 0, functor, kernels);

    if (partials_.size() < chunks * sizeof(partial)) partials_.resize(chunks * sizeof(partial));
#ifdef _OPENMP
#pragma omp parallel num_threads(threads) if (threads > 1)
#endif
    {
      const default_float_mode mode;
#ifdef _OPENMP
#pragma omp for schedule(guided) nowait
#endif
      for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
        const partial result = run_chunk(rows, chunk, functor, kernels);
        std::memcpy(&partials_[chunk * sizeof result], &result, sizeof result);
      }
    }

    partial total{};
    for (std::size_t chunk = 0; chunk < chunks; ++chunk) {
      partial result;
      std::memcpy(&result, &partials_[chunk * sizeof result], sizeof result);
      total.merge(result);
    }
    return total;
  }

  template <class Functor>
  static typename Functor::partial run_chunk(std::span<const row_for<Functor>> rows, std::size_t chunk,
                                             const Functor& functor, const cpu_kernel<Functor>* kernels) {
    const std::uint64_t begin = chunk * chunk_elements, end = begin + chunk_elements;
    typename Functor::partial total{};
    auto at = std::partition_point(rows.begin(), rows.end(), [&](const auto& r) { return r.start + r.count <= begin; });
    for (; at != rows.end() && at->start < end; ++at) {
      const std::uint64_t first = std::max(begin, at->start) - at->start;
      kernels[at->kind](functor, *at, first, std::min(at->count, end - at->start) - first, total);
    }
    return total;
  }

  std::vector<std::byte> partials_;
};

}  // namespace halfamp::detail
