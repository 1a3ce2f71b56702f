// fp8 SIDE: times quantizing of a square bfloat16 matrix beside the bare loops, and prints a line of JSON for each
// instruction set and number of copies.
#include "../support/timing.hpp"
#include "bare_narrow.hpp"

#include <halfamp/fp8.hpp>

#include <random>

namespace {

using e4m3 = halfamp::float8_e4m3;

/// Aligned to 64 bytes, as PyTorch's tensors are.
template <class T>
std::shared_ptr<T> make_tensor(std::size_t count) {
  return {static_cast<T*>(std::aligned_alloc(64, (count * sizeof(T) + 63) / 64 * 64)), std::free};
}

void time_all(std::size_t side) {
  const halfamp::matrix_shape shape{.rows = side, .columns = side};
  const std::size_t count = side * side, bytes = halfamp::mx_tiled_bytes(side, side);
  const auto wide = make_tensor<halfamp::bfloat16>(count);
  const auto narrow = make_tensor<e4m3>(count), other = make_tensor<e4m3>(count);
  const auto scales = make_tensor<std::uint8_t>(bytes), other_scales = make_tensor<std::uint8_t>(bytes);
  auto* source = wide.get();
  e4m3 *target = narrow.get(), *transposed = other.get();
  const halfamp::mx_matrix<e4m3> plain{target, scales.get()}, turned{transposed, other_scales.get()};
  std::mt19937 random;
  std::normal_distribution<float> normal;
  for (std::size_t i = 0; i < count; ++i) source[i] = i < 65521 ? halfamp::bfloat16{normal(random)} : source[i - 65521];

  using enum halfamp::instruction_set;
  for (const auto set : {avx512, avx2, neon}) {
    if (!is_supported(set)) continue;
    const halfamp::cpu_executor exec{0, set};
    auto scaler = halfamp::make_delayed_scaler<e4m3>(exec);
    std::vector<std::function<void()>> rivals{
        [&] {
          scaler.quantize(source, target, count);
          scaler.update();
        },
        [&] { (void)halfamp::quantize(exec, source, target, count); },
        [&] { halfamp::quantize_blocks(exec, source, target, scales.get(), count); },
        [&] {
          scaler.quantize(source, target, transposed, shape);
          scaler.update();
        },
        [&] { (void)halfamp::quantize(exec, source, target, transposed, shape); },
        [&] { halfamp::quantize_blocks(exec, source, shape, plain, turned); }};
    for (const std::size_t ahead : {0, 512, 2048}) {
      rivals.emplace_back([=] { bench::bare_narrow(source, target, count, ahead); });
      rivals.emplace_back([=] { bench::bare_narrow_twice(source, target, transposed, count, ahead); });
    }
    const auto seconds = bench::median_seconds(rivals, 15);
    for (const int copies : {1, 2}) {
      const double* ours = &seconds[copies == 1 ? 0 : 3];
      std::printf(R"({"set": "%s", "copies": %d, "delayed": %g, "current": %g, "blocks": %g, "limit": %g})"
                  "\n",
                  std::string{name_of(set)}.c_str(), copies, ours[0], ours[1], ours[2],
                  std::min({seconds[5 + copies], seconds[7 + copies], seconds[9 + copies]}));
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: fp8 SIDE\n", stderr);
    return 2;
  }
  time_all(std::stoull(argv[1]));
}
