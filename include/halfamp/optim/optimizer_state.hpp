// An optimizer's tensors and the arrays that it keeps for them, whatever its rule.
#pragma once

#include <halfamp/optim/arguments.hpp>
#include <halfamp/optim/average.hpp>
#include <halfamp/optim/masters.hpp>
#include <halfamp/optim/resize.hpp>
#include <halfamp/optim/state_arena.hpp>
#include <halfamp/optim/step_counts.hpp>

namespace halfamp::detail {

/// Each call allocates all that it needs before it changes anything.
template <executor Executor>
class optimizer_state {
 public:
  HALFAMP_DETAIL_APART optimizer_state(const Executor& executor, const optimizer_options& options)
      : exec(executor),
        seed(options.seed),
        rounds_at_random(options.stochastic_rounding),
        drops_masters(options.stochastic_rounding && !options.keep_master),
        slot_(access::inside(executor)) {
    engine().once(assign<optimizer_memory>{memory(), {}});
  }

  const Executor exec;
  std::uint64_t seed;
  const bool rounds_at_random, drops_masters;
  parameter_list parameters;
  running_average<engine_t<Executor>> average;

  [[nodiscard]] auto& engine() const { return engine_of(exec); }
  [[nodiscard]] optimizer_memory* memory() { return slot_.use<optimizer_memory>(); }
  [[nodiscard]] std::int64_t steps() const { return slot_.read<optimizer_memory>().steps; }

  /// For a call that reads or writes the weights.
  void require_own_weights(std::string_view call) const {
    if (!guard_.expired())
      fail(call, " was called while the weights hold the average: let the guard of use_average end first");
  }

  /// For a call that also sets state up.
  void require_setting_up(std::string_view call) const {
    require_own_weights(call);
    if (engine().capturing()) fail(call, " was called while the stream is captured: do that before the capture begins");
  }

  HALFAMP_DETAIL_APART std::size_t add(parameter&& added, fill_function<engine_t<Executor>> fill_master) {
    added.has_master = fill_master != nullptr && !(drops_masters && added.weights.type == dtype::bfloat16);
    validate(added);
    const parameter* tied = parameters.find_tied(added);
    if (tied == nullptr) {
      added.steps = counts_.make(engine(), parameters.all().size());
      added.state = allocate_for(added);
    }
    parameters.add(std::move(added), tied, [&](const parameter& tensor) {
      const auto is_new = [&](const float* own) { return own == nullptr || !tensor.options.keep_contents; };
      if (tensor.has_master && is_new(tensor.options.master))
        fill_master(engine(),
                    {{const_cast<void*>(tensor.weights.data), tensor.state.master.get()}, tensor.weights.count});
      for (std::size_t i = 0; i < max_moments; ++i)
        if (is_new(tensor.options.moments[i])) clear(tensor.state.moments[i], tensor);
      if (average.is_kept()) average.start(engine(), tensor);
    });
    engine().accept_as_reachable(parameters.gradients());
    return parameters.size() - 1;
  }

  void set_active(std::size_t index, bool active) {
    if (parameters[index].is_active != active)
      parameters.change(index, [&](parameter& tensor) { tensor.is_active = active; });
  }

  void rebind(std::size_t index, const new_place& weights, const new_place& gradients) {
    require_own_weights("rebind");
    const parameter& old = parameters[index];
    const parameter moved = placed(index, weights, gradients, old.weights.count);
    if (weights.data == old.weights.data && gradients.data == old.gradients.data &&
        gradients.is_writable == old.has_writable_gradients)
      return;
    require_usable(moved);
    parameters.change(index, [&](parameter& tensor) { move(tensor, moved); });
    engine().accept_as_reachable(parameters.gradients());
  }

  void resize(std::size_t index, const new_place& weights, const new_place& gradients, std::size_t count,
              const resize_options& options) {
    require_setting_up("resize");
    const parameter& old = parameters[index];
    parameter resized = placed(index, weights, gradients, count);
    if (old.options.master != nullptr || old.options.moments != decltype(old.options.moments){})
      fail(parameters.describe(index),
           ", keeps its state in your buffers, which cannot be resized: add it without them");
    require_usable(resized);
    const row_move rows{engine(), parameters.describe(index), old.weights.count, count, options};
    const tensor_shape shape = rows.shape_after(old.options.shape);
    require_fitting(shape, resized.weights);
    resized.state = allocate_for(resized);
    parameters.prepare_to_change();

    rows.gather(engine(), old.state.master.get(), resized.state.master.get());
    for (std::size_t i = 0; i < max_moments; ++i)
      rows.gather(engine(), old.state.moments[i].get(), resized.state.moments[i].get());
    rows.gather(engine(), old.state.average.get(), resized.state.average.get(), fresh_average);
    const master_row with_master = resized.row_with<master_row>();
    if (old.has_master) sync_masters_of(only(with_master));
    if (average.is_kept()) average.start_fresh(engine(), resized);

    parameters.change(index, [&](parameter& tensor) {
      move(tensor, resized);
      tensor.options.shape = shape;
      tensor.state = std::move(resized.state);
    });
    engine().accept_as_reachable(parameters.gradients());
  }

  /// Gives the chosen tensors the moments that they have come to need. `commit()` is called once all are allocated.
  template <class Choose, class Commit>
  void provide_moments(const Choose& chosen, int moments, const Commit& commit) {
    const auto lacks = [&](const parameter& tensor) { return chosen(tensor) && tensor.moments < moments; };
    replace_states(
        lacks,
        [&](parameter& tensor) {
          for (; tensor.moments < moments; ++tensor.moments) {
            auto& moment = tensor.state.moments[static_cast<std::size_t>(tensor.moments)];
            clear(moment = arena_.take<float>(engine(), tensor.weights), tensor);
          }
        },
        commit);
  }

