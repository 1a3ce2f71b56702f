// The parts of a recorder that run where the memory is.
#pragma once

#include <halfamp/report/count_exponents.hpp>
#include <halfamp/report/run_report.hpp>
#include <halfamp/scaling/next_scale.hpp>
#include <halfamp/scaling/verdict.hpp>

namespace halfamp::detail {

/// A tensor is losing values to zero from this share on.
inline constexpr double notable_loss = 0.05;

struct watched_tensor {
  /// In the latest sample. 0 for one that it lacks, or that is not counted under its own index.
  std::uint64_t count;
  /// The bin of the smallest value of the format that it is judged by, or 0 if that has a float's range.
  int lowest_bin;
  tensor_history history;
};

inline int lowest_bin_of(dtype format) {
  const int smallest = range_of(format).smallest;
  return smallest < -126 ? 0 : exponent_counts::bin_of(smallest);
}

/// The scales that a rule allows.
struct scale_limits {
  double floor, ceiling;
  bool moves;
};

template <class Scale>
scale_limits limits_of(const scale_rule& rule) {
  return {rounded_to<Scale>(rule.min_scale), rounded_to<Scale>(rule.max_scale), rule.growth != 1 || rule.backoff != 1};
}

struct timeline_cursor {
  run_totals totals;
  /// The spans in use, and the steps of a full one.
  std::uint32_t spans = 0;
  std::int64_t span_steps = 1;
  /// The scaler's count of steps at the latest record.
  std::int64_t scaler_steps = -1;
  /// That record's verdict came from `unscale`.
  bool unscaled = false;

  /// The number of the next step to be recorded. A loaded state may hold any count, so the first has a limit.
  [[nodiscard]] HALFAMP_DETAIL_INLINE std::int64_t next_step(std::int64_t scaler_count) const {
    constexpr std::int64_t limit = std::int64_t{1} << 62;
    return totals.steps != 0 ? totals.first_step + totals.steps : scaler_count < limit ? scaler_count : limit;
  }
};

struct recorder_memory {
  timeline_cursor* cursor;
  step_span* spans;
  watched_tensor* tensors;
  exponent_counts* counts;
  /// Even.
  std::uint32_t span_capacity;
  std::uint32_t tensor_count;
  /// The rank whose verdicts name tensors, or -1 for all.
  int rank;
};

/// Extends a span by the one after it. Scales and norms are not negative, so their bits order them.
HALFAMP_DETAIL_INLINE step_span joined(step_span a, const step_span& b) {
  const bool has_norms = a.skipped_steps != a.steps;
  if (b.skipped_steps != b.steps) {
    if (!has_norms || opaque_bits(b.min_norm) < opaque_bits(a.min_norm)) a.min_norm = b.min_norm;
    if (opaque_bits(b.max_norm) > opaque_bits(a.max_norm)) a.max_norm = b.max_norm;
  }
  if (opaque_bits(b.min_scale) < opaque_bits(a.min_scale)) a.min_scale = b.min_scale;
  if (opaque_bits(b.max_scale) > opaque_bits(a.max_scale)) a.max_scale = b.max_scale;
  if (b.skipped_steps != 0) a.blamed = b.blamed;
  a.steps += b.steps;
  a.skipped_steps += b.skipped_steps;
  a.vetoed_steps += b.vetoed_steps;
  return a;
}

/// A host value that travels as a kernel's argument, in the place of a pointer into the executor's memory.
template <class T>
struct carried {
  T value;
  HALFAMP_DETAIL_INLINE const T* operator->() const { return &value; }
};

/// `State` leads to a scale_state and `Verdict` to a verdict. Each is a pointer, or `carried`.
template <class State, class Verdict>
struct record_step {
  recorder_memory memory;
  State state;
  Verdict outcome;
  scale_limits limits;

  HALFAMP_DETAIL_INLINE void operator()() const {
    run_totals& totals = memory.cursor->totals;
    const std::int64_t step = memory.cursor->next_step(state->steps);
    memory.cursor->scaler_steps = state->steps;
    if (totals.steps++ == 0) totals.first_step = step;
    totals.scale = convert<double>(state->scale);
    memory.cursor->unscaled = opaque_bits(outcome->factor) == to_bits(1.0) && opaque_bits(totals.scale) != to_bits(1.0);
    totals.min_scale = limits.moves ? limits.floor : totals.scale;
    totals.max_scale = limits.moves ? limits.ceiling : totals.scale;
    const bool is_here = memory.rank < 0 || memory.rank == outcome->rank;
    const std::int64_t index = is_here ? outcome->first_nonfinite : -1;
    // Once a scale has no finite inverse, every tensor fails. The blame stays with the one that brought it so low.
    if (outcome->finite || opaque_bits(totals.scale) >= to_bits(0x1p-127))
      totals.blamed = !outcome->finite && index >= 0 && index < memory.tensor_count ? index : -1;
    const std::int64_t vetoed = outcome->finite && outcome->vetoed ? 1 : 0;
    if (outcome->finite) {
      totals.skipping_since = -1;
      totals.vetoed_steps += vetoed;
      totals.vetoing_since = vetoed == 0 ? -1 : totals.vetoing_since < 0 ? step : totals.vetoing_since;
    } else {
      ++totals.skipped_steps;
      if (totals.skipping_since < 0) totals.skipping_since = step;
    }
    if (totals.blamed >= 0) {
      tensor_history& history = memory.tensors[totals.blamed].history;
      if (history.blamed_steps++ == 0) history.first_blamed = step;
      history.last_blamed = step;
    }
    const double norm = outcome->finite ? outcome->norm : 0;
    append({step, 1, outcome->finite ? 0 : 1, totals.scale, totals.scale, norm, norm, totals.blamed, vetoed});
  }

