// The five ways of training that the example compares.
#pragma once

#include <torch/optim/adamw.h>
#include <torch/types.h>

#include <functional>

struct Trainer {
  std::shared_ptr<torch::optim::Optimizer> optimizer;
  /// Clips the gradients to a norm of 1, and updates the weights.
  std::function<void()> step;
};

struct Way {
  const char* name;
  /// Of the weights and their gradients.
  torch::Dtype type;
  Trainer (*make)(const std::vector<torch::Tensor>& parameters, const torch::optim::AdamWOptions& options);
};

extern const std::array<Way, 5> ways;
