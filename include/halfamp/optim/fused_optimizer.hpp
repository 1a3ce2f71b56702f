// An optimizer that runs any update rule in one pass over memory, with master weights for the 16-bit types.
#pragma once

#include <halfamp/ops/cast.hpp>
#include <halfamp/optim/fused_pass.hpp>
#include <halfamp/optim/parameters.hpp>
#include <halfamp/optim/state_arena.hpp>

#include <set>

namespace halfamp {
namespace detail {

/// Takes `{}`, which fits a name and options equally well, and this better than either.
enum class empty_braces : std::uint8_t {};

}  // namespace detail

/// One array of an optimizer's state, in the executor's memory. It is valid while the optimizer lives.
struct state_view {
  /// The tensor's name, or else its index; a dot; and "master" or the moment's name. No two are the same: a tensor's
  /// name that an earlier one has taken gets '#' and its index, as in "weight#3.master".
  std::string name;
  float* data = nullptr;
  std::size_t count = 0;
};

/// Updates the caller's weights from their scaled gradients. Each may be float, float16 or bfloat16.
/// The same gradients and factor give the same bits on every executor. It can be moved but not copied.
template <executor Executor, update_rule Rule>
class fused_optimizer {
 public:
  fused_optimizer(const Executor& exec, const Rule& rule, const optimizer_options& options = {})
      : exec_(exec),
        rule_(rule),
        options_(options),
        slot_(std::make_unique<detail::slot>(detail::access::inside(exec))) {
    detail::require_not_capturing(exec, "an optimizer is being made");
    detail::require_rate("lr", options.lr);
    detail::require_rate("weight_decay", options.weight_decay);
    engine().once(detail::assign<detail::optimizer_memory>{memory(), {options.lr, 0}});
  }

  /// Adds a tensor under the next index, and gives 16-bit weights a float master copy of their present values.
  /// It may come at any time, and counts its own steps from then on. Allocates, and after a step waits.
  ///
  /// The same weights, gradients and options again (tied weights) are updated once. Any other overlap is refused.
  template <class Weight, class Gradient>
  void add(Weight* weights, Gradient* gradients, std::size_t count, std::string_view name = {},
           const tensor_options& options = {}) {
    static_assert(!std::is_const_v<Weight>, "an optimizer writes the weights, so they cannot be const");
    insert({detail::view_of(weights, count, name), detail::view_of(gradients, count, name), options},
           !std::is_const_v<Gradient>);
  }

  template <class Weight, class Gradient>
  void add(Weight* weights, Gradient* gradients, std::size_t count, const tensor_options& options) {
    add(weights, gradients, count, {}, options);
  }

  template <class Weight, class Gradient>
  void add(Weight* weights, Gradient* gradients, std::size_t count, detail::empty_braces) {
    add(weights, gradients, count);
  }

  /// For two contiguous ranges of one size.
  template <detail::memory_range Weights, detail::memory_range Gradients>
  void add(Weights&& weights, Gradients&& gradients, std::string_view name = {}, const tensor_options& options = {}) {
    detail::require_lasting<Weights>();
    detail::require_lasting<Gradients>();
    if (std::cmp_not_equal(std::size(weights), std::size(gradients)))
      detail::fail('\'', name, "' has ", std::size(weights), " weights and ", std::size(gradients),
                   " gradients: give ranges of one size");
    add(detail::data_of(weights), detail::data_of(gradients), static_cast<std::size_t>(std::size(weights)), name,
        options);
  }

  template <detail::memory_range Weights, detail::memory_range Gradients>
  void add(Weights&& weights, Gradients&& gradients, const tensor_options& options) {
    add(std::forward<Weights>(weights), std::forward<Gradients>(gradients), std::string_view{}, options);
  }

  template <detail::memory_range Weights, detail::memory_range Gradients>
  void add(Weights&& weights, Gradients&& gradients, detail::empty_braces) {
    add(std::forward<Weights>(weights), std::forward<Gradients>(gradients));
  }

  /// For types that are known only at run time.
  void add(void* weights, dtype weight_type, void* gradients, dtype gradient_type, std::size_t count,
           std::string_view name = {}, const tensor_options& options = {}) {
    insert({{weights, count, weight_type, name}, {gradients, count, gradient_type, name}, options}, true);
  }

  void add(void* weights, dtype weight_type, void* gradients, dtype gradient_type, std::size_t count,
           const tensor_options& options) {
    add(weights, weight_type, gradients, gradient_type, count, {}, options);
  }

  void add(void* weights, dtype weight_type, void* gradients, dtype gradient_type, std::size_t count,
           detail::empty_braces) {
    add(weights, weight_type, gradients, gradient_type, count);
  }

  /// The list to check before a step.
  [[nodiscard]] const tensor_list& gradients() const { return parameters_.gradients(); }

