// How misuse is reported.
#pragma once

#include <halfamp/core/config.hpp>

#include <atomic>
#include <charconv>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace halfamp {

/// Thrown on misuse and on a failed CUDA call. A call that is refused has changed nothing.
/// If all files that include halfamp are built with -fno-exceptions, the message is printed and the program aborts.
class HALFAMP_DETAIL_VISIBLE error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

template <class Part>
void append(std::string& text, const Part& part) {
  char digits[32];
  if constexpr (std::is_convertible_v<const Part&, std::string_view> || std::is_same_v<Part, char>) {
    text += part;
  } else if constexpr (std::is_pointer_v<Part>) {
    text += "0x";
    text.append(digits, std::to_chars(digits, digits + sizeof digits, reinterpret_cast<std::uintptr_t>(part), 16).ptr);
  } else {
    text.append(digits, std::to_chars(digits, digits + sizeof digits, part).ptr);
  }
}

/// Joins text, numbers and addresses, whatever the locale.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  (append(text, parts), ...);
  return text;
}

/// The linker keeps any one file's copy of an inline function. So a copy that was built with -fno-exceptions throws and
/// catches through these, which any file that has exceptions sets for the whole program.
struct exception_support {
  void (*throw_error)(const std::string& message);
  void (*catching)(const std::function<void()>& action, const std::function<void(const char*)>& report);
};
HALFAMP_DETAIL_VISIBLE inline constinit std::atomic<const exception_support*> program_exceptions{nullptr};

/// Reports misuse. The parts name the argument, its value and the remedy. Call it with no lock held: a copy of the
/// caller that was built with -fno-exceptions would not release it.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  const std::string message = concat("halfamp: ", parts...);
#ifdef __cpp_exceptions
  throw error(message);
#else
  if (const exception_support* support = program_exceptions.load()) support->throw_error(message);
  std::fprintf(stderr, "%s\n", message.c_str());
  std::abort();
#endif
}

/// Calls `action()`, and `report(what)` if that throws. It allocates nothing.
template <class Action, class Report>
void catching(const Action& action, const Report& report) noexcept {
#ifdef __cpp_exceptions
  try {
    action();
  } catch (const std::exception& thrown) {
    report(thrown.what());
  } catch (...) {
    report("an exception of an unknown type");
  }
#else
  if (const exception_support* support = program_exceptions.load()) {
    support->catching(std::cref(action), std::cref(report));
  } else {
    action();
  }
#endif
}

#ifdef __cpp_exceptions
[[noreturn]] inline void throw_error(const std::string& message) { throw error(message); }

inline constexpr exception_support real_exceptions{throw_error, catching};
inline const bool offers_exceptions = (program_exceptions.store(&real_exceptions), true);
#endif

}  // namespace detail
}  // namespace halfamp
