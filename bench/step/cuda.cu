// cuda OPERATION MODEL DTYPE: times check, unscale, accumulate, the whole step or an unchecked one beside a
// device-to-device copy that moves as many bytes, and a check beside a Thrust reduction of each tensor. steady.hpp and
// sizes.hpp have the other operations. A time runs until the device has finished.
#include <halfamp/cuda.cuh>

#include "sizes.hpp"
#include "steady.hpp"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <thrust/execution_policy.h>
#include <thrust/transform_reduce.h>

namespace {

void check(cudaError_t status) { halfamp::detail::check_cuda(status, "the benchmark's CUDA call"); }

template <class T>
std::shared_ptr<T> allocate(std::size_t count) {
  T* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(T)));
  return {data, cudaFree};
}

struct device {
  halfamp::cuda_executor exec;

  template <class T>
  static std::vector<std::shared_ptr<T>> tensors(const std::vector<std::size_t>& sizes, float deviation = 1) {
    const std::vector<T> noise = bench::noise<T>(deviation);
    std::vector<std::shared_ptr<T>> made;
    for (const std::size_t size : sizes) {
      T* data = made.emplace_back(allocate<T>(size)).get();
      for (std::size_t i = 0; i < size; i += noise.size())
        check(cudaMemcpy(data + i, noise.data(), std::min(noise.size(), size - i) * sizeof(T), cudaMemcpyDefault));
    }
    return made;
  }

  /// Several calls are queued before each wait, as they are in training.
  static constexpr int calls = 10;
  static void wait() { check(cudaDeviceSynchronize()); }

  static double bytes_in_use() {
    std::size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total));
    return static_cast<double>(total - free);
  }

  /// One copy, which reads and writes as many bytes as a check and a step do.
  static auto limits(const auto&, const auto&, const std::vector<std::size_t>& sizes,
                     const std::vector<halfamp::state_array>& state) {
    std::size_t bytes = 0;
    for (const std::size_t size : sizes) bytes += size * (size_of(state[0].format) == 4 ? 3 : 4);
    for (const auto& array : state) bytes += array.bytes();
    const std::function<void()> copy = [bytes, spare = allocate<char>(2 * bytes)] {
      check(cudaMemcpyAsync(spare.get() + bytes, spare.get(), bytes, cudaMemcpyDeviceToDevice));
    };
    return std::array{std::vector{copy}};
  }
};

struct square {
  template <class T>
  __host__ __device__ float operator()(T x) const {
    return static_cast<float>(x) * static_cast<float>(x);
  }
};

template <class T>
bench::figures measure(const halfamp::cuda_executor& exec, const std::string& operation,
                       const std::vector<std::size_t>& sizes) {
  using native = std::conditional_t<sizeof(T) == 4, float,
                                    std::conditional_t<std::is_same_v<T, halfamp::float16>, __half, __nv_bfloat16>>;
  const bool checks = operation == "check" || operation == "step", unscales = operation == "unscale";
  const bool steps = operation == "step" || operation == "unchecked", accumulates = operation == "accumulate";
  const std::vector<std::size_t> none;
  const auto gradients = device::tensors<T>(sizes), weights = device::tensors<T>(steps ? sizes : none);
  const auto sums = device::tensors<float>(accumulates ? sizes : none);
  halfamp::loss_scaler scaler{exec, halfamp::scale_rule::fixed(1)};
  halfamp::adamw optimizer{exec};
  halfamp::tensor_list list, sum_list;
  const std::size_t each = (checks ? sizeof(T) : 0) + (steps         ? 28
                                                       : accumulates ? sizeof(T) + 8
                                                       : unscales    ? 2 * sizeof(T)
                                                                     : 0);
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (steps) optimizer.add(weights[i].get(), gradients[i].get(), sizes[i]);
    if (!steps) list.add(gradients[i].get(), sizes[i]);
    if (accumulates) sum_list.add(sums[i].get(), sizes[i]);
    bytes += sizes[i] * each;
  }
  const auto spare = allocate<char>(bytes);

  constexpr int calls = device::calls;
  const auto batch = [](auto call) {
    return [=] {
      for (int i = 0; i < calls; ++i) call();
      device::wait();
    };
  };
  std::vector<std::function<void()>> rivals;
  rivals.emplace_back(batch([&] {
    if (accumulates) return halfamp::accumulate(exec, sum_list, list);
    if (steps && !checks) return optimizer.step();
    if (steps) {
      optimizer.step(scaler.check(optimizer.gradients(), {.max_norm = 1}));
    } else {
      (void)(unscales ? scaler.unscale(list, {.allow_float16 = true}) : scaler.check(list));
    }
    scaler.update();
  }));
  rivals.emplace_back(batch(
      [&] { check(cudaMemcpyAsync(spare.get() + bytes / 2, spare.get(), bytes / 2, cudaMemcpyDeviceToDevice)); }));
  if (operation == "check" && sizes.size() < 1000)
    rivals.emplace_back(batch([&] {
      for (std::size_t i = 0; i < sizes.size(); ++i) {
        const auto* data = reinterpret_cast<const native*>(gradients[i].get());
        (void)thrust::transform_reduce(thrust::device, data, data + sizes[i], square{}, 0.0F, cuda::std::plus<>{});
      }
    }));
  const auto seconds = bench::median_seconds(rivals, 7);
  if (scaler.state().skipped_steps != 0) std::abort();
  bench::figures figures{{"halfamp", seconds[0] / calls}, {"limit", seconds[1] / calls}};
  if (seconds.size() > 2) figures["thrust"] = seconds[2] / calls;
  return figures;
}

}  // namespace

int main(int argc, char** argv) {
  return bench::run(argc, argv, []<class T>(T, const auto& operation, const auto& sizes) {
    const device machine;
    if (std::string_view{operation} == "sizes") return bench::time_sizes(machine, sizes);
    const auto steady = bench::time_steady<T>(machine, operation, sizes);
    return steady ? *steady : measure<T>(machine.exec, operation, sizes);
  });
}
