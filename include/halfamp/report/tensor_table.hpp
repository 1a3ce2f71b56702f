// The page's table of tensors: each one's histogram against the formats' ranges, worst first.
#pragma once

#include <halfamp/report/diagnosis.hpp>
#include <halfamp/report/markup.hpp>

#include <tuple>

namespace halfamp::detail {

class tensor_table {
 public:
  tensor_table(const run_report& report, const diagnosis& found) : report_(report), order_(report.tensors.size()) {
    std::vector<std::tuple<bool, bool, double, std::int64_t, double>> badness;
    for (const tensor_report& tensor : report.tensors) {
      const exponent_histogram& histogram = tensor.histogram;
      badness.emplace_back(std::cmp_equal(badness.size(), found.tensor), histogram.nans + histogram.infinities != 0,
                           loss_rank(tensor), tensor.history.blamed_steps, share_outside(tensor));
      widen_axis(histogram);
    }
    std::iota(order_.begin(), order_.end(), std::size_t{0});
    std::sort(order_.begin(), order_.end(),
              [&](std::size_t a, std::size_t b) { return badness[a] != badness[b] ? badness[a] > badness[b] : a < b; });
  }

  /// Rows past the first few are folded away, and the browser lays them out only when they are opened.
  [[nodiscard]] std::string draw() const {
    std::string html = concat("<div class=\"row head\"><div>Tensor</div><div>Finding</div>", legend(),
                              "<div>Zeros</div><div>Safe loss scales</div></div>\n");
    for (std::size_t i = 0; i < order_.size(); ++i) {
      if (i == open_rows)
        html +=
            concat("<details><summary>", counted_text(order_.size() - i, "more tensor"), ", none worse</summary>\n");
      html += row(order_[i]);
    }
    return html + (order_.size() > open_rows ? "</details>\n" : "");
  }

 private:
  static constexpr std::size_t open_rows = 25;
  static constexpr int width = 480, row_height = 34;
  /// The share of its smallest values that a safe scale may give up.
  static constexpr double tolerance = 0.01;

  /// Wide gradients are shown against float16, which is the format that a loss scale is for.
  static dtype compared_format(const tensor_report& tensor) {
    return size_of(tensor.format) > 2 ? dtype::float16 : tensor.format;
  }

  /// Outside the format's normal values.
  static double share_outside(const tensor_report& tensor) {
    const dtype format = compared_format(tensor);
    const format_range range = range_of(format);
    return tensor.histogram.overflow_share(format) +
           tensor.histogram.flushed_share(format, std::ldexp(1.0, range.smallest - 1 - range.smallest_normal));
  }

  /// Takes in all but the smallest few values, which the first bar gathers.
  void widen_axis(const exponent_histogram& histogram) {
    const std::optional<int> lowest = histogram.lowest_exponent(tolerance);
    if (!lowest) return;
    x_.low = std::min(x_.low, *lowest - 1.0);
    x_.high = std::max(x_.high, std::min(std::ilogb(histogram.max_abs), histogram.max_exponent) + 2.0);
  }

  [[nodiscard]] std::string range_boxes(dtype format, double top, double bottom, std::string_view style) const {
    const format_range range = range_of(format);
    const double normal = x_(range.smallest_normal);
    return svg_path(concat(style, " faint"), svg_box(x_(range.smallest), top, normal, bottom)) +
           svg_path(style, svg_box(normal, top, x_(std::log2(range.largest)), bottom));
  }

  [[nodiscard]] std::string legend() const {
    std::string content;
    double top = 0;
    for (const dtype format : {dtype::bfloat16, dtype::float16, dtype::float8_e5m2, dtype::float8_e4m3}) {
      content += range_boxes(format, top, top + 13, "range") + svg_text("middle", x_(1), top + 10, name_of(format));
      top += 15;
    }
    const auto stride = static_cast<int>(tick_step(static_cast<std::int64_t>(x_.high - x_.low), 9));
    for (int exponent = static_cast<int>(std::ceil(x_.low / stride)) * stride; exponent < x_.high; exponent += stride)
      content += svg_text("middle", x_(exponent), top + 11, exponent == 0 ? "1" : concat("2^", exponent));
    return svg(width, 75, "The ranges of the formats", content);
  }

