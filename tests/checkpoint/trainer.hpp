// A small run that uses all that a checkpoint holds, and what else the cases share.
#pragma once

#include "support/executor.hpp"

#include <halfamp/interop/safetensors.hpp>

#include <fstream>
#include <sstream>

namespace test {

namespace fs = std::filesystem;

inline const fs::path version_1_sample = HALFAMP_TESTS_FOLDER "/checkpoint/sample_v1.safetensors";
inline const fs::path half_sample = HALFAMP_TESTS_FOLDER "/checkpoint/sample_v1_half.safetensors";
inline const fs::path quarter_sample = HALFAMP_TESTS_FOLDER "/checkpoint/sample_v1_quarter.safetensors";

/// A new folder, which is removed at the end.
struct folder {
  fs::path path = fs::temp_directory_path() / ("halfamp-checkpoint-" + std::to_string(std::random_device{}()));
  fs::path file = path / "run.safetensors";

  folder() { fs::create_directory(path); }
  folder(const folder&) = delete;
  folder& operator=(const folder&) = delete;
  ~folder() { fs::remove_all(path); }

  [[nodiscard]] std::ptrdiff_t files() const { return std::distance(fs::directory_iterator{path}, {}); }
};

inline std::string contents_of(const fs::path& file) {
  std::ostringstream text;
  text << std::ifstream{file, std::ios::binary}.rdbuf();
  return text.str();
}

inline const fs::path& write(const fs::path& file, const std::string& contents) {
  fs::remove(file);  // ext4 waits for the disk when a file is emptied and written anew
  std::ofstream{file, std::ios::binary} << contents;
  return file;
}

/// The bits of some memory of the executor's.
inline std::string bits_at(const void* data, std::size_t bytes) {
  std::string bits(bytes, '\0');
  if (bytes != 0) copy(bits.data(), data, bytes);
  return bits;
}

/// An optimizer's state as its public calls show it, with no help from a checkpoint.
template <class Optimizer>
std::map<std::string, std::string> state_of(const Optimizer& optimizer) {
  std::map<std::string, std::string> state{{"steps", std::to_string(optimizer.steps())}};
  for (const auto& array : optimizer.state_arrays()) state[array.name] = bits_at(array.data, array.bytes());
  for (std::size_t i = 0; i < optimizer.gradients().size(); ++i)
    state["steps of " + std::string{optimizer.gradients()[i].name}] +=
        std::to_string(optimizer.tensor_steps(i)) + (optimizer.is_active(i) ? " active" : " inactive");
  return state;
}

/// Weights that chase a target, which moves with the step. The loss is the sum of their squared distances from it.
template <class T>
struct chaser {
  buffer<T> weights, gradients;

  explicit chaser(std::size_t count, double start = 1)
      : weights(elements<T>(std::vector(count, start))), gradients(std::vector<T>(count)) {}

  /// The gradients are exact before they are rounded to their type, so no compiler flag changes them.
  double backward(std::int64_t step, double scale) const {
    std::vector<double> values = weights.values();
    double loss = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double distance = values[i] - static_cast<double>((7 * i + 3 * static_cast<std::size_t>(step)) % 11) / 8;
      loss += distance * distance;
      values[i] = 2 * distance * scale;
    }
    gradients.write(elements<T>(values));
    return loss;
  }

  [[nodiscard]] std::string bits() const { return bits_at(weights.data(), weights.size() * sizeof(T)); }
};

struct trainer_setup {
  halfamp::adamw_options options = {.lr = 0.05};
  /// The table begins with 4 rows, and has 5 from step 4 on.
  std::size_t rows = 4;
  bool backwards = false;
  double start = 1;
  halfamp::state_size size = halfamp::full_state;
};

using any_adamw = halfamp::adamw<executor, halfamp::state_size>;
inline constexpr halfamp::state_size all_sizes[] = {halfamp::full_state, halfamp::half_state, halfamp::quarter_state};

/// Changes each setting only once, so that a resumed run has it from the checkpoint alone.
struct trainer {
  executor exec = make_executor();
  halfamp::loss_scaler<executor> scaler{exec, {.initial = 64, .growth_interval = 4}};
  any_adamw optimizer;
  chaser<halfamp::float16> matrix;
  chaser<float> bias;
  chaser<halfamp::bfloat16> table;
  std::size_t bias_index = 1, table_index;
  double loss = 0;

  explicit trainer(const trainer_setup& setup = {})
      : optimizer(exec, setup.options, setup.size),
        matrix(35, setup.start),
        bias(5, setup.start),
        table(3 * setup.rows, setup.start),
        table_index(setup.backwards ? 0 : 2) {
    const std::size_t head = optimizer.add_group({.lr = 0.02});
    for (std::size_t index = 0; index < 3; ++index) {
      if (index == table_index) {
        optimizer.add(table.weights, table.gradients, "table", {.group = head, .shape = {setup.rows, 3}});
      } else if (index == bias_index) {
        optimizer.add(bias.weights, bias.gradients, "fc.bias", {.weight_decay = 0.5, .lr_scale = 2});
      } else {
        optimizer.add(matrix.weights, matrix.gradients, "fc.weight", {.shape = {5, 7}});
      }
    }
    optimizer.keep_average(0.5);
  }

  void run_until(std::int64_t end) {
    for (std::int64_t step = scaler.state().steps; step < end; ++step) {
      if (step == 1) {
        optimizer.set_lr(0.1 / 3);
        optimizer.set_options({.lr = 0.03, .beta1 = 0.7, .beta2 = 0.95, .eps = 0.01, .weight_decay = 0.2}, 1);
        optimizer.keep_average(0.9);
      }
      if (step == 2 || step == 8) optimizer.set_active(bias_index, step == 8);
      if (step == 4) grow();
      const double scale = step == 3 ? 0x1p40 : scaler.scale();  // which overflows
      loss = matrix.backward(step, scale) + bias.backward(step, scale) + table.backward(step, scale);
      optimizer.step(scaler.check(optimizer.gradients()));
      scaler.update();
    }
  }

  void save(const fs::path& file) const { halfamp::save_checkpoint(file, optimizer, scaler); }
  void load(const fs::path& file) { halfamp::load_checkpoint(file, optimizer, scaler); }

  [[nodiscard]] std::map<std::string, std::string> state() const {
    auto all = state_of(optimizer);
    all["weights"] = matrix.bits() + bias.bits() + table.bits();
    all["scaler"] = to_text(scaler.state());
    for (const std::size_t group : {0, 1}) {
      const halfamp::adamw_options o = optimizer.options(group);
      for (const double value : {o.lr, o.beta1, o.beta2, o.eps, o.weight_decay, static_cast<double>(o.seed)})
        all["options"] += std::to_string(bits_of(value)) + ' ';
    }
    return all;
  }

 private:
  void grow() {
    const chaser<halfamp::bfloat16> grown{15, 0.25};
    const buffer<std::int64_t> sources{2, -1, 0, 0, 3};
    optimizer.resize(table_index, grown.weights, grown.gradients,
                     halfamp::resize_options{.row_length = 3, .sources = {sources.data(), sources.size()}});
    table = grown;
  }
};

/// The name of the first part in which two states differ.
inline std::string difference(const std::map<std::string, std::string>& a,
                              const std::map<std::string, std::string>& b) {
  const auto [in_a, in_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end());
  return in_a != a.end() ? in_a->first : in_b != b.end() ? in_b->first : "";
}

}  // namespace test

#define CHECK_SAME_STATE(a, b) CHECK_EQ(test::difference(a, b), std::string{})
