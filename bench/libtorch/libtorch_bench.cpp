// Times unscaling, clipping and AdamW's step on libtorch's CPU tensors, by halfamp and by libtorch itself, in turns.
#include <halfamp/interop/libtorch/adamw.hpp>
#include <halfamp/interop/libtorch/grad_scaler.hpp>

#include "../../tests/support/gpt2.hpp"

#include <torch/nn/utils/clip_grad.h>

#include <chrono>
#include <cstdio>
#include <functional>

namespace {

constexpr double scale = 1024, max_norm = 1;

struct model {
  const char* name;
  int rounds;
  std::vector<at::Tensor> parameters, gradients;

  model(const char* label, const std::vector<std::size_t>& sizes, int repeats, c10::ScalarType type = c10::kFloat)
      : name(label), rounds(repeats) {
    for (const std::size_t size : sizes) {
      const auto count = static_cast<std::int64_t>(size);
      parameters.push_back(at::empty({count}, type).requires_grad_());
      gradients.push_back(parameters.back().mutable_grad() = at::empty({count}, type));
    }
  }
};

using way = std::pair<const char*, std::function<void()>>;

/// The first value of `outcome` shows whether the ways agree.
void time_in_turns(const char* task, const model& net, std::initializer_list<way> ways, const at::Tensor& outcome) {
  for (const at::Tensor& parameter : net.parameters) parameter.detach().zero_();
  for (int round = 0; round < net.rounds; ++round) {
    for (const auto& [name, run] : ways) {
      net.parameters.back().detach().zero_();
      for (const at::Tensor& gradient : net.gradients) gradient.fill_(scale);
      const auto start = std::chrono::steady_clock::now();
      run();
      const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
      std::printf(R"({"task": "%s", "model": "%s", "way": "%s", "ms": %g, "result": %g, "threads": %d})", task,
                  net.name, name, time.count(), outcome[0].item<double>(), at::get_num_threads());
      std::puts("");
    }
  }
}

void compare_unscale(const model& net) {
  const std::vector<at::Tensor>&parameters = net.parameters, &gradients = net.gradients;
  const auto unscale_by_libtorch = [&] {
    at::Tensor found_inf = at::zeros({1});
    at::_amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, at::full({1}, 1 / scale));
    return found_inf.item<float>() == 0;
  };
  halfamp::libtorch::grad_scaler scaler{halfamp::scale_rule::fixed(scale)};
  const std::initializer_list<way> ways = {
      {"halfamp",
       [&] {
         scaler.unscale(parameters, {.max_norm = max_norm});
         scaler.update();
       }},
      {"clip_grad_norm_",
       [&] {
         if (unscale_by_libtorch()) torch::nn::utils::clip_grad_norm_(parameters, max_norm);
       }},
      {"foreach",
       [&] {
         if (!unscale_by_libtorch()) return;
         const at::Tensor norm = at::stack(at::_foreach_norm(gradients)).norm();
         at::_foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp_max(1));
       }},
      {"multiply", [&] { at::_foreach_mul_(gradients, 0.5); }},
  };
  time_in_turns("unscale", net, ways, gradients.back());
}

/// Moves the bytes of a check and a step, in two passes with next to no arithmetic. `Bits` is as wide as a weight.
template <class Bits>
void bare_step(const model& net, const std::vector<at::Tensor>& states) {
  Bits seen = 0;
  for (const at::Tensor& gradient : net.gradients) {
    const auto* g = static_cast<const Bits*>(gradient.data_ptr());
    const std::int64_t count = gradient.numel();
#pragma omp parallel for simd reduction(| : seen) if (parallel : count > 1 << 16)
    for (std::int64_t i = 0; i < count; ++i) seen |= g[i];
  }
  const Bits nothing = seen == 0 ? 1 : 0;
  for (std::size_t tensor = 0; tensor < states.size(); ++tensor) {
    const auto* g = static_cast<const Bits*>(net.gradients[tensor].data_ptr());
    auto* w = static_cast<Bits*>(net.parameters[tensor].data_ptr());
    auto* state = states[tensor].data_ptr<std::int32_t>();
    const std::int64_t count = net.gradients[tensor].numel(), stride = states[tensor].stride(0);
#pragma omp parallel for simd if (parallel : count > 1 << 16)
    for (std::int64_t i = 0; i < count; ++i) {
      const Bits change = g[i] & nothing;
      w[i] ^= change;
      state[i] ^= change;
      state[stride + i] ^= change;
      if constexpr (sizeof(Bits) == 2) state[2 * stride + i] ^= change;
    }
  }
}

template <class Bits>
void compare_step(const model& net) {
  halfamp::libtorch::grad_scaler scaler{halfamp::scale_rule::fixed(scale)};
  halfamp::libtorch::adamw fused{net.parameters};
  torch::optim::AdamW plain{net.parameters};
  std::vector<at::Tensor> states;
  states.reserve(net.parameters.size());
  for (const at::Tensor& x : net.parameters)
    states.push_back(at::zeros({sizeof(Bits) == 2 ? 3 : 2, x.numel() + 176}, c10::kInt));  // rows on other cache sets
  const std::initializer_list<way> ways = {
      {"halfamp",
       [&] {
         scaler.step(fused, {.max_norm = max_norm});
         scaler.update();
       }},
      {"libtorch",
       [&] {
         torch::nn::utils::clip_grad_norm_(net.parameters, max_norm);
         plain.step();
       }},
      {"bare loops", [&] { bare_step<Bits>(net, states); }},
  };
  time_in_turns("step", net, ways, net.parameters.back());
}

}  // namespace

int main() {
  for (const model& net : {model{"GPT-2 small, 124 M", test::gpt2_sizes(), 11},
                           model{"the same, 64 wide, 1.2 M", test::gpt2_sizes(64, 8192, 1024), 201}}) {
    compare_unscale(net);
    compare_step<std::int32_t>(net);
  }
  compare_step<std::int16_t>(model{"GPT-2 small in bfloat16", test::gpt2_sizes(), 11, c10::kBFloat16});
}
