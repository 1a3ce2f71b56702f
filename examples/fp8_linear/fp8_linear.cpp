// fp8_linear [FOLDER]: trains the demo's network with FP8 linear layers, and compares it with float32.
#include "layer.hpp"
#include "trainer.hpp"

#include <cstdio>

namespace {

/// Multiplies what the FP8 buffers hold, and sums in float, as tensor cores do. Eigen's matrices are column-major, so
/// each is the transpose of the row-major one in the same memory.
struct Cpu {
  template <class T>
  using Buffer = std::vector<T>;

  halfamp::cpu_executor exec;

  static const auto* address(const auto& buffer) { return buffer.data(); }

  template <class A, class B>
  void multiply(const Factor<A>& a, const Factor<B>& b, float* result) const {
    const Matrix left = held(b), right = held(a);
    Eigen::Map<Matrix>{result, left.cols(), right.cols()}.noalias() =
        *a.inverse_scale * *b.inverse_scale * left.transpose() * right;
  }

  template <class Fp8>
  [[nodiscard]] Matrix held(const Factor<Fp8>& factor) const {
    Matrix values(factor.columns, factor.rows);
    halfamp::cast(exec, factor.values, values.data(), factor.rows * factor.columns);
    return values;
  }
};

/// The FP8 layer with its float weights and bias, which begin as those of a layer of the demo.
struct Layer {
  Matrix weight, bias, weight_gradient = weight, bias_gradient = bias;
  Fp8Linear<Cpu> linear;

  Layer(const Cpu& cpu, const Linear& demo, int* nonfinite)
      : weight(demo.weight.value.load(cpu.exec).transpose()),
        bias(demo.bias.value.load(cpu.exec)),
        linear(cpu, weight.rows(), weight.cols(), nonfinite) {}

  Matrix forward(const Matrix& x, bool training) {
    Matrix y(weight.cols(), x.cols());
    linear.forward(x.data(), x.cols(), weight.data(), y.data(), training);
    return y.colwise() + bias.col(0);
  }

  void backward(const Matrix& y_gradient, float* x_gradient) {
    linear.backward(y_gradient.data(), x_gradient, weight_gradient.data());
    bias_gradient = y_gradient.rowwise().sum();
  }
};

struct Fp8Trainer {
  Cpu cpu;
  int nonfinite = 0;
  Layer fc1, fc2;
  halfamp::loss_scaler<halfamp::cpu_executor> scaler{cpu.exec, halfamp::scale_rule::fixed(1)};
  halfamp::sgd<halfamp::cpu_executor> optimizer{cpu.exec, {.momentum = 0.9}};

  explicit Fp8Trainer(const Network& demo) : fc1(cpu, demo.fc1, &nonfinite), fc2(cpu, demo.fc2, &nonfinite) {
    for (Layer* layer : {&fc1, &fc2}) {
      optimizer.add(layer->weight.data(), layer->weight_gradient.data(), layer->weight.size());
      optimizer.add(layer->bias.data(), layer->bias_gradient.data(), layer->bias.size());
    }
  }

  void step(const Batch& batch, double progress) {
    nonfinite = 0;
    const Matrix hidden = fc1.forward(batch.images, true).cwiseMax(0);
    const Tensor logits{cpu.exec, fc2.forward(hidden, true), halfamp::dtype::float32};
    Matrix of_hidden(hidden.rows(), hidden.cols());
    fc2.backward(cross_entropy(cpu.exec, logits, batch.labels, 1).gradient.load(cpu.exec), of_hidden.data());
    fc1.backward((hidden.array() > 0).select(of_hidden, 0), nullptr);

    optimizer.set_lr(0.05 * (1 - progress));
    optimizer.step(scaler.check(optimizer.gradients(), {.skip_if = &nonfinite}));
    scaler.update();
    fc1.linear.update_scales();
    fc2.linear.update_scales();
  }

  double accuracy(const Examples& examples) {
    Batches batches{examples};
    int right = 0;
    for (int step = 0; step < batches.per_epoch(); ++step) {
      const Batch batch = batches.at(step);
      const Matrix logits = fc2.forward(fc1.forward(batch.images, false).cwiseMax(0), false);
      for (Eigen::Index i = 0, guess = 0; i < logits.cols(); ++i) {
        logits.col(i).maxCoeff(&guess);
        right += guess == batch.labels[static_cast<std::size_t>(i)] ? 1 : 0;
      }
    }
    return static_cast<double>(right) / examples.size();
  }
};

}  // namespace

int main(int argc, char** argv) try {
  const Task task = load_task(argc > 1 ? argv[1] : "");
  Trainer in_float{halfamp::scale_rule::fixed(1)};
  Fp8Trainer in_fp8{in_float.network};
  Batches batches{task.train};
  const int steps = 3 * batches.per_epoch();
  for (int step = 0; step < steps; ++step) {
    const Batch batch = batches.at(step);
    in_float.step(batch, static_cast<double>(step) / steps);
    in_fp8.step(batch, static_cast<double>(step) / steps);
  }
  const double of_float = 100 * accuracy(in_float.network, task.test), of_fp8 = 100 * in_fp8.accuracy(task.test);
  std::printf("Test accuracy on %s after 3 epochs: %.2f%% in float32, %.2f%% in FP8.\n", task.name.c_str(), of_float,
              of_fp8);
  return of_fp8 >= of_float - 0.5 ? 0 : 1;
} catch (const std::exception& problem) {
  std::fprintf(stderr, "error: %s\n", problem.what());
  return 1;
}