  void set_steps(std::int64_t steps) {
    counts_.shift(engine(), parameters.all().size(), memory(), steps);
    engine().once(assign<std::int64_t>{&memory()->steps, steps});
  }

  void sync_masters_of(std::span<const master_row> rows) {
    engine().map(rows, ready<sync_masters>{{rounds_at_random}});
  }

  void keep_average(double decay) {
    require_setting_up("keep_average");
    require_fraction("the average's decay", decay);
    running_average<engine_t<Executor>> started;
    started.turn_on();
    replace_states([&](const parameter&) { return !average.is_kept(); },
                   [&](parameter& tensor) {
                     tensor.state.average = arena_.take<float>(engine(), tensor.weights);
                     started.start(engine(), tensor);
                   },
                   [&] { set_average_decay(decay); });
    average.turn_on();
  }

  void set_average_decay(double decay) {
    engine().once(assign<float>{&memory()->average_rate, convert<float>(1 - decay)});
    average_decay_ = decay;
  }

  [[nodiscard]] const std::optional<double>& average_decay() const { return average_decay_; }

  average_guard<Executor> use_average() {
    require_setting_up("use_average");
    if (!average.is_kept()) fail("use_average was called, but there is no average: call keep_average first");
    parameters.require_apart();
    std::shared_ptr<void> token = std::make_shared<char>();
    guard_ = token;
    return access::make<average_guard<Executor>>(exec, parameters, std::move(token));
  }

 private:
  void require_usable(const parameter& tensor) const {
    const parameter::buffer_list given = tensor.buffers(false);
    for (const parameter::buffer& buffer : given) {
      detail::require_usable(exec, buffer.view);
      if (!is_trainable(buffer.view.type))
        fail("an optimizer cannot take ", describe(buffer.view), " as ", buffer.role,
             ": give float32, float16 or bfloat16");
      for (const parameter::buffer* other = given.begin(); other != &buffer; ++other)
        if (overlap(buffer.view, other->view))
          fail("the ", buffer.role, " and the ", other->role, " of ", describe(tensor.weights),
               " overlap: give separate buffers");
    }
  }

  HALFAMP_DETAIL_APART void validate(const parameter& added) const {
    require_usable(added);
    const tensor_options& options = added.options;
    require_rate("weight_decay", options.weight_decay.value_or(0));
    require_rate("lr_scale", options.lr_scale);
    require_fitting(options.shape, added.weights);
    if (options.master != nullptr && !added.has_master)
      fail(describe(added.weights), " is updated with no master copy: leave `master` out");
    for (auto i = static_cast<std::size_t>(added.moments); i < max_moments; ++i)
      if (options.moments[i] != nullptr)
        fail(describe(added.weights), " has a buffer for moment ", i, ", but this optimizer keeps ", added.moments,
             ": leave it out");
  }

  /// A tensor as it would be in other memory, with no state.
  [[nodiscard]] parameter placed(std::size_t index, const new_place& weights, const new_place& gradients,
                                 std::size_t count) const {
    const parameter& old = parameters[index];
    if (!weights.is_writable)
      fail("the new weights of ", parameters.describe(index), ", are const: give writable ones");
    return {weights.as("weights", parameters.named_weights(old), count),
            gradients.as("gradients", parameters.gradients()[index], count),
            gradients.is_writable,
            old.options,
            old.has_master,
            old.moments};
  }

  static void move(parameter& tensor, const parameter& to) noexcept {
    tensor.weights.data = to.weights.data;
    tensor.gradients.data = to.gradients.data;
    tensor.weights.count = tensor.gradients.count = to.weights.count;
    tensor.has_writable_gradients = to.has_writable_gradients;
  }

  HALFAMP_DETAIL_APART tensor_state allocate_for(const parameter& tensor) {
    const auto array = [&](float* own) {
      return own != nullptr ? std::shared_ptr<float>{std::shared_ptr<float>{}, own}
                            : arena_.take<float>(engine(), tensor.weights);
    };
    tensor_state state;
    if (tensor.has_master) state.master = array(tensor.options.master);
    for (std::size_t i = 0; i < static_cast<std::size_t>(tensor.moments); ++i)
      state.moments[i] = array(tensor.options.moments[i]);
    if (average.is_kept()) state.average = array(nullptr);
    return state;
  }

  void clear(const std::shared_ptr<float>& array, const parameter& tensor) const {
    if (array && tensor.weights.count != 0) engine().zero(array.get(), tensor.weights.count * sizeof(float));
  }

  /// Lets `extend` add state to copies of the chosen tensors, which take their places once `commit()` has returned.
  template <class Choose, class Extend, class Commit>
  void replace_states(const Choose& chosen, const Extend& extend, const Commit& commit) {
    sequence<parameter> copies;
    for (const parameter& tensor : parameters.all()) {
      if (!chosen(tensor)) continue;
      copies.push_back(parameter(tensor));
      extend(copies.back());
    }
    if (!copies.empty()) parameters.prepare_to_change();
    commit();
    for (parameter& copy : copies) parameters.change(copy.index, [&](parameter& tensor) { tensor = std::move(copy); });
  }

  slot slot_;
  state_arena arena_;
  step_counts counts_;
  std::optional<double> average_decay_;
  /// Lives while the weights hold the average.
  std::weak_ptr<void> guard_;
};

}  // namespace halfamp::detail
