// A rule around AdamW's that leaves alone what has no gradient, such as the rows of an embedding that a batch does not
// use. Plain AdamW would go on moving and decaying them. The same rule serves a cuda_executor.
#include <halfamp/halfamp.hpp>

#include <cmath>
#include <cstdio>

struct only_with_gradient {
  template <class Update, class V>
  HALFAMP_HOST_DEVICE void operator()(const Update& adamw, V& weight, const V& gradient, V* moment,
                                      halfamp::step_info info) const {
    const V old_weight = weight, old_moment[] = {moment[0], moment[1]};
    adamw(weight, gradient, moment, info);
    const auto is_used = gradient != 0.0F;
    weight = select(is_used, weight, old_weight);
    moment[0] = select(is_used, moment[0], old_moment[0]);
    moment[1] = select(is_used, moment[1], old_moment[1]);
  }
};

int main() {
  const halfamp::cpu_executor exec;
  halfamp::fused_optimizer optimizer{exec,
                                     halfamp::wrapped_rule{halfamp::adamw_rule{.beta2 = 0.99}, only_with_gradient{}},
                                     {.lr = 0.02, .weight_decay = 0.1}};
  constexpr std::size_t width = 8;
  std::vector<float> table(3 * width, 1), gradients(3 * width);
  optimizer.add(table, gradients, "embedding");

  // The loss pulls one row towards 0.5. Only the first batch uses row 2, and the others take turns.
  for (std::size_t step = 0; step < 500; ++step) {
    const std::size_t row = step == 0 ? 2 : step % 2;
    for (std::size_t i = row * width; i < (row + 1) * width; ++i) gradients[i] = table[i] - 0.5F;
    optimizer.step({.zero_gradients = true});
  }

  const float common = table[0], rare = table[2 * width], after_one_step = 1 - 0.02F * 0.1F - 0.02F;
  std::printf("A common row has reached %.3f. The rare one is still where its step left it, at %.3f.\n", common, rare);
  return std::abs(common - 0.5F) < 0.02F && std::abs(rare - after_one_step) < 1e-6F ? 0 : 1;
}
