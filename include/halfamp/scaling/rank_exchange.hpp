// A check across ranks: measure here, gather every rank's record, and write one verdict.
#pragma once

#include <halfamp/core/executor.hpp>
#include <halfamp/scaling/passes.hpp>
#include <halfamp/scaling/rank_record.hpp>

namespace halfamp::detail {

/// Ends the pass over one part of a rank's list. The first part starts the record anew, and breaks the seals of
/// the `gathered` records behind it, so that those of an earlier check never pass for this one's.
template <class Scale>
struct write_record {
  rank_record* record;
  int gathered;
  const scaler_memory<Scale>* memory;
  rank_settings settings;
  check_limits limits;
  bool is_replicated;
  bool is_first;

  HALFAMP_DETAIL_INLINE void operator()(const summary& total) const {
    if (is_first) {
      *record = {{}, {}, settings, limits.is_flagged(), 0};
      for (int rank = 0; rank < gathered; ++rank) record[1 + rank].seal = 0;
    }
    record->settings.scale = convert_in_kernel<double>(memory->state.scale);
    (is_replicated ? record->replicated : record->sharded) = total;
    record->seal = record->checksum();
  }
};

template <class Scale>
struct conclude {
  write_verdict<Scale> write;
  rank_total all;

  HALFAMP_DETAIL_INLINE void operator()() const { write.decide(all.total, all.rank, all.is_flagged); }
};

/// A kernel cannot refuse, so ranks that disagree, or that lack a record, skip the step.
template <class Scale>
struct combine_and_conclude {
  write_verdict<Scale> write;
  const rank_record* records;
  int ranks;

  HALFAMP_DETAIL_INLINE void operator()() const {
    const rank_total all = combine_ranks(records, ranks);
    const int culprit = all.missing >= 0 ? all.missing : all.dissenter;
    if (culprit < 0) return write.decide(all.total, all.rank, all.is_flagged);
    write.publish({false, detail::bit_cast<double>(opaque(infinity_bits | infinity_bits >> 1)), -1, 0, culprit});
  }
};

/// A scaler's checks across ranks, and the host memory that they reuse.
class rank_exchange {
 public:
  /// Nothing that the caller can see changes before the collective has succeeded.
  template <executor Executor, class Scale, class Reducer>
  void judge(const Executor& exec, const tensor_list& tensors, const make_unscaling<Scale, measure>& make,
             const write_verdict<Scale>& write, Reducer& reducer) {
    judge_by(exec, write, reducer, [&](write_record<Scale> record) {
      const auto& list = access::inside(tensors);
      if (record.settings.layout == gradients::replicated || !list || !list->has_replicated)
        return engine_of(exec).reduce(rows_of(list), make, record);
      engine_of(exec).reduce(select(*list, false), make, record);
      record.is_replicated = true;
      record.is_first = false;
      engine_of(exec).reduce(select(*list, true), make, record);
    });
  }

  /// The same, where `measure(write_record)` has this rank's record written.
  template <executor Executor, class Scale, class Reducer, class Measure>
  void judge_by(const Executor& exec, const write_verdict<Scale>& write, Reducer& reducer, const Measure& measure) {
    constexpr bool on_stream = gathers_on_stream<Reducer, Executor>;
    auto& engine = engine_of(exec);
    const call_scope call{engine};
    const int ranks = checked_ranks(reducer.ranks());
    const rank_settings settings{0, write.inverse.divisor, write.limits.max_norm, write.limits.skip_above_norm,
                                 checked_layout(reducer.layout())};
    if (!on_stream && engine.capturing())
      fail("this reducer works on the host, so a graph cannot capture it: use one that takes the stream, such as ",
           "nccl_reducer, or check outside the capture");
    if constexpr (on_stream) require_same_device(reducer, exec.device());
    const int gathered = on_stream ? ranks : 0;
    auto* mine = reinterpret_cast<rank_record*>(
        engine.exchange_memory((1 + static_cast<std::size_t>(gathered)) * sizeof(rank_record)));

    measure(write_record<Scale>{mine, gathered, write.inverse.memory, settings, write.limits,
                                settings.layout == gradients::replicated, true});

    if constexpr (on_stream) {
      reducer.all_gather(static_cast<const void*>(mine), static_cast<void*>(mine + 1), sizeof *mine, engine.stream());
      engine.resume();
      engine.once(combine_and_conclude<Scale>{write, mine + 1, ranks});
    } else {
      rank_record copy{};
      engine.read(&copy, mine, sizeof copy);
      const rank_total all = gather_on_host(reducer, copy, on_host_);
      engine.resume();
      engine.once(conclude<Scale>{write, all});
    }
  }

 private:
  std::span<const row<1>> select(const list_contents& list, bool replicated) {
    rows_.clear();
    for (const row<1>& at : list.rows)
      if (list.entries[at.index].replicated == replicated) append_row(rows_, at);
    return rows_;
  }

  std::vector<row<1>> rows_;
  std::vector<rank_record> on_host_;
};

}  // namespace halfamp::detail
