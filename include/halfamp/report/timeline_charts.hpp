// The page's charts of the scale and the norm over a run.
#pragma once

#include <halfamp/report/markup.hpp>

namespace halfamp::detail {

/// One quantity of the spans, on a logarithmic axis.
class timeline_chart {
 public:
  using bound = double step_span::*;

  /// `least` and `most` are a span's bounds. The ticks are powers of `base`.
  timeline_chart(const run_report& report, bound least, bound most, double base)
      : spans_(report.timeline), least_(least), most_(most), base_(base), first_step_(report.totals.first_step) {
    steps_ = std::max<std::int64_t>(report.totals.steps, 1);
    x_ = {0, static_cast<double>(steps_), left, right};
    std::optional<double> low, high;
    for (const step_span& span : spans_)
      for (const double value : {span.*least, span.*most}) {
        if (!is_drawable(value)) continue;
        low = std::min(low.value_or(log_of(value)), log_of(value));
        high = std::max(high.value_or(log_of(value)), log_of(value));
      }
    y_ = {std::floor(low.value_or(0) - 0.01), std::ceil(high.value_or(0) + 0.01), bottom, top};
  }

  [[nodiscard]] std::string draw(std::string_view label) const {
    return svg(
        width, height, label,
        grid() + svg_path("vetoed", marks(true)) + svg_path("skipped", marks(false)) + svg_path("series", series()));
  }

 private:
  static constexpr int width = 560, height = 170;
  static constexpr double left = 50, right = width - 22, top = 14, bottom = height - 22;

  static bool is_drawable(double value) { return is_within(value, 0x1p-1022, largest_double); }
  [[nodiscard]] double log_of(double value) const { return std::log2(value) / std::log2(base_); }
  [[nodiscard]] double x_of(std::int64_t step) const { return x_(static_cast<double>(step - first_step_)); }

  [[nodiscard]] std::string grid() const {
    std::string lines, labels;
    const auto rise = static_cast<int>(tick_step(static_cast<std::int64_t>(y_.high - y_.low), 6));
    for (int power = static_cast<int>(std::ceil(y_.low / rise)) * rise; power <= y_.high; power += rise) {
      lines += concat('M', left, ' ', pixels(y_(power)), 'H', right);
      const std::string label =
          base_ == 2 ? concat("2^", power) : formatted(std::pow(base_, power), std::chars_format::general, 4);
      labels += svg_text("end", left - 6, y_(power) + 4, label);
    }
    const std::int64_t stride = tick_step(steps_, 6);
    for (std::int64_t step = (first_step_ + stride - 1) / stride * stride; step - first_step_ <= steps_;
         step += stride) {
      lines += concat('M', pixels(x_of(step)), ' ', top, 'V', bottom + 3);
      labels += svg_text("middle", x_of(step), bottom + 16, concat(step));
    }
    return svg_path("grid", lines) + labels;
  }

  /// A tick above the chart for each span with a skipped step, which grows with their share of the span. That of the
  /// vetoed steps lies behind it, and is taller by their share.
  [[nodiscard]] std::string marks(bool of_vetoes) const {
    std::string path;
    for (const step_span& span : spans_) {
      const double from = x_of(span.first_step), to = std::max(x_of(span.first_step + span.steps), from + 1.5);
      if ((of_vetoes ? span.vetoed_steps : span.skipped_steps) == 0) continue;
      const std::int64_t marked = span.skipped_steps + (of_vetoes ? span.vetoed_steps : 0);
      const double share = static_cast<double>(marked) / static_cast<double>(span.steps);
      path += svg_box(from, (top - 6) * (1 - share), to, top - 3);
    }
    return path;
  }

  /// Each span is the box between its bounds, joined to the one before it.
  [[nodiscard]] std::string series() const {
    std::string path;
    bool joins = false;
    for (const step_span& span : spans_) {
      if (!is_drawable(span.*most_)) {
        joins = false;
        continue;
      }
      const double from = x_of(span.first_step), to = x_of(span.first_step + span.steps);
      const double upper = y_(log_of(span.*most_));
      const double lower = is_drawable(span.*least_) ? y_(log_of(span.*least_)) : bottom;
      if (joins) path += concat('V', pixels(upper));
      path += concat(svg_box(from, upper, to, lower), 'M', pixels(to), ' ', pixels(lower));
      joins = true;
    }
    return path;
  }

  const std::vector<step_span>& spans_;
  bound least_;
  bound most_;
  double base_;
  std::int64_t first_step_;
  std::int64_t steps_;
  chart_axis x_, y_;
};

}  // namespace halfamp::detail
