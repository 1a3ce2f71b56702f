// The file that brings halfamp's CUDA kernels into a libtorch program.
#include <c10/cuda/CUDAGuard.h>

#include "libtorch/support.hpp"

TEST_CASE("a scaler from a file that g++ compiled works in one that nvcc compiled, on any device") {
  CHECK_UNARY(halfamp::detail::aten::make_cuda_passes.load() != nullptr);
  auto scaler = test::plain_scaler(4);
  const auto here = test::tensor({12}), on_host = test::tensor({16}).cpu();
  CHECK_EQ(scaler.unscale_gradients({here, on_host}).norm, 5);
  CHECK_EQ(test::values(here), test::numbers{3});
  CHECK_EQ(test::values(on_host), test::numbers{4});
}

TEST_CASE("the kernels follow libtorch's current stream" *
          doctest::skip(std::getenv("HALFAMP_TEST_DEVICE") == nullptr)) {
  const auto device = test::device();
  auto scaler = test::plain_scaler(4);
  for (int round = 0; round < 4; ++round) {
    const c10::cuda::CUDAStreamGuard on_stream{c10::cuda::getStreamFromPool()};
    const auto gradient = at::zeros({1 << 26}, device);
    for (int i = 0; i < 200; ++i) gradient.add_(1);  // which keeps the stream busy
    CHECK_EQ(scaler.unscale_gradients({gradient}, {.max_norm = 1e9}).norm, doctest::Approx(50 << 13));
    CHECK_EQ(gradient.max().item<float>(), 50);
    scaler.update();
  }
}
