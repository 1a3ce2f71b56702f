// The layer of ../fp8_linear on a GPU, which hands the same buffers to cuBLASLt. It checks the three products against
// sums of what those buffers hold, and against the products of the floats.
#include "../fp8_linear/layer.hpp"

#include <halfamp/cuda.cuh>

#include <cublasLt.h>
#include <thrust/device_vector.h>

#include <cmath>
#include <cstdio>
#include <random>

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasLtGetStatusString(status));
}

template <class Fp8>
constexpr cudaDataType cuda_type = std::is_same_v<Fp8, halfamp::float8_e4m3> ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;

struct Gpu {
  template <class T>
  using Buffer = thrust::device_vector<T>;

  halfamp::cuda_executor exec{cudaStreamLegacy};
  cublasLtHandle_t handle = nullptr;
  mutable Buffer<char> workspace = Buffer<char>(32 << 20);

  Gpu() { check(cublasLtCreate(&handle)); }
  Gpu(const Gpu&) = delete;
  ~Gpu() { cublasLtDestroy(handle); }

  template <class T>
  static const T* address(const Buffer<T>& buffer) {
    return buffer.data().get();
  }

  /// cuBLASLt's matrices are column-major, so each is the transpose of ours, and its A is our b. It needs every side
  /// to be a multiple of 16.
  template <class A, class B>
  void multiply(const Factor<A>& a, const Factor<B>& b, float* result) const {
    cublasLtMatmulDescOpaque_t product;
    check(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    const auto set = [&](cublasLtMatmulDescAttributes_t name, auto value) {
      check(cublasLtMatmulDescSetAttribute(&product, name, &value, sizeof value));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b.inverse_scale);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a.inverse_scale);

    const auto layout = [](cudaDataType type, std::size_t rows, std::size_t columns) {
      cublasLtMatrixLayoutOpaque_t made;
      check(cublasLtMatrixLayoutInit(&made, type, columns, rows, static_cast<std::int64_t>(columns)));
      return made;
    };
    auto of_a = layout(cuda_type<A>, a.rows, a.columns), of_b = layout(cuda_type<B>, b.rows, b.columns);
    auto of_result = layout(CUDA_R_32F, a.rows, b.rows);
    const float one = 1, zero = 0;
    check(cublasLtMatmul(handle, &product, &one, b.values, &of_b, a.values, &of_a, &zero, result, &of_result, result,
                         &of_result, nullptr, workspace.data().get(), workspace.size(), exec.stream()));
  }
};

template <class T>
std::vector<T> on_host(const T* values, std::size_t count) {
  std::vector<T> copy(count);
  check(cudaMemcpy(copy.data(), values, count * sizeof(T), cudaMemcpyDefault));
  return copy;
}

/// The norm of a matrix's difference from the sums of `term(row, column, k)`, over the norm of those.
template <class Term>
double distance(const float* result, std::size_t rows, std::size_t columns, std::size_t terms, const Term& term) {
  const std::vector<float> got = on_host(result, rows * columns);
  double difference = 0, norm = 0;
  for (std::size_t at = 0; at < got.size(); ++at) {
    double sum = 0;
    for (std::size_t k = 0; k < terms; ++k) sum += term(at / columns, at % columns, k);
    difference += std::pow(got[at] - sum, 2);
    norm += sum * sum;
  }
  return std::sqrt(difference / norm);
}

/// Also measures each product against what the buffers hold.
struct CheckedGpu : Gpu {
  mutable std::vector<double> from_buffers;

  template <class A, class B>
  void multiply(const Factor<A>& a, const Factor<B>& b, float* result) const {
    Gpu::multiply(a, b, result);
    const auto left = on_host(a.values, a.rows * a.columns);
    const auto right = on_host(b.values, b.rows * b.columns);
    const double scale = on_host(a.inverse_scale, 1)[0] * on_host(b.inverse_scale, 1)[0];
    from_buffers.push_back(distance(result, a.rows, b.rows, a.columns, [&](auto i, auto j, auto k) {
      return scale * static_cast<float>(left[i * a.columns + k]) * static_cast<float>(right[j * b.columns + k]);
    }));
  }
};

/// The simulator of the tests has no cuBLASLt.
bool has_fp8_products() {
  cudaDeviceProp device{};
  return std::getenv("CUDASIM") == nullptr && cudaGetDeviceProperties(&device, 0) == cudaSuccess &&
         10 * device.major + device.minor >= 89;
}

}  // namespace

int main() try {
  if (!has_fp8_products()) {
    std::puts("This example needs a GPU of compute capability 8.9 or later.");
    return 77;
  }
  constexpr std::size_t batch = 192, inputs = 96, outputs = 160;
  std::mt19937 random{0};
  const auto drawn = [&](std::size_t count, float deviation) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>{0, deviation}(random);
    return values;
  };
  const auto x = drawn(batch * inputs, 3), w = drawn(outputs * inputs, 0.1F), dy = drawn(batch * outputs, 1e-3F);
  const Gpu::Buffer<float> device_x(x), device_w(w), device_dy(dy);
  Gpu::Buffer<float> results(dy.size() + x.size() + w.size());
  float *y = results.data().get(), *dx = y + dy.size(), *dw = dx + x.size();

  const CheckedGpu gpu;
  Fp8Linear layer{gpu, inputs, outputs};
  for (int step = 0; step < 2; ++step) {  // the first one finds the delayed scales
    gpu.from_buffers.clear();
    layer.forward(Gpu::address(device_x), batch, Gpu::address(device_w), y);
    layer.backward(Gpu::address(device_dy), dx, dw);
    layer.update_scales();
  }

  const double from_floats[] = {
      distance(y, batch, outputs, inputs,
               [&](auto i, auto j, auto k) { return x[i * inputs + k] * w[j * inputs + k]; }),
      distance(dx, batch, inputs, outputs,
               [&](auto i, auto j, auto k) { return dy[i * outputs + k] * w[k * inputs + j]; }),
      distance(dw, outputs, inputs, batch,
               [&](auto i, auto j, auto k) { return dy[k * outputs + i] * x[k * inputs + j]; })};
  const char* names[] = {"output", "input's gradient", "weight's gradient"};
  bool passed = true;
  for (int i = 0; i < 3; ++i) {
    std::printf("The %s is off by %.1e from the FP8 buffers' product, and by %.3f from the floats'.\n", names[i],
                gpu.from_buffers[i], from_floats[i]);
    // Tensor cores keep about 14 bits of a partial sum. Rounding to E4M3 and E5M2 costs about 0.06.
    passed = passed && gpu.from_buffers[i] < 2e-3 && from_floats[i] < 0.08;
  }
  return passed ? 0 : 1;
} catch (const std::exception& problem) {
  std::fprintf(stderr, "error: %s\n", problem.what());
  return 1;
}
