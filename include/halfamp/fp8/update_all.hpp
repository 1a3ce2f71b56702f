// Ends the step of many delayed scalers at once.
#pragma once

#include <halfamp/fp8/delayed_scaler.hpp>

namespace halfamp {
namespace detail {

inline constexpr int scalers_per_launch = 1024;

/// Calls `visit` with the handle of each scaler in a scaler, a pointer to one, or a range of either.
template <class Fp8, class Executor, class Visit>
void visit_scalers(delayed_scaler<Fp8, Executor>& scaler, const Visit& visit) {
  visit(access::inside(scaler));
}

template <class Holder, class Visit>
void visit_scalers(Holder& holder, const Visit& visit) {
  if constexpr (requires { std::begin(holder); }) {
    for (auto&& item : holder) visit_scalers(item, visit);
  } else {
    static_assert(requires { *holder; }, "give delayed scalers that are not const, pointers to them, or ranges");
    if (!holder) fail("update_all was given a null pointer: give scalers, or leave it out");
    visit_scalers(*holder, visit);
  }
}

}  // namespace detail

/// `update()` on each, in one launch for every 1024 scalers. An argument is a scaler of either format, a pointer to
/// one, or a range of those. Does not wait. Refuses a scaler that is given twice or was made with another executor.
template <executor Executor, class... Scalers>
void update_all(const Executor& exec, Scalers&&... scalers) {
  auto& engine = detail::engine_of(exec);
  std::vector<detail::delayed_memory*> all;
  [[maybe_unused]] const auto add = [&](const detail::delayed_handle<detail::engine_t<Executor>>& scaler) {
    if (scaler.engine != &engine)
      detail::fail("scaler ", all.size(), " of update_all was made with another executor: update it with that one");
    all.push_back(scaler.memory);
  };
  (detail::visit_scalers(scalers, add), ...);
  std::sort(all.begin(), all.end(), std::less<>{});
  if (std::adjacent_find(all.begin(), all.end()) != all.end())
    detail::fail("update_all was given the same scaler twice: give each once");

  for (std::size_t done = 0; done < all.size(); done += detail::scalers_per_launch) {
    const std::size_t count = std::min<std::size_t>(detail::scalers_per_launch, all.size() - done);
    detail::update_delayed<detail::scalers_per_launch> action{};
    std::copy_n(all.data() + done, count, action.scalers);
    engine.each(static_cast<std::uint32_t>(count), action);
  }
}

}  // namespace halfamp
