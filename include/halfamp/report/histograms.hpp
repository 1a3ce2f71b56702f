// A look at tensors' exponents, outside a training loop's steady state.
#pragma once

#include <halfamp/report/count_exponents.hpp>

namespace halfamp {

/// A histogram for each index in the list, from one pass that writes no element. Allocates 2.2 KiB for each tensor,
/// and waits: inside a training loop, a `recorder` does neither.
template <executor Executor>
[[nodiscard]] std::vector<exponent_histogram> histograms(const Executor& exec, const tensor_list& tensors) {
  if (tensors.empty()) return {};
  detail::require_not_capturing(exec, "histograms are asked for on the host");
  auto& engine = detail::engine_of(exec);
  engine.require_reachable(tensors);
  const auto memory = engine.allocate(tensors.size() * sizeof(detail::exponent_counts));
  auto* results = reinterpret_cast<detail::exponent_counts*>(memory.get());
  detail::count_list(engine, tensors, results);
  return detail::read_histograms(engine, tensors, results);
}

}  // namespace halfamp
