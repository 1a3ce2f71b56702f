// Numbers and tensors as a report writes them, whatever the locale.
#pragma once

#include <halfamp/core/printable.hpp>
#include <halfamp/report/run_report.hpp>

#include <charconv>
#include <concepts>
#include <utility>

namespace halfamp::detail {

inline std::string formatted(double value, std::chars_format style, int precision) {
  char digits[400];
  return {digits, std::to_chars(digits, digits + sizeof digits, value, style, precision).ptr};
}

/// As in "65536", "2^-14" or "1.5e+07".
inline std::string scale_text(double scale) {
  int exponent = 0;
  if (std::frexp(scale, &exponent) == 0.5 && (exponent < 1 || exponent > 17)) return concat("2^", exponent - 1);
  return formatted(scale, std::chars_format::general, 6);
}

/// Never "0%" or "100%" for a share that is neither.
inline std::string percent_text(double share) {
  if (share > 0 && share < 0.001) return "under 0.1%";
  if (share > 0.995 && share < 1) return "over 99%";
  return formatted(100 * share, std::chars_format::fixed, share > 0 && share < 0.1 ? 1 : 0) + '%';
}

/// As in "1 step" and "2 steps".
inline std::string counted_text(std::integral auto count, std::string_view noun) {
  return concat(count, ' ', noun, count == 1 ? "" : "s");
}

/// As in "'fc1.weight'" or "tensor 3".
inline std::string tensor_text(const run_report& report, std::size_t index) {
  const std::string& name = report.tensors[index].name;
  return name.empty() ? concat("tensor ", index) : concat('\'', printable(name), '\'');
}

/// As in "the weight 'fc1.weight'" or "weight 3".
inline std::string weight_text(const run_report& report, std::size_t index) {
  const std::string& name = report.weights[index].name;
  return name.empty() ? concat("weight ", index) : concat("the weight '", printable(name), '\'');
}

}  // namespace halfamp::detail
