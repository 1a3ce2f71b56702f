// Launches functors on one device.
#pragma once

#include <halfamp/cuda/kernels.cuh>
#include <halfamp/cuda/memory.cuh>
#include <halfamp/cuda/reach.cuh>

namespace halfamp::detail {

class cuda_engine final : public cuda_memory {
 public:
  explicit cuda_engine(cudaStream_t stream) : cuda_memory(stream), reach_(device) {
    int sm_count = 0;
    check_cuda(cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, device), "cudaDeviceGetAttribute");
    max_blocks_ = static_cast<unsigned>(sm_count * blocks_per_sm);
    scratch_ = allocate((2 + max_blocks_) * max_partial_bytes);
    add_slots(1024);
    zero(scratch_.get(), sizeof(unsigned));
  }

  void require_reachable(const void* data, std::size_t bytes, const auto& describe) {
    const call_scope call{*this};
    reach_.require(data, bytes, describe);
  }

  void require_reachable(const tensor_list& tensors) {
    const call_scope call{*this};
    reach_.require(access::inside(tensors));
  }

  template <class Action>
  void once(const Action& action) {
    launch(once_kernel<Action>, 1, 1, action);
  }

  template <class Action>
  void each(std::uint32_t count, const Action& action) {
    if (count != 0) launch(each_kernel<Action>, (count - 1) / each_threads + 1, each_threads, count, action);
  }

  template <class Row, std::size_t Extent, class Make, class Finish>
  void reduce(std::span<const Row, Extent> rows, const Make& make, const Finish& finish) {
    using partial = typename decltype(make())::partial;
    static_assert(sizeof(partial) <= max_partial_bytes);
    for_each_table<Make>(rows, [&]<class Table>(const Table& table, bool first, bool last) {
      const meeting<partial> place{reinterpret_cast<unsigned*>(scratch_.get()),
                                   reinterpret_cast<partial*>(scratch_.get() + max_partial_bytes), first, last};
      launch(reduce_kernel<Table, Make, Finish, partial>, blocks_for(table.tiles), block_threads, table, make, finish,
             place);
    });
  }

  template <class Row, std::size_t Extent, class Make>
  void map(std::span<const Row, Extent> rows, const Make& make) {
    for_each_table<Make>(rows, [&]<class Table>(const Table& table, bool, bool) {
      if (table.tiles != 0) launch(map_kernel<Table, Make>, blocks_for(table.tiles), block_threads, table, make);
    });
  }

 private:
  /// No rows make one empty table, since a reduction still has a result to write.
  template <class Make, class Row, std::size_t Extent, class Use>
  static void for_each_table(std::span<const Row, Extent> rows, const Use& use) {
    constexpr int capacity = Extent < rows_per_launch ? static_cast<int>(Extent) : rows_per_launch;
    std::size_t done = 0;
    do {
      const auto some = rows.subspan(done, std::min<std::size_t>(capacity, rows.size() - done));
      use(make_tile_table<std::invoke_result_t<Make>, capacity>(some), done == 0, done + some.size() == rows.size());
      done += some.size();
    } while (done < rows.size());
  }

  [[nodiscard]] unsigned blocks_for(std::uint64_t tiles) const {
    return static_cast<unsigned>(std::clamp<std::uint64_t>(tiles, 1, max_blocks_));
  }

  reach_checker reach_;
  unsigned max_blocks_ = 0;
  /// A reduction's `meeting`.
  std::shared_ptr<std::byte> scratch_;
};

}  // namespace halfamp::detail
