// A run's report as JSON lines, for other tools.
#pragma once

#include <halfamp/report/diagnosis.hpp>

namespace halfamp {
namespace detail {

/// One object, written field by field.
class json_line {
 public:
  explicit json_line(std::string_view type) : text_(concat("{\"type\":", json_string(type))) {}

  json_line& raw(std::string_view name, std::string_view json) {
    text_ += concat(",\"", name, "\":", json);
    return *this;
  }

  json_line& text(std::string_view name, std::string_view value) { return raw(name, json_string(value)); }
  json_line& count(std::string_view name, std::integral auto value) { return raw(name, concat(value)); }
  /// A step or an index, where -1 means none.
  json_line& place(std::string_view name, std::int64_t value) { return raw(name, value < 0 ? "null" : concat(value)); }

  json_line& number(std::string_view name, double value, bool known = true) {
    return raw(name, known && is_finite(value) ? concat(value) : "null");
  }

  [[nodiscard]] std::string object() const { return text_ + '}'; }
  [[nodiscard]] std::string end() const { return object() + '\n'; }

 private:
  std::string text_;
};

inline std::string json_of(const weight_report& weight, std::size_t index) {
  return json_line{"weight"}
      .count("index", index)
      .text("name", weight.name)
      .text("dtype", name_of(weight.type))
      .count("count", weight.count)
      .count("nans", weight.nans)
      .count("infinities", weight.infinities)
      .object();
}

/// Weights are a field and not lines of their own, so that a reader which knows only four types of line goes on
/// working.
inline std::string json_of(const run_report& report) {
  const run_totals& run = report.totals;
  json_line line{"run"};
  line.count("version", 1)
      .count("first_step", run.first_step)
      .count("steps", run.steps)
      .count("skipped_steps", run.skipped_steps)
      .place("skipping_since", run.skipping_since)
      .number("scale", run.scale, run.steps != 0)
      .count("samples", run.samples)
      .place("sample_step", run.sample_step)
      .number("sample_scale", run.sample_scale, run.samples != 0);
  if (run.vetoed_steps != 0) line.count("vetoed_steps", run.vetoed_steps).place("vetoing_since", run.vetoing_since);
  if (report.weights.empty()) return line.end();
  std::string weights;
  for (const std::size_t index : bad_weights(report))
    weights += concat(weights.empty() ? "" : ",", json_of(report.weights[index], index));
  return line.raw("bad_weights", concat('[', weights, ']')).end();
}

inline std::string json_of(const diagnosis& found) {
  json_line line{"diagnosis"};
  line.text("kind", name_of(found.kind))
      .place("tensor", found.tensor)
      .place("since", found.since)
      .text("text", found.text);
  if (found.weight >= 0) line.count("weight", found.weight);
  return line.end();
}

inline std::string json_of(const step_span& span) {
  json_line line{"span"};
  line.count("first_step", span.first_step)
      .count("steps", span.steps)
      .count("skipped_steps", span.skipped_steps)
      .number("min_scale", span.min_scale)
      .number("max_scale", span.max_scale)
      .number("min_norm", span.min_norm, span.skipped_steps != span.steps)
      .number("max_norm", span.max_norm, span.skipped_steps != span.steps)
      .place("blamed", span.blamed);
  if (span.vetoed_steps != 0) line.count("vetoed_steps", span.vetoed_steps);
  return line.end();
}

inline std::string json_of(const tensor_report& tensor, std::size_t index) {
  const exponent_histogram& histogram = tensor.histogram;
  std::string exponents;
  for (int exponent = histogram.min_exponent; exponent <= histogram.max_exponent; ++exponent)
    if (histogram.at(exponent) != 0)
      exponents += concat(exponents.empty() ? "[" : ",[", exponent, ',', histogram.at(exponent), ']');
  return json_line{"tensor"}
      .count("index", index)
      .text("name", tensor.name)
      .text("dtype", name_of(tensor.type))
      .count("count", tensor.count)
      .count("blamed_steps", tensor.history.blamed_steps)
      .place("first_blamed", tensor.history.first_blamed)
      .place("last_blamed", tensor.history.last_blamed)
      .place("nonfinite_since", tensor.history.nonfinite_since)
      .place("losing_since", tensor.history.losing_since)
      .number("lost_share", tensor.history.lost_share)
      .count("zeros", histogram.zeros)
      .count("nans", histogram.nans)
      .count("infinities", histogram.infinities)
      .number("max_abs", histogram.max_abs)
      .raw("exponents", concat('[', exponents, ']'))
      .end();
}

}  // namespace detail

/// One object a line, in UTF-8: the run with the format's version, its diagnosis, each span, and each tensor.
/// docs/trouble.md lists the fields.
[[nodiscard]] inline std::string to_json_lines(const run_report& report) {
  std::string lines = detail::json_of(report) + detail::json_of(diagnose(report));
  for (const step_span& span : report.timeline) lines += detail::json_of(span);
  for (std::size_t i = 0; i < report.tensors.size(); ++i) lines += detail::json_of(report.tensors[i], i);
  return lines;
}

}  // namespace halfamp
