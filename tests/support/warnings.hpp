// Collects the warnings of a scope.
#pragma once

#include <halfamp/core/warning.hpp>

#include <doctest/doctest.h>

#include <string>

namespace test {

class warnings {
 public:
  warnings() : before_(halfamp::set_warning_handler([this](std::string_view text) { text_.append(text) += '\n'; })) {}
  warnings(const warnings&) = delete;
  warnings& operator=(const warnings&) = delete;
  ~warnings() { halfamp::set_warning_handler(before_); }

  /// Those since the last call, a line each.
  doctest::String take() { return std::exchange(text_, {}).c_str(); }

 private:
  std::string text_;
  halfamp::warning_handler before_;
};

}  // namespace test
