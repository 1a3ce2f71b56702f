// What the optimizers' cases share.
#pragma once

#include "support/executor.hpp"

#include <map>

namespace test {

/// One clean or bad step on gradients that are not scaled.
template <class Optimizer>
void step(const executor& exec, Optimizer& optimizer, int times = 1) {
  halfamp::loss_scaler scaler{exec, halfamp::scale_rule::fixed(1)};
  for (int i = 0; i < times; ++i) {
    optimizer.step(scaler.check(optimizer.gradients()));
    scaler.update();
  }
}

/// To a few roundings of floats near 1.
inline void check_close(const std::vector<double>& got, const std::vector<double>& expected, double tolerance = 1e-6) {
  REQUIRE_EQ(got.size(), expected.size());
  INFO(got, " against ", expected);
  for (std::size_t i = 0; i < got.size(); ++i)
    CHECK_UNARY(is_finite(got[i]) && std::fabs(got[i] - expected[i]) < tolerance);
}

using saved_state = std::map<std::string, std::vector<float>>;

template <class Optimizer>
saved_state state_of(const Optimizer& optimizer) {
  saved_state state;
  for (const auto& view : optimizer.state_views()) {
    state[view.name].resize(view.count);
    copy(state[view.name].data(), view.data, view.count * sizeof(float));
  }
  return state;
}

/// Weights and gradients whose types are chosen at run time.
class any_buffer {
 public:
  any_buffer(halfamp::dtype type, const std::vector<double>& values, std::size_t offset = 0)
      : type(type),
        size_(values.size()),
        block_(allocate((offset + size_) * size_of(type))),
        data_(static_cast<std::byte*>(block_.get()) + offset * size_of(type)) {
    write(values);
  }

  halfamp::dtype type;

  [[nodiscard]] void* data() const { return data_; }

  void write(const std::vector<double>& values) const {
    halfamp::with_dtype(type, [&]<class T>() { copy(data_, elements<T>(values).data(), size_ * sizeof(T)); });
  }

  [[nodiscard]] std::vector<double> values() const {
    return halfamp::with_dtype(type, [&]<class T>() {
      std::vector<T> stored(size_);
      copy(stored.data(), data_, size_ * sizeof(T));
      return doubles(stored);
    });
  }

 private:
  std::size_t size_;
  std::shared_ptr<void> block_;
  void* data_;
};

inline constexpr halfamp::dtype weight_types[] = {halfamp::dtype::float32, halfamp::dtype::float16,
                                                  halfamp::dtype::bfloat16};

}  // namespace test
