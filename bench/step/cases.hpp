// What the CPU and the CUDA benchmark share: their arguments and their output.
#pragma once

#include <halfamp/halfamp.hpp>

#include "../../tests/support/gpt2.hpp"

#include <cstdio>
#include <map>
#include <random>

namespace bench {

using figures = std::map<std::string, double>;

/// A model is "gpt2", "gpt2*TIMES" (each tensor that much larger), or "TENSORSxELEMENTS".
inline std::vector<std::size_t> sizes_of(const std::string& model) {
  if (!model.starts_with("gpt2"))
    return std::vector<std::size_t>(std::stoul(model), std::stoul(model.substr(model.find('x') + 1)));
  auto sizes = test::gpt2_sizes();
  for (std::size_t& size : sizes) size *= model == "gpt2" ? 1 : std::stoul(model.substr(5));
  return sizes;
}

/// Normal values, to repeat through a tensor.
template <class T>
std::vector<T> noise(float deviation) {
  std::mt19937 random{0};
  std::vector<T> values(1 << 16);
  for (T& value : values) value = T{deviation * std::normal_distribution<float>{}(random)};
  return values;
}

/// Runs `measure(T{}, operation, sizes)` for the arguments OPERATION MODEL DTYPE, and prints the figures that it
/// returns as a JSON object.
template <class Measure>
int run(int argc, char** argv, const Measure& measure) {
  if (argc < 4) return std::fputs("run.py starts this program\n", stderr), 2;
  const auto type = halfamp::precision_policy::from_name(argv[3]).compute_dtype();
  const figures found = halfamp::with_dtype<float, halfamp::float16, halfamp::bfloat16>(
      type, [&]<class T>() { return measure(T{}, argv[1], sizes_of(argv[2])); });
  char before = '{';
  for (const auto& [name, value] : found)
    std::printf("%c\"%s\": %.9g", std::exchange(before, ','), name.c_str(), value);
  std::puts("}");
  return 0;
}

}  // namespace bench