  /// Applies a verdict on these gradients, or on a list that has them among others. If it is not finite, nothing
  /// changes. Never writes a gradient, and does not wait. Refuses a verdict from another executor, and warns,
  /// once, of a gradient that the verdict's check did not read.
  void step(const pending<verdict>& decided) {
    if (&detail::access::inside(decided).space() != &slot().space())
      detail::fail("the verdict comes from another executor: make the scaler and the optimizer from the same one");
    parameters_.warn_if_unchecked(detail::access::inside(decided).subject);
    const verdict* address = decided.ptr();
    engine().reduce(std::span<const row>{rows_}, detail::make_fused_pass<Rule>{rule_, memory(), address, options_.seed},
                    detail::count_step{memory(), address});
    may_have_steps_ = true;
    resumed_empty_ = false;
  }

  /// Does not wait. A captured step uses the rate that was last set before each replay, so this is refused in a
  /// capture.
  void set_lr(double lr) {
    detail::require_rate("lr", lr);
    detail::require_not_capturing(exec_, "set_lr was called");
    engine().once(detail::assign<double>{&memory()->lr, lr});
    options_.lr = lr;
  }

  [[nodiscard]] double lr() const { return options_.lr; }

  /// The steps that were not skipped. Waits.
  [[nodiscard]] std::int64_t steps() const { return slot().template read<detail::optimizer_memory>().steps; }

  /// Those of them since this tensor was added. Waits.
  [[nodiscard]] std::int64_t tensor_steps(std::size_t index) const {
    const auto at = row_index(index);
    return steps() - (at ? rows_[*at].settings.missed_steps : 0);
  }

  /// Resumes the count, once the tensors have been added. Those that were added late stay as many steps behind it,
  /// down to 0.
  void set_steps(std::int64_t steps) {
    if (steps < 0 || steps >> 62 != 0) detail::fail("steps is ", steps, ": give a count from 0 to below 2^62");
    detail::require_not_capturing(exec_, "set_steps was called");
    engine().once(detail::assign<std::int64_t>{&memory()->steps, steps});
    for (row& r : rows_) r.settings.missed_steps = std::min(r.settings.missed_steps, steps);
    may_have_steps_ = true;
    resumed_empty_ = steps != 0 && parameters_.size() == 0;
  }

  /// Resumes the count of a tensor that was added late: after `set_steps`, and before a step is captured. Waits.
  void set_tensor_steps(std::size_t index, std::int64_t count) {
    const auto at = row_index(index);
    const std::int64_t all = steps();
    if (count < 0 || count > all)
      detail::fail("tensor ", index, " cannot have ", count, " steps of the optimizer's ", all,
                   ": call set_steps first");
    if (at) rows_[*at].settings.missed_steps = all - count;
  }

  /// Every master copy and moment, in the order of `add`, to save or to load into. Does not wait, so on CUDA copy them
  /// on the executor's stream: `add` and `step` may still be writing them.
  [[nodiscard]] std::vector<state_view> state_views() const {
    std::vector<state_view> views;
    std::set<std::string> taken;
    for (const row& r : rows_) {
      std::string name{gradients()[r.index].name};
      if (name.empty()) name = detail::concat(r.index);
      while (!taken.insert(name).second) name += detail::concat('#', r.index);
      for_each_state(r, [&](float* data, std::string_view role) {
        views.push_back({detail::concat(name, '.', role), data, r.count});
      });
    }
    return views;
  }

  /// Sets each master copy to its weights, after those were changed from outside. Does not wait.
  void reload_master() {
    for (const row& r : rows_)
      if (r.data[detail::rounded_stream] != nullptr) fill_master(r, parameters_[r.index].weights.type);
  }

 private:
  using row = detail::row_for<detail::fused_pass<Rule>>;

  [[nodiscard]] auto& engine() const { return detail::engine_of(exec_); }

  [[nodiscard]] detail::slot& slot() const {
    if (!slot_) detail::fail("this optimizer was moved from: use the one that it was moved to");
    return *slot_;
  }

  [[nodiscard]] detail::optimizer_memory* memory() const { return slot().template use<detail::optimizer_memory>(); }

  [[nodiscard]] int moments() const {
    if constexpr (detail::has_optional_moments<Rule>) {
      if (!rule_.needs_moments) return 0;
    }
    return detail::moment_count<Rule>;
  }

  template <class Use>
  void for_each_state(const row& r, const Use& use) const {
    if (r.data[detail::rounded_stream] != nullptr) use(static_cast<float*>(r.data[detail::exact_stream]), "master");
    for (int i = 0; i < moments(); ++i)
      use(static_cast<float*>(r.data[detail::first_moment_stream + i]), std::data(Rule::moments)[i]);
  }

  [[nodiscard]] std::optional<std::size_t> row_index(std::size_t index) const {
    (void)gradients()[index];  // refuses an index past the end
    return parameters_[index].row;
  }

