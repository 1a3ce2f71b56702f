// Apex's scale update, for callers who keep the state in their own memory.
#pragma once

#include <halfamp/core/executor.hpp>
#include <halfamp/scaling/next_scale.hpp>

namespace halfamp {
namespace detail {

template <class Flag>
HALFAMP_DETAIL_INLINE bool is_raised(const Flag& flag) {
  if constexpr (real<Flag>) {
    const auto value = convert<double>(flag);  // which makes every NaN positive
    return static_cast<std::int64_t>(opaque_bits(value)) > 0;
  } else {
    return flag > Flag{0};
  }
}

template <class Scale, class Flag>
struct update_in_place {
  Scale* scale;
  int* growth_tracker;
  int* hysteresis_tracker;
  const Flag* found_inf;
  scale_rule rule;

  HALFAMP_DETAIL_INLINE void operator()() const {
    const auto next =
        halfamp::next_scale<Scale>({*scale, *growth_tracker, *hysteresis_tracker}, is_raised(*found_inf), rule);
    *scale = next.scale;
    *growth_tracker = next.growth_tracker;
    *hysteresis_tracker = next.hysteresis_tracker;
  }
};

}  // namespace detail

/// One step of `scale_rule::apex()` on four values in the executor's memory. The step is bad if `*found_inf` is above
/// 0 or a NaN; the flag is not cleared. Start the trackers at 0 and `hysteresis`. Does not wait.
/// Refuses null or overlapping pointers, and the settings that a scale_rule may not have.
template <executor Executor, class Scale, class Flag>
void update_scale_hysteresis(const Executor& exec, Scale* scale, int* growth_tracker, int* hysteresis_tracker,
                             const Flag* found_inf, double growth, double backoff, std::int64_t growth_interval,
                             int hysteresis) {
  static_assert(detail::real<Scale>, "scale must point to a writable float or double");
  static_assert(detail::real<Flag> || std::is_integral_v<Flag>, "found_inf must point to a float, double or integer");
  if (!std::in_range<int>(growth_interval))
    detail::fail("growth_interval is ", growth_interval, ": give 1 to 2^31 - 1 steps, which the tracker can count");
  scale_rule rule = scale_rule::apex();
  rule.growth = growth;
  rule.backoff = backoff;
  rule.growth_interval = static_cast<int>(growth_interval);
  rule.hysteresis = hysteresis;
  detail::validate<Scale>(rule);

  struct argument {
    std::string_view name;
    std::uintptr_t begin, end;
  };
  const auto checked = [&](const auto* value, std::string_view name) {
    detail::require_value(exec, value, name);
    return argument{name, reinterpret_cast<std::uintptr_t>(value), reinterpret_cast<std::uintptr_t>(value + 1)};
  };
  const argument arguments[] = {checked(scale, "scale"), checked(growth_tracker, "growth_tracker"),
                                checked(hysteresis_tracker, "hysteresis_tracker"), checked(found_inf, "found_inf")};
  for (const argument& a : arguments)
    for (const argument* b = arguments; b != &a; ++b)
      if (a.begin < b->end && b->begin < a.end)
        detail::fail(a.name, " overlaps ", b->name, ": give each its own value");

  detail::engine_of(exec).once(
      detail::update_in_place<Scale, Flag>{scale, growth_tracker, hysteresis_tracker, found_inf, rule});
}

}  // namespace halfamp
