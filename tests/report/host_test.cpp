// What needs no executor: a histogram's arithmetic, and the text, JSON and HTML of a report.
#include <halfamp/report/html.hpp>
#include <halfamp/report/json_lines.hpp>

#include "report/sample_report.hpp"
#include "support/refusal.hpp"
#include "support/values.hpp"

#include <fstream>
#include <sstream>

namespace {

using enum halfamp::dtype;

halfamp::exponent_histogram histogram_of(std::initializer_list<double> values) {
  halfamp::exponent_histogram histogram;
  for (const double value : values) {
    ++histogram.bins[std::ilogb(value) - histogram.min_exponent];
    histogram.max_abs = std::max(histogram.max_abs, value);
  }
  return histogram;
}

std::vector<double> ends_of(const std::optional<halfamp::scale_range>& range) {
  return range ? std::vector{range->low, range->high} : std::vector<double>{};
}

std::size_t occurrences(std::string_view text, std::string_view part) {
  std::size_t count = 0;
  for (std::size_t at = text.find(part); at != text.npos; at = text.find(part, at + 1)) ++count;
  return count;
}

}  // namespace

TEST_CASE("shares are exact at a format's ends") {
  const auto histogram = histogram_of({0x1.8p-26, 0x1.8p-25, 1, 448});
  CHECK_EQ(histogram.flushed_share(float16), 0.25);
  CHECK_EQ(histogram.flushed_share(float16, 2), 0);
  CHECK_EQ(histogram.flushed_share(float8_e4m3), 0.5);
  CHECK_EQ(histogram.flushed_share(float16, 1e-30), 1);
  CHECK_EQ(histogram.flushed_share(bfloat16), 0);
  CHECK_EQ(histogram.overflow_share(float8_e4m3), 0);
  CHECK_EQ(histogram.overflow_share(float8_e4m3, 1.001), 0.25);
  CHECK_EQ(histogram.overflow_share(float8_e5m2, 128), 0);
  CHECK_EQ(histogram.overflow_share(float16, 1e30), 1);
  CHECK_EQ(histogram_of({}).flushed_share(float16) + histogram_of({}).overflow_share(float16), 0);
  CHECK_REFUSED("the scale is 0", histogram.flushed_share(float16, 0));
  CHECK_REFUSED("the scale is nan", histogram.overflow_share(float16, test::nan));
}

TEST_CASE("safe scales end where a value leaves the format") {
  const auto histogram = histogram_of({0x1p-30, 0x1p-4, 1, 1.875});
  CHECK_EQ(ends_of(histogram.safe_scales(float16)), std::vector<double>{64, 32768});
  CHECK_EQ(ends_of(histogram.safe_scales(float8_e4m3)), std::vector<double>{});
  CHECK_EQ(ends_of(histogram.safe_scales(float8_e4m3, 0.25)), std::vector<double>{0x1p-5, 128});
  CHECK_EQ(ends_of(histogram_of({}).safe_scales(float16)), std::vector<double>{0x1p-1000, 0x1p1000});
  CHECK_REFUSED("tolerance is 2", histogram.safe_scales(float16, 2));
}

TEST_CASE("a diagnosis is one line whatever the name, and says how far a bad value spread") {
  auto report = test::sample_report(3);
  CHECK_EQ(halfamp::diagnose(report).text.find_first_of("\n\x1b\xff"), std::string::npos);
  report.totals.blamed = 0;
  report.tensors[0].history.nonfinite_since = report.tensors[1].history.nonfinite_since = 13;
  report.tensors[2].name = "";
  CHECK_EQ(occurrences(halfamp::diagnose(report).text, "'layers.0' is not finite (so are 2 more, up to tensor 2)"), 1);
}

TEST_CASE("a name cannot turn the rest of a diagnosis around") {
  auto report = test::sample_report(1);
  report.tensors[0].name = {'a', '\xe2', '\x80', '\xae', '\xe2', '\x81', '\xa7', '\xe2', '\x82', '\xac'};
  CHECK(halfamp::diagnose(report).text.starts_with(R"('a\u202e\u2067€' is not finite)"));
}

TEST_CASE("a page looks healthy only if the run does not end in skipped steps") {
  auto report = test::sample_report(1);
  report.totals.scale = 256;
  REQUIRE(halfamp::diagnose(report).text.starts_with("too early to tell"));
  CHECK_EQ(occurrences(halfamp::to_html(report), "class=\"healthy\""), 0);
  report.totals.skipping_since = -1;
  CHECK_EQ(occurrences(halfamp::to_html(report), "class=\"healthy\""), 1);
}

