// A run's report as one web page.
#pragma once

#include <halfamp/report/tensor_table.hpp>
#include <halfamp/report/timeline_charts.hpp>

namespace halfamp {
namespace detail {

inline constexpr std::string_view page_head = R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=1000">
<style>
body { font: 13px/1.35 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 0 auto; padding: 16px 24px;
  max-width: 1200px; min-width: 940px; overflow-wrap: anywhere }
h1 { font-size: 20px; margin: 0 0 10px }
h2 { font-size: 14px; margin: 14px 0 4px }
h2 span, small, .note { color: #596577; font-weight: normal; font-size: 12px }
small { display: block }
.note { margin: 0 0 4px }
b, .mark { color: #c22f2f }
#diagnosis { font-size: 14px; margin: 0; padding: 9px 12px; border-left: 4px solid #c22f2f; background: #fdf0ee }
#diagnosis.healthy { border-color: #2c8a4b; background: #edf8f0 }
.charts { display: grid; grid-template-columns: 1fr 1fr; gap: 24px }
svg { display: block; width: 100% }
text { font-size: 11px; fill: #3c4757 }
.end { text-anchor: end }
.middle { text-anchor: middle }
.grid { stroke: #e3e7ed }
.series { fill: #2563b0; stroke: #2563b0; stroke-width: 1.2; stroke-linejoin: round }
.skipped { fill: #d43d3d }
.vetoed { color: #a86400; fill: #e39a1c }
.bars { fill: #2563b0 }
.range { fill: #bcd5f2 }
.band { fill: #deeaf8 }
.faint { opacity: 0.45 }
.edge { stroke: #9fb0c6; stroke-dasharray: 2 2 }
.row { display: grid; grid-template-columns: minmax(0, 19fr) minmax(0, 22fr) 42fr minmax(0, 6fr) minmax(0, 11fr);
  gap: 12px; align-items: center; padding: 3px 0; border-bottom: 1px solid #e3e7ed }
.row bdi { display: block; max-height: 5.4em; overflow-y: auto; white-space: pre-wrap }
.head { position: sticky; top: 0; background: #fff; font-weight: bold; align-items: end }
.head text { font-weight: normal }
summary { padding: 10px 0; cursor: pointer; color: #2563b0 }
</style>
)";

inline std::string timeline_section(const run_report& report) {
  const run_totals& run = report.totals;
  if (report.timeline.empty()) return "";
  const std::string vetoed =
      run.vetoed_steps == 0 ? "" : concat(" and <span class=\"vetoed\">", run.vetoed_steps, " vetoed</span>");
  return concat("<div class=\"charts\">\n<section><h2>Loss scale <span>by step, with <span class=\"mark\">",
                run.skipped_steps, " skipped</span>", vetoed, " of ", run.steps, " marked above</span></h2>\n",
                timeline_chart{report, &step_span::min_scale, &step_span::max_scale, 2}.draw("Loss scale by step"),
                "</section>\n<section><h2>Gradient norm <span>by step, unscaled and before clipping</span></h2>\n",
                timeline_chart{report, &step_span::min_norm, &step_span::max_norm, 10}.draw("Gradient norm by step"),
                "</section>\n</div>\n");
}

inline std::string weight_section(const run_report& report) {
  constexpr std::size_t most_shown = 25;
  if (report.weights.empty()) return "";
  const std::vector<std::size_t> bad = bad_weights(report);
  std::string html =
      concat("<section><h2>Weights <span>", bad.size(), " of ", report.weights.size(), " bad when the report was read",
             bad.size() > most_shown ? concat("; the first ", most_shown) : "", "</span></h2>\n");
  for (std::size_t i = 0; i < std::min(bad.size(), most_shown); ++i) {
    const weight_report& weight = report.weights[bad[i]];
    html += concat("<div class=\"row\"><div><bdi>",
                   weight.name.empty() ? concat("weight ", bad[i]) : html_text(weight.name), "</bdi><small>",
                   weight.count, ' ', name_of(weight.type), "</small></div><div><b>", weight.nans, " NaN, ",
                   weight.infinities, " infinite</b></div></div>\n");
  }
  return html + "</section>\n";
}

inline std::string tensor_section(const run_report& report, const diagnosis& found) {
  const run_totals& run = report.totals;
  const std::string sample =
      run.samples == 0 ? "no histograms were sampled"
                       : concat("as stored at step ", run.sample_step, ", at scale ", scale_text(run.sample_scale));
  return concat("<section><h2>Gradients <span>worst first; ", sample, "</span></h2>\n",
                "<p class=\"note\">A bar is one power of two. The pale part of a range is subnormal, and dashes mark ",
                "the ends of FP8. A safe scale overflows nothing and keeps 99% of the values.</p>\n",
                tensor_table{report, found}.draw(), "</section>\n");
}

}  // namespace detail

/// A page in UTF-8 that needs no other file and runs no script. The title and the tensors' names stay text.
[[nodiscard]] inline std::string to_html(const run_report& report, std::string_view title = "halfamp report") {
  const diagnosis found = diagnose(report);
  const bool healthy =
      found.kind == trouble::none && !detail::is_skipping(report.totals) && !detail::is_vetoing(report.totals);
  return detail::concat(detail::page_head, "<title>", detail::html_text(title), "</title>\n<h1>",
                        detail::html_text(title), "</h1>\n<p id=\"diagnosis\"", healthy ? " class=\"healthy\">" : ">",
                        detail::html_text(found.text), "</p>\n", detail::timeline_section(report),
                        detail::weight_section(report), detail::tensor_section(report, found), "</html>\n");
}

}  // namespace halfamp
