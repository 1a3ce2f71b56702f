// The only file of the example that uses halfamp.
#include "optimizers.hpp"

#include <halfamp/interop/libtorch.hpp>

#include <torch/nn/utils/clip_grad.h>

namespace {

Trainer with_libtorch(const std::vector<torch::Tensor>& parameters, const torch::optim::AdamWOptions& options) {
  const auto optimizer = std::make_shared<torch::optim::AdamW>(parameters, options);
  return {optimizer, [=] {
            torch::nn::utils::clip_grad_norm_(parameters, 1.0);
            optimizer->step();
          }};
}

template <class Size>
Trainer with_halfamp(const std::vector<torch::Tensor>& parameters, const torch::optim::AdamWOptions& options) {
  const auto optimizer = std::make_shared<halfamp::libtorch::adamw>(parameters, options, Size{});
  // bfloat16 needs no loss scale. The scaler clips, and skips a step that is not finite.
  const auto scaler = std::make_shared<halfamp::libtorch::grad_scaler>(halfamp::scale_rule::fixed(1));
  return {optimizer, [=] {
            scaler->step(*optimizer, {.max_norm = 1.0});
            scaler->update();
          }};
}

}  // namespace

const std::array<Way, 5> ways{{
    {"float32, torch::optim::AdamW", torch::kFloat, with_libtorch},
    {"bfloat16, torch::optim::AdamW", torch::kBFloat16, with_libtorch},
    {"bfloat16, halfamp full_state", torch::kBFloat16, with_halfamp<halfamp::full_state_t>},
    {"bfloat16, halfamp half_state", torch::kBFloat16, with_halfamp<halfamp::half_state_t>},
    {"bfloat16, halfamp quarter_state", torch::kBFloat16, with_halfamp<halfamp::quarter_state_t>},
}};
