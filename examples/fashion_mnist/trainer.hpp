// A custom training loop with halfamp: autocast, a loss scaler, and a fused optimizer with master weights.
#pragma once

#include "data.hpp"
#include "network.hpp"

#include <functional>
#include <numeric>
#include <span>

struct Batch {
  Matrix images;
  std::vector<int> labels;
};

inline Batch gather(const Examples& examples, std::span<const int> indices) {
  using Image = Eigen::Map<const Eigen::Matrix<std::uint8_t, pixels, 1>>;
  Batch batch{Matrix(pixels, std::ssize(indices)), {}};
  for (const std::size_t index : indices) {
    batch.images.col(std::ssize(batch.labels)) = Image{&examples.images[index * pixels]}.cast<float>() / 255;
    batch.labels.push_back(examples.labels[index]);
  }
  return batch;
}

/// Shuffled batches that depend on the step alone, so that a resumed run sees the same ones.
class Batches {
 public:
  static constexpr int size = 128;

  explicit Batches(const Examples& examples) : examples_(&examples), order_(examples.labels.size()) {}

  [[nodiscard]] int per_epoch() const { return (examples_->size() + size - 1) / size; }

  /// Ranks each take a part of the batch.
  Batch at(int step, int rank = 0, int ranks = 1) {
    if (const int epoch = step / per_epoch(); epoch != std::exchange(epoch_, epoch)) {
      std::iota(order_.begin(), order_.end(), 0);
      std::shuffle(order_.begin(), order_.end(), std::mt19937(epoch));
    }
    const int first = step % per_epoch() * size, count = std::min(size, examples_->size() - first);
    const int begin = count * rank / ranks, end = count * (rank + 1) / ranks;
    return gather(*examples_, std::span{order_}.subspan(first + begin, end - begin));
  }

 private:
  const Examples* examples_;
  std::vector<int> order_;
  int epoch_ = -1;
};

/// The share of right answers. Call it inside the network's autocast scope.
inline double accuracy(Network& network, const Examples& examples) {
  const halfamp::module_mode_guard evaluating{network, /*training=*/false};
  Batches batches{examples};
  int right = 0;
  for (int step = 0; step < batches.per_epoch(); ++step) {
    const Batch batch = batches.at(step);
    const Matrix logits = network.forward(batch.images).load(network.exec);
    for (Eigen::Index i = 0, guess = 0; i < logits.cols(); ++i) {
      logits.col(i).maxCoeff(&guess);
      right += guess == batch.labels[static_cast<std::size_t>(i)] ? 1 : 0;
    }
  }
  return static_cast<double>(right) / examples.size();
}

/// Make it, and run it, inside one autocast scope.
struct Trainer {
  using Watcher = std::function<void(const halfamp::pending<halfamp::verdict>&)>;

  halfamp::cpu_executor exec;
  Network network{exec};
  halfamp::loss_scaler<halfamp::cpu_executor> scaler;
  halfamp::sgd<halfamp::cpu_executor> optimizer{exec, {.momentum = 0.9}};
  /// Of the latest step.
  float loss = 0;

  explicit Trainer(const halfamp::scale_rule& rule) : scaler(exec, rule) {
    network.for_each_parameter([&](const char* name, Parameter& p) {
      halfamp::with_dtype<float, halfamp::float16, halfamp::bfloat16>(p.value.type(), [&]<class T>() {
        optimizer.add(static_cast<T*>(p.value.data()), static_cast<T*>(p.gradient.data()), p.value.size(), name);
      });
    });
  }

  /// Leaves the scaled gradients in the network.
  void forward_and_backward(const Batch& batch) {
    const Tensor logits = network.forward(batch.images);
    const Loss result = [&] {
      const auto in_float = halfamp::disable_amp();
      return cross_entropy(exec, logits, batch.labels, scaler.scale());
    }();
    loss = result.value;
    network.backward(result.gradient.load(exec));
  }

  /// `progress` runs from 0 to 1, and the learning rate from 0.05 to 0. `watch` gets the verdict before the scale
  /// moves.
  halfamp::pending<halfamp::verdict> step(const Batch& batch, double progress, const Watcher& watch = {}) {
    forward_and_backward(batch);
    auto verdict = scaler.check(optimizer.gradients());
    if (watch) watch(verdict);
    optimizer.set_lr(0.05 * (1 - progress));
    optimizer.step(verdict);
    scaler.update();
    return verdict;
  }
};

/// The default interval of 2000 steps is longer than these runs, in which the scale should meet its limit.
inline constexpr halfamp::scale_rule short_run_rule{.growth_interval = 200};