 private:
  HALFAMP_DETAIL_INLINE void append(const step_span& step) const {
    timeline_cursor& cursor = *memory.cursor;
    step_span* spans = memory.spans;
    if (cursor.spans != 0 && spans[cursor.spans - 1].steps < cursor.span_steps) {
      spans[cursor.spans - 1] = joined(spans[cursor.spans - 1], step);
      return;
    }
    if (cursor.spans == memory.span_capacity) {  // each time that the run has doubled in length
      cursor.spans /= 2;
      cursor.span_steps *= 2;
      for (std::size_t i = 0; i < cursor.spans; ++i) spans[i] = joined(spans[2 * i], spans[2 * i + 1]);
    }
    spans[cursor.spans++] = step;
  }
};

/// Zeros that rounding made cannot be told from true ones, such as a ReLU's, but they leave a trace: values pile up
/// on the smallest one of the format. About as many lie just below it, so that many of the zeros are taken as lost.
HALFAMP_DETAIL_INLINE double lost_share(const exponent_counts& counts, const watched_tensor& tensor) {
  constexpr std::uint64_t least_evidence = 4;
  if (tensor.lowest_bin == 0) return 0;
  std::uint64_t nonzero = 0, too_small = 0;
  for (int bin = 1; bin < exponent_counts::infinities; ++bin) {
    nonzero += counts.bins[bin];
    if (bin < tensor.lowest_bin - 1) too_small += counts.bins[bin];
  }
  if (nonzero == 0) return 1;
  const std::uint64_t zeros = tensor.count - nonzero, pile = counts.bins[tensor.lowest_bin];
  const std::uint64_t hidden = pile < least_evidence ? 0 : pile < zeros ? pile : zeros;
  return detail::div(static_cast<double>(too_small + hidden), static_cast<double>(nonzero + hidden));
}

/// Adds a sample to each tensor's history. It may come before or after its step's record.
template <class State>
struct record_sample {
  recorder_memory memory;
  State state;
  /// The host knows that the gradients have been unscaled, whether or not that is on record.
  bool known_unscaled = false;

  HALFAMP_DETAIL_INLINE void operator()(std::uint32_t index) const {
    run_totals& totals = memory.cursor->totals;
    const bool recorded = memory.cursor->scaler_steps == state->steps;
    const bool unscaled = known_unscaled || (recorded && memory.cursor->unscaled);
    const std::int64_t step = memory.cursor->next_step(state->steps) - (recorded ? 1 : 0);
    if (index == memory.tensor_count) {
      ++totals.samples;
      totals.sample_step = step;
      totals.sample_scale = unscaled ? 1 : convert<double>(state->scale);
      totals.sampled_unscaled = unscaled;
      return;
    }

    const exponent_counts& counts = memory.counts[index];
    tensor_history& history = memory.tensors[index].history;
    const auto follow = [step](std::int64_t& since, bool holds) { since = !holds ? -1 : since < 0 ? step : since; };
    const bool is_sampled = memory.tensors[index].count != 0;
    follow(history.nonfinite_since, counts.bins[exponent_counts::infinities] + counts.bins[exponent_counts::nans] != 0);
    if (history.nonfinite_since >= 0) return;
    if (is_sampled) ++history.finite_samples;
    history.lost_share = is_sampled && !unscaled ? lost_share(counts, memory.tensors[index]) : 0;
    follow(history.losing_since, history.lost_share >= notable_loss);
    follow(history.zeros_since, is_sampled && counts.peak == 0);
  }
};

/// The same for some tensors, whose counts travel with it: they may have changed since the last sample, and a captured
/// graph must keep its own.
template <class State>
struct record_counted_sample {
  static constexpr std::uint32_t most_tensors = 256;

  record_sample<State> action;
  std::uint32_t first;
  std::uint64_t counts[most_tensors];

  HALFAMP_DETAIL_INLINE void operator()(std::uint32_t index) const {
    if (first + index < action.memory.tensor_count) action.memory.tensors[first + index].count = counts[index];
    action(first + index);
  }
};

}  // namespace halfamp::detail