TEST_CASE("the JSON lines are those of the sample of version 1") {
  std::ostringstream sample;
  sample << std::ifstream{HALFAMP_TESTS_FOLDER "/report/report_v1.jsonl"}.rdbuf();
  CHECK_EQ(halfamp::to_json_lines(test::sample_report(2)), sample.str());
  auto report = test::sample_report(1);
  report.timeline[0].max_norm = test::infinity;
  CHECK_EQ(occurrences(halfamp::to_json_lines(report), "\"min_norm\":0.5,\"max_norm\":null"), 1);
}

TEST_CASE("bad weights add fields to the JSON lines and no line, and rows to the page") {
  auto report = test::sample_report(2);
  report.weights = {{"mask", float32, 4, 0, 2, 2}, {"<w>", float16, 9, 3, 1}, {"", float32, 1, 1}};
  const std::string lines = halfamp::to_json_lines(report), page = halfamp::to_html(report);
  CHECK_EQ(occurrences(lines, "\n"), 6);
  CHECK_EQ(occurrences(lines, R"("sample_scale":1,"bad_weights":[{"type":"weight","index":1,"name":"\u003cw>",)"
                              R"("dtype":"float16","count":9,"nans":3,"infinities":1},{"type":"weight","index":2,)"),
           1);
  CHECK_EQ(occurrences(lines, R"("kind":"bad_weight","tensor":null,"since":11,)"), 1);
  CHECK_EQ(occurrences(lines, "(and 1 more weight)"), 1);
  CHECK_EQ(occurrences(lines, ",\"weight\":1}\n"), 1);
  CHECK_EQ(occurrences(page, "2 of 3 bad"), 1);
  CHECK_EQ(occurrences(page, "<bdi>&#60;w&#62;</bdi><small>9 float16</small></div><div><b>3 NaN, 1 infinite"), 1);
  CHECK_EQ(occurrences(page, "<bdi>weight 2<"), 1);
  CHECK_EQ(occurrences(page, "mask"), 0);
}

TEST_CASE("vetoed steps add fields to the JSON lines and marks to the page, and a tenth of them is trouble") {
  halfamp::run_report report{{.steps = 200, .scale = 4, .max_scale = 4, .vetoed_steps = 9},
                             {{0, 100, 0, 4, 4, 1, 1}, {100, 100, 0, 4, 4, 1, 1, -1, 9}},
                             {}};
  const std::string lines = halfamp::to_json_lines(report), page = halfamp::to_html(report);
  CHECK_EQ(occurrences(lines, R"("sample_scale":null,"vetoed_steps":9,"vetoing_since":null})"), 1);
  CHECK_EQ(occurrences(lines, R"("blamed":null,"vetoed_steps":9})"), 1);
  CHECK_EQ(occurrences(lines, "vetoed_steps"), 2);
  CHECK_EQ(occurrences(page, ">9 vetoed</span> of 200"), 1);
  CHECK_EQ(occurrences(page, "<path class=\"vetoed\" d=\"M"), 2);
  CHECK_EQ(occurrences(page, "class=\"healthy\""), 1);
  report.totals.vetoing_since = 197;
  CHECK_EQ(occurrences(halfamp::to_html(report), "class=\"healthy\""), 0);
  report.timeline[1].vetoed_steps = 10;
  CHECK_EQ(name_of(halfamp::diagnose(report).kind), "often_vetoed");
  CHECK(halfamp::diagnose(report).text.starts_with("10 of the 100 steps from step 100 on were vetoed"));
}

TEST_CASE("a page of 1000 tensors has the worst first and the rest folded, and names stay text") {
  const std::string page = halfamp::to_html(test::sample_report(1000), test::awkward_name);
  CHECK_EQ(occurrences(page, "<div class=\"row\">"), 1000);
  CHECK_EQ(occurrences(page.substr(0, page.find("<details>")), "<div class=\"row\">"), 25);
  CHECK_LT(page.find("<bdi>&#60;/bdi&#62;&#60;script&#62;"), page.find("<bdi>layers."));
  CHECK_LT(page.find("<bdi>layers.22<"), page.find("<bdi>layers.0<"));  // subnormal before normal
  CHECK_EQ(occurrences(page, "<script") + occurrences(page, "\xff") + occurrences(page, "nan"), 0);
  CHECK_LT(page.size(), 1'000'000);
}

TEST_CASE("a page can be made of an empty run, and of extreme values") {
  CHECK_EQ(occurrences(halfamp::to_html({}), "no step has been recorded"), 1);
  auto report = test::sample_report(2);
  report.timeline[0] = {10, 2, 0, 0, 1e308, 1e-320, test::infinity};
  report.totals.sample_scale = report.totals.scale = 0;
  report.tensors[0].histogram = histogram_of({0x1p-149, 0x1p127});
  const std::string page = halfamp::to_html(report);
  CHECK_EQ(occurrences(page, "nan") + occurrences(page, "inf") - occurrences(page, "infinite"), 0);
}
