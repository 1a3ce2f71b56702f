// Those who hold one optimizer's state between them, as a checkpoint sees them.
#pragma once

#include <halfamp/optim/fused_optimizer.hpp>

namespace halfamp::detail {

/// This is a process on its own. Among ranks, each of them makes the same calls.
class team {
 public:
  team() = default;
  team(const team&) = delete;
  team& operator=(const team&) = delete;
  virtual ~team() = default;

  [[nodiscard]] virtual int rank() const { return 0; }
  [[nodiscard]] virtual int size() const { return 1; }

  /// Calls `action()`. If that throws on any rank, this throws on all.
  template <class Action>
  void together(const Action& action) {
    run_together({&action, [](const void* own, const char*) { (*static_cast<const Action*>(own))(); }});
  }

  /// Replaces each number with its sum over the ranks, modulo 2^64.
  virtual void add_up(std::span<std::uint64_t>) {}

  /// Refuses a text that differs between the ranks, with the words "rank 2 " and `complaint`.
  virtual void require_same(std::string_view /*text*/, std::string_view /*complaint*/) {}

  /// Each rank has loaded its share.
  virtual void resume() {}

 private:
  virtual void run_together(const callback& action) { action(); }
};

/// The optimizer with this rank's shares, and the list of the whole tensors, which has them in the same order.
template <executor Executor, class Rule, class Size>
struct holding {
  fused_optimizer<Executor, Rule, Size>& optimizer;
  parameter_list& whole;
  team& ranks;
};

template <class Executor, class Rule, class Size>
holding(fused_optimizer<Executor, Rule, Size>&, parameter_list&, team&) -> holding<Executor, Rule, Size>;

/// For a call that is named `call`, and that changes a const optimizer in no way.
template <executor Executor, class Rule, class Size>
holding<Executor, Rule, Size> holding_of(const fused_optimizer<Executor, Rule, Size>& optimizer,
                                         std::string_view /*call*/) {
  static team alone;
  return {const_cast<fused_optimizer<Executor, Rule, Size>&>(optimizer), access::inside(optimizer).parameters, alone};
}

/// A `fused_optimizer`, or a `sharded_optimizer`.
template <class T>
concept holds_state = requires(const T& optimizer) { holding_of(optimizer, ""); };

}  // namespace halfamp::detail
