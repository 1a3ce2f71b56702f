// An optimizer whose rule's settings and general options come in one struct, as they do in torch.optim.
#pragma once

#include <halfamp/optim/fused_optimizer.hpp>

namespace halfamp::detail {

/// Its `rule_of` and `options_of` take a rule's settings out of such a struct, and put them into one.
template <class Options>
struct rule_in;

template <executor Executor, class Rule, class Options, class Size = full_state_t>
class named_optimizer : public fused_optimizer<Executor, Rule, Size> {
  using base = fused_optimizer<Executor, Rule, Size>;

 public:
  named_optimizer(const Executor& exec, const Options& options, Size size = {})
      : base(exec, rule_in<Options>::rule_of(options), general(options), size) {}

  /// Returns the new group's number. Options that are left out have their defaults, and not group 0's values.
  std::size_t add_group(const Options& options) {
    return base::add_group(rule_in<Options>::rule_of(options), general(options));
  }

  [[nodiscard]] Options options(std::size_t group = 0) const {
    Options result = rule_in<Options>::options_of(this->rule(group));
    copy_general(result, base::options(group));
    return result;
  }

  /// Does not wait, and is refused in a capture.
  void set_options(const Options& options, std::size_t group = 0) {
    this->set_group("set_options was called", rule_in<Options>::rule_of(options), general(options), group);
  }

 private:
  template <class To, class From>
  static void copy_general(To& to, const From& from) {
    to.lr = from.lr;
    to.weight_decay = from.weight_decay;
    to.stochastic_rounding = from.stochastic_rounding;
    to.seed = from.seed;
    to.keep_master = from.keep_master;
  }

  static optimizer_options general(const Options& options) {
    optimizer_options result;
    copy_general(result, options);
    return result;
  }
};

}  // namespace halfamp::detail