  [[nodiscard]] detail::weight_storage storage_of(dtype weights) const {
    using enum detail::weight_storage;
    if (weights == dtype::bfloat16) return options_.stochastic_rounding ? stochastic_bfloat16 : bfloat16_and_master;
    return weights == dtype::float16 ? float16_and_master : float32;
  }

  [[nodiscard]] bool has_master(dtype weights) const {
    return weights == dtype::float16 || storage_of(weights) == detail::weight_storage::bfloat16_and_master;
  }

  void validate(const detail::parameter& added) const {
    (void)slot();
    detail::require_not_capturing(exec_, "a tensor is being added to an optimizer");
    if (resumed_empty_)
      detail::fail(detail::describe(added.weights), " is added after set_steps, so it would count its steps from 0: ",
                   "add the tensors first, and then call set_steps");
    detail::parameter_list::for_each_buffer(added, [&](const char* role, const tensor_view& view) {
      detail::require_usable(exec_, view);
      if (view.type != dtype::float32 && size_of(view.type) != 2)
        detail::fail("an optimizer cannot take ", detail::describe(view), " as ", role,
                     ": give float32, float16 or bfloat16");
    });
    const tensor_options& options = added.options;
    detail::require_rate("weight_decay", options.weight_decay.value_or(0));
    detail::require_rate("lr_scale", options.lr_scale);
    if (options.master != nullptr && !has_master(added.weights.type))
      detail::fail(detail::describe(added.weights), " is updated with no master copy: leave `master` out");
    for (auto i = static_cast<std::size_t>(moments()); i < options.moments.size(); ++i)
      if (options.moments[i] != nullptr)
        detail::fail(detail::describe(added.weights), " has a buffer for moment ", i, ", but this optimizer keeps ",
                     moments(), ": leave it out");
  }

  void insert(detail::parameter added, bool is_writable) {
    validate(added);
    if (const detail::parameter* tied = parameters_.find_tied(added)) {
      added.row = tied->row;
    } else if (added.weights.count != 0) {
      added.row = rows_.size();
      rows_.push_back(make_row(added));
      for_each_state(rows_.back(), [&](const float* data, std::string_view) {
        parameters_.reserve(detail::view_of(data, added.weights.count, {}));
      });
    }
    parameters_.add(added, is_writable);
  }

  row make_row(const detail::parameter& added) {
    const tensor_view &weights = added.weights, &gradients = added.gradients;
    const tensor_options& options = added.options;
    row r{
        {},
        weights.count,
        rows_.empty() ? 0 : detail::next_start(rows_.back()),
        static_cast<std::uint32_t>(parameters_.size()),
        detail::kind_of(gradients.type, storage_of(weights.type), moments() == detail::moment_count<Rule>),
        {detail::convert<float>(options.lr_scale),
         detail::convert<float>(options.weight_decay.value_or(options_.weight_decay)), may_have_steps_ ? steps() : 0}};
    const bool master = has_master(weights.type);
    r.data[detail::gradient_stream] = const_cast<void*>(gradients.data);
    r.data[master ? detail::rounded_stream : detail::exact_stream] = const_cast<void*>(weights.data);

    // All is allocated before anything is written, so that running out of memory leaves the caller's buffers alone.
    const std::size_t phase = detail::begin_of(weights) / size_of(weights.type) % 4;
    const auto buffer = [&](float* own) { return own != nullptr ? own : arena_.take(engine(), r.count, phase); };
    void** moment = r.data + detail::first_moment_stream;
    const auto kept = static_cast<std::size_t>(moments());
    if (master) r.data[detail::exact_stream] = buffer(options.master);
    for (std::size_t i = 0; i < kept; ++i) moment[i] = buffer(options.moments[i]);

    const auto is_new = [&](const float* own) { return own == nullptr || !options.keep_contents; };
    if (master && is_new(options.master)) fill_master(r, weights.type);
    for (std::size_t i = 0; i < kept; ++i)
      if (is_new(options.moments[i])) engine().zero(moment[i], r.count * sizeof(float));
    return r;
  }

  void fill_master(const row& r, dtype type) const {
    const void* weights = r.data[detail::rounded_stream];
    auto* master = static_cast<float*>(r.data[detail::exact_stream]);
    if (type == dtype::float16) {
      halfamp::cast(exec_, static_cast<const float16*>(weights), master, r.count);
    } else {
      halfamp::cast(exec_, static_cast<const bfloat16*>(weights), master, r.count);
    }
  }

  Executor exec_;
  Rule rule_;
  optimizer_options options_;
  std::unique_ptr<detail::slot> slot_;
  detail::parameter_list parameters_;
  std::vector<row> rows_;
  detail::state_arena arena_;
  bool may_have_steps_ = false;
  /// The count was set while there was no tensor to take it, and no step has followed.
  bool resumed_empty_ = false;
};

}  // namespace halfamp
