// Whether a step's time stays the same under awkward values, and while its tensors change. A `Machine` has `exec`,
// `tensors<T>(sizes, deviation)` in that executor's memory, and `wait()`.
#pragma once

#include "../support/timing.hpp"
#include "cases.hpp"

namespace bench {

struct lion {
  static constexpr std::array moments{"exp_avg"};

  template <class V>
  HALFAMP_HOST_DEVICE void operator()(V& weight, const V& gradient, V* moment, halfamp::step_info info) const {
    weight -= (sign(moment[0] * 0.9F + gradient * 0.1F) + weight * info.weight_decay) * info.lr;
    moment[0] = moment[0] * 0.9F + gradient * 0.1F;
  }
};

template <class T, class Machine, class Optimizer>
struct training {
  std::vector<std::shared_ptr<T>> weights, gradients;
  halfamp::loss_scaler<decltype(Machine::exec)> scaler;
  Optimizer optimizer;
  halfamp::check_options checks = {};

  training(const Machine& machine, Optimizer empty, const std::vector<std::size_t>& sizes, float deviation)
      : weights(machine.template tensors<T>(sizes)),
        gradients(machine.template tensors<T>(sizes, deviation)),
        scaler(machine.exec, halfamp::scale_rule::fixed(1)),
        optimizer(std::move(empty)) {
    for (std::size_t i = 0; i < sizes.size(); ++i) optimizer.add(weights[i].get(), gradients[i].get(), sizes[i]);
  }

  void step(const halfamp::step_options& options = {}) {
    optimizer.step(scaler.check(optimizer.gradients(), checks), options);
    scaler.update();
  }
};

/// The seconds of each call in its best batch, which ends with a wait. A batch is so short that any other process
/// would decide a median.
template <class Machine>
figures time_each(const Machine& machine, const std::map<std::string, std::function<void()>>& calls) {
  constexpr int batch = 6;
  std::vector<std::function<void()>> rivals;
  rivals.reserve(calls.size());
  for (const auto& named : calls)
    rivals.emplace_back([&] {
      for (int i = 0; i < batch; ++i) named.second();
      machine.wait();
    });
  const std::vector<double> seconds = seconds_at(0, rivals, 31);
  figures result;
  for (const auto& named : calls) result.emplace(named.first, seconds[result.size()] / batch);
  return result;
}

/// A step for each kind of gradient, early and late in a run, with an optimizer from `make()`.
template <class T, class Machine, class Make>
figures time_values(const Machine& machine, const Make& make, const std::vector<std::size_t>& sizes) {
  constexpr bool is_narrow = std::is_same_v<T, halfamp::float16>;
  // The squares of tiny floats are subnormal, and those of huge ones overflow.
  const std::map<std::string, float> deviations{{"ordinary", 1e-3F},
                                                {"idle", 1e-3F},
                                                {"tiny", is_narrow ? 1e-4F : 1e-20F},
                                                {"subnormal", is_narrow ? 1e-6F : 1e-39F},
                                                {"huge", is_narrow ? 1e4F : 1e37F},
                                                {"clipped", is_narrow ? 1e4F : 1e37F}};
  std::map<std::string, std::function<void()>> calls;
  for (const auto& [kind, deviation] : deviations)
    for (const bool is_late : {false, true}) {
      const auto run = std::make_shared<training<T, Machine, decltype(make())>>(machine, make(), sizes, deviation);
      if (kind == "clipped") run->checks.max_norm = 1;
      run->step(halfamp::step_options{.zero_gradients = kind == "idle"});
      if (is_late) {
        for (int step = 0; step < 1000; ++step) run->step();  // an idle first moment has then decayed past 2^-149
        run->optimizer.set_steps(720'000);                    // where 0.999 to that power is a subnormal double
      }
      if (run->scaler.state().skipped_steps != 0) std::abort();
      calls[kind + (is_late ? " late" : " early")] = [run] { run->step(); };
    }
  return time_each(machine, calls);
}

/// A step alone, and one before which each tensor is frozen, thawed and moved. The difference does not depend on the
/// tensors' sizes, so small ones show it best.
template <class T, class Machine>
figures time_changes(const Machine& machine, const std::vector<std::size_t>& sizes) {
  using optimizer = decltype(halfamp::adamw{machine.exec});
  training<T, Machine, optimizer> still{machine, optimizer{machine.exec}, sizes, 1};
  training<T, Machine, optimizer> moving{machine, optimizer{machine.exec}, sizes, 1};
  auto weights = machine.template tensors<T>(sizes), gradients = machine.template tensors<T>(sizes);
  const auto change_and_step = [&] {
    weights.swap(moving.weights);
    gradients.swap(moving.gradients);
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      moving.optimizer.set_active(i, false);
      moving.optimizer.set_active(i, true);
      moving.optimizer.rebind(i, moving.weights[i].get(), moving.gradients[i].get());
    }
    moving.step();
  };
  return time_each(machine, {{"still", [&] { still.step(); }}, {"moving", change_and_step}});
}

/// Nothing for an operation that is not one of these.
template <class T, class Machine>
std::optional<figures> time_steady(const Machine& machine, const std::string& operation,
                                   const std::vector<std::size_t>& sizes) {
  const auto adamw = [&] { return halfamp::adamw{machine.exec}; };
  const auto sgd = [&] { return halfamp::sgd{machine.exec, halfamp::sgd_options{.momentum = 0.9}}; };
  const auto own = [&] { return halfamp::fused_optimizer{machine.exec, lion{}}; };
  if (operation == "adamw") return time_values<T>(machine, adamw, sizes);
  if (operation == "sgd") return time_values<T>(machine, sgd, sizes);
  if (operation == "lion") return time_values<T>(machine, own, sizes);
  if (operation == "changes") return time_changes<T>(machine, sizes);
  return std::nullopt;
}

}  // namespace bench
