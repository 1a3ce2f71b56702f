// Kernels of the kind that a mixed-precision training library is made of.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cub/block/block_reduce.cuh>
#include <deque>

#include "common.cuh"

constexpr int kTensors = 1500, kThreads = 128;

struct TensorTable {  // 18 KB, passed by value
  const __half* data[kTensors];
  int size[kTensors];
};

struct Summary {
  double squares;
  float amax;
  int nonfinite;
};

struct Merge {
  __device__ Summary operator()(Summary a, Summary b) const {
    return {a.squares + b.squares, fmaxf(a.amax, b.amax), a.nonfinite + b.nonfinite};
  }
};

__global__ void __launch_bounds__(kThreads)
    summarize(const __grid_constant__ TensorTable table, Summary* partials, unsigned* ticket, Summary* result) {
  using Reduce = cub::BlockReduce<Summary, kThreads>;
  __shared__ Reduce::TempStorage scratch;
  __shared__ bool last;
  Summary mine{};
  const auto add = [&](float x) { mine = Merge{}(mine, isfinite(x) ? Summary{x * x, fabsf(x), 0} : Summary{0, 0, 1}); };
  for (int t = int(blockIdx.x); t < kTensors; t += int(gridDim.x)) {
    const int packs = table.size[t] / 8;
    for (int i = int(threadIdx.x); i < packs; i += kThreads) {
      const uint4 pack = __ldcs(reinterpret_cast<const uint4*>(table.data[t]) + i);
      for (u32 word : {pack.x, pack.y, pack.z, pack.w}) {
        const float2 pair = __half22float2(bits_as<__half2>(word));
        add(pair.x);
        add(pair.y);
      }
    }
    if (const int i = packs * 8 + int(threadIdx.x); i < table.size[t]) add(table.data[t][i]);
  }
  mine = Reduce(scratch).Reduce(mine, Merge{});
  if (threadIdx.x == 0) {
    partials[blockIdx.x] = mine;
    __threadfence();
    last = atomicInc(ticket, gridDim.x - 1) == gridDim.x - 1;
  }
  __syncthreads();
  if (!last) return;
  mine = Reduce(scratch).Reduce(threadIdx.x < gridDim.x ? partials[threadIdx.x] : Summary{}, Merge{});
  if (threadIdx.x == 0) *result = mine;
}

TEST_CASE("multi-tensor norm, amax and finiteness in one launch") {
  std::mt19937 random(5);
  std::deque<Buffer<__half>> tensors;
  TensorTable table;
  Summary expected{};
  u64 packed_bytes = 0;
  for (int t = 0; t < kTensors; ++t) {
    std::vector<__half> values(t % 100 ? 1 + random() % 70 : 5003);
    for (__half& value : values) {
      const float x = random() % 5000 ? float(int(random() % 2001) - 1000) / 16.0f : random() % 2 ? NAN : -INFINITY;
      value = x;
      if (!std::isfinite(x))
        ++expected.nonfinite;
      else
        expected.squares += x * x, expected.amax = std::max(expected.amax, std::abs(x));
    }
    table.data[t] = tensors.emplace_back(values).data();
    table.size[t] = int(values.size());
    packed_bytes += values.size() / 8 * 16;
  }
  REQUIRE(expected.nonfinite > 0);
  const Buffer<Summary> partials(37), result(1);
  const Buffer<unsigned> ticket(std::vector<unsigned>{0});
  for (int repeat = 0; repeat < 2; ++repeat) {
    take_counters();
    summarize<<<37, kThreads>>>(table, partials.data(), ticket.data(), result.data());
    const Summary got = result.host()[0];
    CHECK(got.squares == expected.squares);
    CHECK(got.amax == expected.amax);
    CHECK(got.nonfinite == expected.nonfinite);
    const Counters totals = take_counters();
    CHECK(totals.launches == 1);
    CHECK(totals.atomics == 37);
    CHECK(totals.wide == packed_bytes);
  }
}

struct AdamState {
  int step;
  float inverse_scale;
};

__global__ void advance(AdamState* state) { ++state->step; }

__global__ void adam(float* weights, float* mean, float* variance, const __half* gradients, __nv_bfloat16* model,
                     int count, const AdamState* state, float rate) {
  const float first = 1 - powf(0.9f, float(state->step)), second = float(1 - pow(0.999, double(state->step)));
  for (int i = int(blockIdx.x * blockDim.x + threadIdx.x); i < count; i += int(gridDim.x * blockDim.x)) {
    const float g = float(gradients[i]) * state->inverse_scale;
    mean[i] = 0.9f * mean[i] + 0.1f * g;
    variance[i] = 0.999f * variance[i] + 0.001f * g * g;
    model[i] = weights[i] -= rate * (mean[i] / first) / (sqrtf(variance[i] / second) + 1e-8f);
  }
}

TEST_CASE("fused Adam, captured once and replayed") {
  constexpr int kCount = 3001;
  const Buffer<float> weights(std::vector<float>(kCount, 1)), mean(std::vector<float>(kCount, 0)),
      variance(std::vector<float>(kCount, 0));
  const Buffer<__half> gradients(kCount);
  const Buffer<__nv_bfloat16> model(kCount);
  const Buffer<AdamState> state(std::vector<AdamState>{{0, 1 / 1024.0f}});
  __half* staging;
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t step;
  OK(cudaMallocHost(&staging, kCount * sizeof(__half)));
  OK(cudaStreamCreate(&stream));

  float rate = 0.01f;
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudaMemcpyAsync(gradients.data(), staging, kCount * sizeof(__half), cudaMemcpyHostToDevice, stream));
  advance<<<1, 1, 0, stream>>>(state.data());
  adam<<<4, 256, 0, stream>>>(weights.data(), mean.data(), variance.data(), gradients.data(), model.data(), kCount,
                              state.data(), rate);
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiate(&step, graph));
  OK(cudaGraphDestroy(graph));
  CHECK(state.host()[0].step == 0);

  std::mt19937 random(6);
  std::vector<double> w(kCount, 1), m(kCount), v(kCount);
  for (int t = 1; t <= 10; ++t) {
    for (int i = 0; i < kCount; ++i) {
      staging[i] = std::normal_distribution<float>(0, 300)(random);
      const double g = float(staging[i]) / 1024.0;
      m[i] = 0.9 * m[i] + 0.1 * g;
      v[i] = 0.999 * v[i] + 0.001 * g * g;
      w[i] -= rate * (m[i] / (1 - std::pow(0.9, t))) / (std::sqrt(v[i] / (1 - std::pow(0.999, t))) + 1e-8);
    }
    OK(cudaGraphLaunch(step, stream));
    OK(cudaStreamSynchronize(stream));
  }
  const auto got = weights.host();
  const auto rounded = model.host();
  int wrong = 0;
  for (int i = 0; i < kCount; ++i)
    wrong += !(std::abs(got[i] - w[i]) < 1e-6) || rounded[i] != __float2bfloat16_rn(got[i]);
  CHECK(wrong == 0);
  OK(cudaGraphExecDestroy(step));
  OK(cudaStreamDestroy(stream));
  OK(cudaFreeHost(staging));
}
