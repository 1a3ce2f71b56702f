// What the docs' libtorch snippets take for granted. It is only declared, since they are compiled and not run.
#pragma once

#include <halfamp/interop/libtorch.hpp>
#include <halfamp/report.hpp>

#include <torch/nn/modules/linear.h>
#include <torch/serialize.h>

namespace docs {

extern std::vector<std::pair<torch::Tensor, torch::Tensor>> data;
extern torch::optim::Optimizer& optimizer;
extern torch::nn::Linear net;
torch::Tensor criterion(const torch::Tensor&, const torch::Tensor&);

}  // namespace docs