  [[nodiscard]] std::string chart(const tensor_report& tensor) const {
    const exponent_histogram& histogram = tensor.histogram;
    const int first = static_cast<int>(x_.low);
    std::vector<double> bars(static_cast<std::size_t>(x_.high - x_.low));
    for (int exponent = histogram.min_exponent; exponent < x_.high; ++exponent)
      bars[static_cast<std::size_t>(std::max(exponent - first, 0))] += static_cast<double>(histogram.at(exponent));
    const double tallest = *std::max_element(bars.begin(), bars.end());

    const format_range range = range_of(compared_format(tensor));
    std::string inside, outside, edges;
    for (std::size_t i = 0; i < bars.size(); ++i) {
      if (bars[i] == 0) continue;
      const int exponent = first + static_cast<int>(i);
      const double tall = std::max(1.5, bars[i] / tallest * (row_height - 3));
      const bool fits = exponent >= range.smallest && exponent <= std::ilogb(range.largest);
      (fits ? inside : outside) += svg_box(x_(exponent), row_height - tall, x_(exponent + 0.85), row_height);
    }
    for (const format_range fp8 : {range_of(dtype::float8_e4m3), range_of(dtype::float8_e5m2)})
      for (const double edge : {static_cast<double>(fp8.smallest), std::log2(fp8.largest)})
        edges += concat('M', pixels(x_(edge)), " 0v", row_height);
    return svg(width, row_height, "Histogram",
               range_boxes(compared_format(tensor), 0, row_height, "band") + svg_path("edge", edges) +
                   svg_path("bars", inside) + svg_path("skipped", outside));
  }

  [[nodiscard]] static std::string fit_text(const tensor_report& tensor) {
    const dtype format = compared_format(tensor);
    const double over = tensor.histogram.overflow_share(format), flushed = tensor.histogram.flushed_share(format);
    if (over > 0) return concat(percent_text(over), " would overflow ", name_of(format));
    if (flushed >= tolerance) return concat(percent_text(flushed), " would be zero in ", name_of(format));
    const double subnormal = share_outside(tensor);
    if (subnormal >= tolerance) return concat(percent_text(subnormal), " subnormal in ", name_of(format));
    return concat("fits ", name_of(format));
  }

  [[nodiscard]] static std::string finding(const tensor_report& tensor) {
    const exponent_histogram& histogram = tensor.histogram;
    const tensor_history& history = tensor.history;
    std::string html;
    if (histogram.nans + histogram.infinities != 0) {
      html = concat("<b>", histogram.nans, " NaN, ", histogram.infinities, " infinite</b>, since step ",
                    history.nonfinite_since);
    } else if (history.losing_since >= 0) {
      html = is_all_zeros(tensor) ? concat("<b>all zeros</b>, since step ", zeros_since(tensor))
                                  : concat("<b>", percent_text(history.lost_share), " lost to zero</b>, since step ",
                                           history.losing_since);
    } else if (histogram.nonzero() != 0) {
      html = fit_text(tensor);
    }
    if (history.blamed_steps == 0) return html;
    return concat(html, "<small>first to fail in ", counted_text(history.blamed_steps, "skip"), ", ",
                  history.blamed_steps == 1 ? "at step " : concat("steps ", history.first_blamed, " to "),
                  history.last_blamed, "</small>");
  }

  [[nodiscard]] std::string safe_scales(const tensor_report& tensor) const {
    const exponent_histogram& histogram = tensor.histogram;
    if (histogram.nonzero() == 0 || histogram.nans + histogram.infinities != 0) return "unknown";
    const auto range = histogram.safe_scales(compared_format(tensor), tolerance);
    if (!range) return "none";
    // What is lost already is missing from the histogram, so the low end is not known.
    const double scale = report_.totals.sample_scale;
    const bool hides = tensor.history.losing_since >= 0 && range->low <= 1;
    return concat(hides ? "up" : scale_text(range->low * scale), " to ", scale_text(range->high * scale));
  }

  [[nodiscard]] std::string row(std::size_t index) const {
    const tensor_report& tensor = report_.tensors[index];
    const auto all = static_cast<double>(tensor.histogram.count());
    return concat(
        "<div class=\"row\"><div><bdi>", tensor.name.empty() ? concat("tensor ", index) : html_text(tensor.name),
        "</bdi><small>", tensor.count, ' ', name_of(tensor.type), "</small></div><div>", finding(tensor), "</div>",
        chart(tensor), "<div>", all == 0 ? "" : percent_text(static_cast<double>(tensor.histogram.zeros) / all),
        "</div><div>", safe_scales(tensor), "</div></div>\n");
  }

  const run_report& report_;
  std::vector<std::size_t> order_;
  /// Exponents. It always shows all of float16.
  chart_axis x_{-34, 20, 14, width - 14};
};

}  // namespace halfamp::detail
