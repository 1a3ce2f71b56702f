// What the test suites have in common.
#pragma once

#include <doctest/doctest.h>

#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include "../cudasim.h"

#define OK(...) REQUIRE((__VA_ARGS__) == cudaSuccess)

using cudasim::Counters, cudasim::take_counters;

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = unsigned long long;
using i64 = long long;

template <class To, class From>
__host__ __device__ To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class T>
class Buffer {
 public:
  explicit Buffer(size_t count) : count_(count) { OK(cudaMalloc(&data_, count * sizeof(T))); }
  explicit Buffer(const std::vector<T>& host) : Buffer(host.size()) {
    OK(cudaMemcpy(data_, host.data(), count_ * sizeof(T), cudaMemcpyHostToDevice));
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { cudaFree(data_); }

  T* data() const { return data_; }
  std::vector<T> host() const {
    std::vector<T> copy(count_);
    OK(cudaMemcpy(copy.data(), data_, count_ * sizeof(T), cudaMemcpyDeviceToHost));
    return copy;
  }

 private:
  T* data_;
  size_t count_;
};

template <class In, class Out, class F>
__global__ void map_kernel(const In* in, Out* out, size_t count, F f) {
  const size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) out[i] = f(in[i]);
}

template <class Out, class In, class F>
std::vector<Out> map_on_device(const std::vector<In>& inputs, F f) {
  const Buffer<In> in(inputs);
  const Buffer<Out> out(inputs.size());
  map_kernel<<<(inputs.size() + 255) / 256, 256>>>(in.data(), out.data(), inputs.size(), f);
  OK(cudaGetLastError());
  return out.host();
}

// Requires `device` on the device to give exactly what `host` gives on the host.
template <class In, class Device, class Host>
void check_map(const char* what, const std::vector<In>& inputs, Device device, Host host) {
  const std::vector<u64> got = map_on_device<u64>(inputs, device);
  size_t first = 0;
  while (first + 1 < inputs.size() && got[first] == u64(host(inputs[first]))) ++first;
  INFO(doctest::String(what), " at input ", first);
  CHECK(got[first] == u64(host(inputs[first])));
}

// Results are compared as bits, with all NaNs alike.
__host__ __device__ inline u64 key(float x) { return x != x ? ~0ull : bits_as<u32>(x); }
__host__ __device__ inline u64 key(double x) { return x != x ? ~0ull : bits_as<u64>(x); }
