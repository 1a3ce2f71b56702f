// Ends the step of many delayed scalers on many ranks, with one amax for each.
#pragma once

#include <halfamp/fp8/update_all.hpp>
#include <halfamp/scaling/rank_record.hpp>

namespace halfamp {
namespace detail {

/// An amax as it travels. A collective that fails on a stream may leave zeros in its place, or in a part of it.
struct shared_amax {
  std::uint32_t bits, inverted;

  [[nodiscard]] HALFAMP_DETAIL_INLINE bool arrived() const { return bits == ~inverted; }
};

/// This rank's amaxes, and then those of each rank.
struct amax_table {
  shared_amax* mine;
  std::size_t scalers, ranks;

  [[nodiscard]] HALFAMP_DETAIL_INLINE shared_amax* of_rank(std::size_t rank) const {
    return mine + (1 + rank) * scalers;
  }
};

struct offer_amax {
  amax_table table;

  HALFAMP_DETAIL_INLINE void operator()(const delayed_memory& scaler, std::size_t index) const {
    table.mine[index] = {scaler.step.bits, ~scaler.step.bits};
    for (std::size_t rank = 0; rank < table.ranks; ++rank) table.of_rank(rank)[index] = {};
  }
};

/// A kernel cannot refuse, so an amax that is missing counts as a NaN.
struct update_together {
  amax_table table;

  HALFAMP_DETAIL_INLINE void operator()(delayed_memory& scaler, std::size_t index) const {
    amax_bits largest = scaler.step;
    for (std::size_t rank = 0; rank < table.ranks; ++rank) {
      const shared_amax theirs = table.of_rank(rank)[index];
      largest.merge({theirs.arrived() ? theirs.bits : encoding<dtype::float32>::magnitude_mask});
    }
    scaler.step = largest;
    scaler.update();
  }
};

template <gathers_on_host Reducer>
void gather_amaxes_on_host(memory_space& space, Reducer& reducer, const amax_table& table) {
  std::vector<shared_amax> copy((1 + table.ranks) * table.scalers);
  const std::size_t bytes = table.scalers * sizeof(shared_amax);
  space.read(copy.data(), table.mine, bytes);
  reducer.all_gather(static_cast<const void*>(copy.data()), static_cast<void*>(copy.data() + table.scalers), bytes);
  space.resume();
  if (const auto lost = std::ranges::find(copy, false, &shared_amax::arrived); lost != copy.end())
    fail("the reducer's all_gather returned without the amaxes of rank ",
         static_cast<std::size_t>(lost - copy.begin()) / table.scalers - 1,
         ": it must put every rank's bytes into `all`, or throw, and all ranks must give the same scalers");
  space.write(table.of_rank(0), copy.data() + table.scalers, table.ranks * bytes);
}

}  // namespace detail

/// `update_all` with the largest amax of any rank for each scaler, in one collective. Every rank calls it with the same
/// scalers in the same order. It waits only if the reducer gathers on the host, and ignores the reducer's layout. If
/// the collective throws, nothing has changed.
template <executor Executor, reducer_for<Executor> Reducer, class... Scalers>
void update_all_across(const Executor& exec, Reducer&& reducer, Scalers&&... scalers) {
  constexpr bool on_stream = detail::gathers_on_stream<Reducer, Executor>;
  auto& engine = detail::engine_of(exec);
  const detail::call_scope call{engine};
  const auto all = detail::memory_of_all(engine, scalers...);
  const auto ranks = static_cast<std::size_t>(detail::checked_ranks(reducer.ranks()));
  if constexpr (on_stream) detail::require_same_device(reducer, exec.device());
  if (!on_stream && engine.capturing())
    detail::fail(
        "this reducer works on the host, so a graph cannot capture it: use one that takes the stream, such as ",
        "nccl_reducer, or update outside the capture");
  if (all.empty()) return;

  const std::size_t bytes = all.size() * sizeof(detail::shared_amax);
  const detail::amax_table table{reinterpret_cast<detail::shared_amax*>(engine.exchange_memory((1 + ranks) * bytes)),
                                 all.size(), ranks};
  detail::for_all(engine, all, detail::offer_amax{table});
  if constexpr (on_stream) {
    reducer.all_gather(static_cast<const void*>(table.mine), static_cast<void*>(table.of_rank(0)), bytes,
                       engine.stream());
    engine.resume();
  } else {
    detail::gather_amaxes_on_host(engine, reducer, table);
  }
  detail::for_all(engine, all, detail::update_together{table});
}

}  // namespace halfamp
