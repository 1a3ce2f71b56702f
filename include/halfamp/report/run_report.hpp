// What a recorder has seen, as plain host values.
#pragma once

#include <halfamp/core/scale_rule.hpp>
#include <halfamp/report/exponent_histogram.hpp>

#include <string>
#include <vector>

namespace halfamp {

/// Steps in a row. A skipped step is one whose verdict was not finite. A vetoed one does not count as skipped.
struct step_span {
  std::int64_t first_step = 0;
  std::int64_t steps = 0;
  std::int64_t skipped_steps = 0;
  double min_scale = 0;
  double max_scale = 0;
  /// Over the steps that were not skipped, or 0 if all were.
  double min_norm = 0;
  double max_norm = 0;
  /// The tensor that the last skipped step's verdict named, or -1.
  std::int64_t blamed = -1;
  std::int64_t vetoed_steps = 0;
};

/// One tensor's troubles. A step that never came is -1.
struct tensor_history {
  /// The steps whose verdict named it as the first tensor that was not finite.
  std::int64_t blamed_steps = 0;
  std::int64_t first_blamed = -1;
  std::int64_t last_blamed = -1;
  /// The first of the samples, unbroken up to the latest, in which it held an infinity or a NaN.
  std::int64_t nonfinite_since = -1;
  /// The first of the samples, unbroken up to the latest finite one, in which it was losing values to zero.
  std::int64_t losing_since = -1;
  /// In the latest finite sample: about what share of the values that should not be zero are, or 1 if all are zero.
  double lost_share = 0;
  /// The samples in which it was finite.
  std::int64_t finite_samples = 0;
  /// The first of the samples, unbroken up to the latest finite one, in which it was all zeros.
  std::int64_t zeros_since = -1;
};

struct tensor_report {
  std::string name;
  dtype type = dtype::float32;
  /// The format that it is judged by: the recorder's option, or else `type`.
  dtype format = dtype::float32;
  std::size_t count = 0;
  tensor_history history = {};
  /// Of the scaled gradients in the latest sample. Empty if there was none, or the tensor was inactive.
  exponent_histogram histogram = {};
};

/// A weight as it was when the report was read.
struct weight_report {
  std::string name;
  dtype type = dtype::float32;
  std::size_t count = 0;
  std::uint64_t nans = 0;
  std::uint64_t infinities = 0;
  /// The infinities that it had when the recorder was given it, as a mask has.
  std::uint64_t given_infinities = 0;
};

/// A step that never came is -1.
struct run_totals {
  std::int64_t first_step = 0;
  std::int64_t steps = 0;
  std::int64_t skipped_steps = 0;
  /// The first of the skipped steps with which the run ends.
  std::int64_t skipping_since = -1;
  /// Of the latest step: its scale, the floor and ceiling of its rule, and the tensor that its verdict named.
  /// Under a rule that neither grows nor backs off, the floor and the ceiling are the scale.
  double scale = 0;
  double min_scale = 0;
  double max_scale = 0;
  std::int64_t blamed = -1;
  /// How many samples there were, and the latest one's step and scale.
  std::int64_t samples = 0;
  std::int64_t sample_step = -1;
  double sample_scale = 0;
  /// The latest sample followed the record of an `unscale`, so its scale is 1 and it cannot show what was lost to zero.
  bool sampled_unscaled = false;
  /// The finite steps that a check's veto ruled out, and the first of them since the last step that was applied.
  std::int64_t vetoed_steps = 0;
  std::int64_t vetoing_since = -1;
};

struct run_report {
  run_totals totals;
  /// The whole run in order: a span for each step of a short run, and for more and more steps of a long one.
  std::vector<step_span> timeline;
  /// One for each index in the list.
  std::vector<tensor_report> tensors;
  /// One for each index in the list of weights, if the recorder was given one.
  std::vector<weight_report> weights = {};
};

}  // namespace halfamp
