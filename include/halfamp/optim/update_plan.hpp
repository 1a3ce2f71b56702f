// An optimizer's active tensors as rows, sorted by the kernel that updates them.
#pragma once

#include <halfamp/optim/groups.hpp>
#include <halfamp/optim/parameter_list.hpp>

namespace halfamp::detail {

/// A kernel is compiled where a tensor of its types is added, so a file has only those that it uses.
template <class Engine, class Rule>
class update_plan {
 public:
  template <class Form, class Gradient>
  void offer() {
    offer<Form, Gradient, moment_count<Rule>>();
    if constexpr (has_optional_moments<Rule>) offer<Form, Gradient, 0>();
  }

  /// Does nothing while the tensors are as they were.
  void refresh(const parameter_list& parameters, const group_table<Rule>& groups) {
    if (version_ == parameters.version()) return;
    for (batch& each : batches_) each.rows.clear();
    first_const_.reset();
    for (const parameter& tensor : parameters.all()) {
      if (!tensor.is_active) continue;
      if (!tensor.has_writable_gradients && !first_const_) first_const_ = tensor.index;
      auto added = tensor.row_with<update_row<Rule>>(tensor.gradients.data);
      for (int i = 0; i < tensor.moments && i < moment_count<Rule>; ++i)
        added.data[first_moment_operand + i] = tensor.state.moments[static_cast<std::size_t>(i)].get();
      added.kind = 0;
      const std::optional<double>& decay = tensor.options.weight_decay;
      added.settings = {groups[tensor.options.group].memory(), tensor.steps, convert<float>(tensor.options.lr_scale),
                        decay ? detail::bit_cast<float>(opaque_bits(convert<float>(*decay)) << 1 >> 1) : -1.0F};
      append_row(find({tensor.weights.type, tensor.gradients.type, tensor.moments})->rows, added);
    }
    version_ = parameters.version();
  }

  /// The first active tensor whose gradients cannot be written.
  [[nodiscard]] const std::optional<std::size_t>& first_const() const { return first_const_; }

  void run(Engine& engine, step_inputs<Rule> inputs) const {
    const batch* last = nullptr;
    for (const batch& each : batches_)
      if (!each.rows.empty()) last = &each;
    inputs.is_last = true;
    if (last == nullptr) return engine.once(inputs);
    for (const batch& each : batches_) {
      inputs.is_last = &each == last;
      if (!each.rows.empty()) each.launch(engine, each.rows, inputs);
    }
  }

 private:
  struct types {
    dtype weights, gradients;
    int moments;
    bool operator==(const types&) const = default;
  };

  struct batch {
    types key;
    void (*launch)(Engine&, std::span<const update_row<Rule>>, const step_inputs<Rule>&);
    std::vector<update_row<Rule>> rows;
  };

  template <class Pass>
  static void launch(Engine& engine, std::span<const update_row<Rule>> rows, const step_inputs<Rule>& inputs) {
    engine.reduce(rows, typename Pass::maker{inputs}, inputs);
  }

  template <class Form, class Gradient, int Moments>
  void offer() {
    const types key{dtype_of<typename Form::weight>, dtype_of<Gradient>, Moments};
    if (find(key) == nullptr) batches_.push_back({key, launch<update_pass<Rule, Form, Gradient, Moments>>, {}});
  }

  batch* find(const types& key) {
    for (batch& each : batches_)
      if (each.key == key) return &each;
    return nullptr;
  }

  std::vector<batch> batches_;
  std::uint64_t version_ = 0;
  std::optional<std::size_t> first_const_;
};

}  // namespace halfamp::detail
