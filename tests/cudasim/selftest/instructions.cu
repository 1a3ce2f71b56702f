// Integer, f32 and f64 instructions, warp operations and control flow, against plain host code.
#include <algorithm>
#include <array>
#include <bit>
#include <cfenv>
#include <cmath>
#include <numeric>

#include "common.cuh"

using i128 = __int128;
using u128 = unsigned __int128;

struct Words {
  u64 a, b, c;
};

std::vector<Words> random_words() {
  const u64 edges[] = {0,          1,          31,         32,        64, ~0ull, 1ull << 31, (1ull << 31) - 1,
                       1ull << 63, 0x7F800000, 0x7FC00000, 0x3F000000};
  std::vector<Words> words;
  for (u64 a : edges)
    for (u64 b : edges)
      for (u64 c : edges) words.push_back({a, b, c});
  std::mt19937_64 random(4);
  for (int i = 0; i < 20000; ++i) words.push_back({random(), random() >> (i % 2 ? 0 : random() % 64), random()});
  return words;
}

// Two expressions in a, b, c (64-bit), p, q, r (their low halves) and x, y, z (those as floats).
#define OPERANDS                                        \
  [[maybe_unused]] const u64 a = w.a, b = w.b, c = w.c; \
  [[maybe_unused]] const u32 p = a, q = b, r = c;       \
  [[maybe_unused]] const float x = bits_as<float>(p), y = bits_as<float>(q), z = bits_as<float>(r)
#define AGREE(device, host)           \
  check_map(                          \
      #device, random_words(),        \
      [] __device__(Words w) -> u64 { \
        OPERANDS;                     \
        return device;                \
      },                              \
      [](Words w) -> u64 {            \
        OPERANDS;                     \
        return host;                  \
      })
#define BOTH(expression) AGREE(expression, expression)

// NOLINTBEGIN(bugprone-macro-parentheses)
#define PTX3(name, instruction, Type, constraint)                                       \
  __device__ Type name(Type a, Type b, Type c) {                                        \
    Type d;                                                                             \
    asm(instruction : "=" constraint(d) : constraint(a), constraint(b), constraint(c)); \
    return d;                                                                           \
  }
// NOLINTEND(bugprone-macro-parentheses)
PTX3(ptx_bfe_signed, "bfe.s32 %0, %1, %2, %3;", u32, "r")
PTX3(ptx_bfi, "bfi.b32 %0, %1, %2, %3, 7;", u32, "r")
PTX3(ptx_lop3, "lop3.b32 %0, %1, %2, %3, 0x1A;", u32, "r")
PTX3(ptx_prmt_f4e, "prmt.b32.f4e %0, %1, %2, %3;", u32, "r")
PTX3(ptx_prmt_signs, "prmt.b32 %0, %1, %2, 0xBA98;", u32, "r")
PTX3(ptx_carry, "{ .reg .u32 t; add.cc.u32 t, %1, %2; addc.u32 %0, %3, 0; }", u32, "r")
PTX3(ptx_borrow, "{ .reg .u32 t; sub.cc.u32 t, %1, %2; subc.u32 %0, %3, 0; }", u32, "r")
PTX3(ptx_mad_carry, "{ .reg .u32 t; mad.lo.cc.u32 t, %1, %2, %3; madc.hi.u32 %0, %1, %2, 0; }", u32, "r")
PTX3(ptx_add_ftz, "add.rn.ftz.f32 %0, %1, %2;", float, "f")
PTX3(ptx_scoped_label, "{ .reg .pred t; mov.u32 %0, 7; setp.lt.u32 t, %1, %2; @!t bra done; mov.u32 %0, 9; done: }",
     u32, "r")

u32 byte_perm(u32 p, u32 q, u32 selector) {
  const auto bytes = std::bit_cast<std::array<u8, 8>>(u64{q} << 32 | p);
  return std::bit_cast<u32>(
      std::array{bytes[selector & 7], bytes[selector >> 4 & 7], bytes[selector >> 8 & 7], bytes[selector >> 12 & 7]});
}

u64 reversed(u64 a) {
  u64 result = 0;
  for (int i = 0; i < 64; ++i)
    if (a & 1ull << i) result |= 1ull << (63 - i);
  return result;
}

TEST_CASE("integer instructions") {
  BOTH(a * b + c);
  BOTH(u64(i64(int(p)) * int(q)) ^ u64{p} * r);
  BOTH(b ? a / b ^ a % b : 0);
  BOTH(int(q) && int(q) != -1 ? i64(int(p) / int(q)) * 7 + int(p) % int(q) : 0);
  BOTH(a / 1000003 + p / 7 + u16(p) / 10 + short(q) % 9);
  BOTH(a << (b & 63) ^ u64(i64(a) >> (c & 63)) ^ u32(int(p) >> (q & 31)) ^ short(p) >> (r & 15));
  BOTH(i64(short(p)) + (signed char)(q) + u8(r));
  BOTH((int(p) < int(q)) | (p < q) << 1 | (i64(a) >= i64(b)) << 2 | (short(p) > short(q)) << 3);
  BOTH(u64((u128(a) << 64 | b) + (u128(c) << 64 | a) >> 64) ^ u64((u128(a) << 64 | b) * c >> 64));
  AGREE(__umul64hi(a, b) ^ __mul64hi(a, c), u64(u128(a) * b >> 64) ^ u64(i128(i64(a)) * i64(c) >> 64));
  AGREE(__umulhi(p, q) ^ __mulhi(p, r), u32(u64{p} * q >> 32 ^ i64(int(p)) * int(r) >> 32));
  AGREE(u32(__mul24(p, q)), u32(i64(int(p << 8) >> 8) * (int(q << 8) >> 8)));
  AGREE(u32(min(int(p), int(q))) + max(a, b), u32(std::min<int>(p, q)) + std::max(a, b));
  AGREE(__usad(p, q, r), u32(std::max(p, q) - std::min(p, q) + r));
  AGREE(__popcll(a) + 99 * __clz(q) + 9999 * __clzll(b),
        std::popcount(a) + 99 * std::countl_zero(q) + 9999 * std::countl_zero(b));
  AGREE(__ffs(q) + 99 * __ffsll(b), __builtin_ffs(q) + 99 * __builtin_ffsll(b));
  AGREE(__brevll(a) ^ __brev(q), reversed(a) ^ reversed(q) >> 32);
  AGREE(__byte_perm(p, q, r), byte_perm(p, q, r));
  AGREE(__funnelshift_l(p, p, r), std::rotl(p, r & 31));
  AGREE(__funnelshift_rc(p, q, r), u32((u64{q} << 32 | p) >> std::min(r, 32u)));
  AGREE(__dp4a(p, 0x01020304u, r), u32(r + 4 * u8(p) + 3 * u8(p >> 8) + 2 * u8(p >> 16) + (p >> 24)));
  AGREE(ptx_bfe_signed(p, q & 15, (r & 15) + 1), u32(int(p << (31 - (q & 15) - (r & 15))) >> (31 - (r & 15))));
  AGREE(ptx_bfi(p, q, r & 31), (q & ~(127u << (r & 31))) | (p & 127) << (r & 31));
  AGREE(ptx_lop3(p, q, r), ((p & q) | r) ^ p);
  AGREE(ptx_prmt_f4e(p, q, r), u32((u64{q} << 32 | p) >> 8 * (r & 3)));
  AGREE(ptx_prmt_signs(p, q, r), (p >> 7 & 0x01010101) * 255);
  AGREE(ptx_carry(p, q, r), u32(r + (p + q < p)));
  AGREE(ptx_borrow(p, q, r), u32(r - (p < q)));
  AGREE(ptx_mad_carry(p, q, r), (u64{p} * q + r) >> 32);
  AGREE(ptx_scoped_label(p, q, 0) + 10 * ptx_scoped_label(q, r, 0), (p < q ? 9 : 7) + (q < r ? 90 : 70));
}

// Directed rounding without the host's rounding modes: correct the nearest value if it overshot.
float round_down(long double exact) {
  return float(exact) > exact ? std::nextafter(float(exact), -INFINITY) : float(exact);
}
float round_up(long double exact) { return -round_down(-exact); }
float round_to_zero(long double exact) { return exact < 0 ? round_up(exact) : round_down(exact); }
float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0f, x) : x; }
int to_int(double x) { return x != x ? 0 : int(std::clamp<double>(x, INT32_MIN, INT32_MAX)); }

TEST_CASE("f32 and f64 instructions") {
  BOTH(key(x + y) << 32 ^ key(x / y));
  BOTH(key(sqrtf(x)) << 32 ^ key(fmaf(x, y, z)));
  BOTH(key(bits_as<double>(a) / bits_as<double>(c)) ^ key(sqrt(bits_as<double>(b))));
  BOTH(key(float(bits_as<double>(a))) ^ key(double(y)));
  BOTH(key(float(i64(b))) << 32 ^ key(float(a)) ^ key(double(b)) ^ key(double(int(r))));
  BOTH(key(floorf(x)) << 32 ^ key(ceilf(y)) ^ key(truncf(z)) << 16 ^ key(rintf(x)));
  BOTH(key(copysignf(x, y)) << 32 ^ key(fabsf(z)));
  BOTH((x < y) | (x >= y) << 1 | !(x <= y) << 2 | (x != y) << 3 | isfinite(x) << 4 | isnan(y) << 5 |
       bool(isinf(z)) << 6);
  AGREE(key(fmaxf(x, y)), key(x != x ? y : y != y ? x : x == y ? bits_as<float>(p & q) : std::max(x, y)));
  AGREE(key(__fmul_rd(x, y)) << 32 ^ key(__fmul_ru(x, y)),
        key(round_down(1.0L * x * y)) << 32 ^ key(round_up(1.0L * x * y)));
  AGREE(key(__fdiv_rz(x, y)), key(round_to_zero(1.0L * x / y)));
  AGREE(key(__fsqrt_ru(x)), key(round_up(std::sqrt(1.0L * x))));
  AGREE(key(__double2float_rd(bits_as<double>(a))), key(round_down(bits_as<double>(a))));
  AGREE(key(__ll2float_rz(b)) << 32 ^ key(__uint2float_ru(p)), key(round_to_zero(i64(b))) << 32 ^ key(round_up(p)));
  AGREE(u32(__float2int_rn(x)) ^ u64(__float2int_rd(y)) << 32, u32(to_int(std::rint(x))) ^ u64(to_int(std::floor(y)))
                                                                                               << 32);
  AGREE(key(__saturatef(x)), key(x > 0 ? std::min(x, 1.0f) : 0.0f));
  AGREE(key(ptx_add_ftz(x, y, z)), key(flushed(flushed(x) + flushed(y))));
}

#define CLOSE(T, device, host, tolerance)                                        \
  do {                                                                           \
    const auto got = map_on_device<T>(inputs, [] __device__(double in) -> T {    \
      const T x = in;                                                            \
      return device;                                                             \
    });                                                                          \
    double worst = 0;                                                            \
    for (size_t i = 0; i < got.size(); ++i) {                                    \
      const long double x = T(inputs[i]), error = std::abs(got[i] / (host) - 1); \
      if (!(error <= worst)) worst = error == error ? error : INFINITY;          \
    }                                                                            \
    CHECK_MESSAGE(worst < tolerance, #device);                                   \
  } while (0)

TEST_CASE("the device math library agrees with libm") {
  std::vector<double> inputs;
  for (double x = 1e-3; x < 80; x *= 1.003) inputs.push_back(x);
  CLOSE(float, expf(x), std::exp(x), 3e-7);
  CLOSE(float, logf(x), std::log(x), 3e-7);
  CLOSE(float, powf(0.999f, x * 128), std::pow(0.999f, x * 128), 6e-7);
  CLOSE(float, sinf(x * 65536), std::sin(x * 65536), 3e-7);
  CLOSE(float, tanhf(x), std::tanh(x), 3e-7);
  CLOSE(float, expm1f(-x), std::expm1(-x), 3e-7);
  CLOSE(float, rsqrtf(x), 1 / std::sqrt(x), 3e-7);
  CLOSE(float, __fdividef(3, x), 3 / x, 3e-7);
  CLOSE(float, __expf(x), std::exp(x), 2e-5);
  CLOSE(double, pow(0.999, x * 128), std::pow(0.999, x * 128), 6e-16);
  CLOSE(double, exp(x), std::exp(x), 6e-16);
  CLOSE(double, log(x), std::log(x), 6e-16);
  CLOSE(double, rsqrt(x), 1 / std::sqrt(x), 6e-16);
  CLOSE(double, cos(x * 0x1p40), std::cos(x * 0x1p40), 6e-16);
}

// Each thread t of full warps evaluates the expression; `lane` is t % 32 and `base` is t - lane.
#define ACROSS(device, host)                                   \
  do {                                                         \
    std::vector<int> threads(256);                             \
    std::iota(threads.begin(), threads.end(), 0);              \
    check_map(                                                 \
        #device, threads,                                      \
        [] __device__(int t) -> u64 {                          \
          [[maybe_unused]] int lane = t % 32;                  \
          return device;                                       \
        },                                                     \
        [](int t) -> u64 {                                     \
          [[maybe_unused]] int lane = t % 32, base = t - lane; \
          return host;                                         \
        });                                                    \
  } while (0)

__device__ __noinline__ int exchange_across_branches(int t) {
  __shared__ int slots[256];
  if (t % 2) {
    slots[t] = t * 3;
    __syncwarp();
    return slots[t - 1];
  }
  slots[t] = t * 5;
  asm volatile("bar.warp.sync 0xffffffff;" ::: "memory");
  return slots[t + 1];
}

__device__ int sum_in_warp(int t) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0u, t) + __reduce_min_sync(~0u, -t);
#else
  return 31 * (t & ~31) + 496 - 31;
#endif
}

TEST_CASE("warp and block operations") {
  ACROSS(__shfl_sync(~0u, t, 5), base + 5);
  ACROSS(__shfl_sync(~0u, t, 11, 8), t / 8 * 8 + 3);
  ACROSS(__shfl_up_sync(~0u, t, 3, 16), lane % 16 < 3 ? t : t - 3);
  ACROSS(__shfl_down_sync(~0u, u64(t) << 30, 3, 16), u64(lane % 16 > 12 ? t : t + 3) << 30);
  ACROSS(__shfl_xor_sync(~0u, t, 9), t ^ 9);
  ACROSS(lane < 16 ? __shfl_xor_sync(0xFFFF, t, 1) : __shfl_xor_sync(0xFFFF0000, -t, 2), lane < 16 ? t ^ 1 : -(t ^ 2));
  ACROSS(__ballot_sync(~0u, lane % 4 == 1), 0x22222222);
  ACROSS(__all_sync(~0u, t != 40) + 2 * __any_sync(~0u, t == 70), (base != 32) + 2 * (base == 64));
  ACROSS(__match_any_sync(~0u, t / 4), 15u << (lane & ~3));
  ACROSS(sum_in_warp(t), 31 * base + 496 - 31);
  ACROSS(__syncthreads_count(t % 3 == 0), 86);
  ACROSS(__syncthreads_or(t == 200) + 2 * __syncthreads_and(t != 200), 1);
  ACROSS(exchange_across_branches(t), t % 2 ? (t - 1) * 5 : (t + 1) * 3);
}

struct Triple {
  char tag;
  double weight;
  short digits[5];
};

__host__ __device__ __noinline__ Triple shifted(Triple triple, int by) {
  for (short& digit : triple.digits) digit = short(digit + by);
  triple.weight *= triple.digits[by % 5];
  return triple;
}

__host__ __device__ __noinline__ int twice(int x) { return 2 * x; }
__host__ __device__ __noinline__ int squared(int x) { return x * x; }

__host__ __device__ int calls_and_loops(int t) {
  int table[16];
  for (int i = 0; i < 16; ++i) table[i] = i * t;
  for (int n = t + 1; n != 1; n = n % 2 ? 3 * n + 1 : n / 2) table[n % 16] += n;
  int (*volatile function)(int) = t % 3 ? twice : squared;
  const Triple triple = t % 2 ? shifted({'a', 0.5, {1, 2, 3, 4, 5}}, t) : Triple{'b', 2, {}};
  return table[t % 16] + function(t) + triple.tag + int(triple.weight) + triple.digits[4];
}

TEST_CASE("divergent loops, local arrays, direct and indirect calls") {
  ACROSS(calls_and_loops(t), calls_and_loops(t));
}

struct Tallies {
  int sum, least;
  u32 wrapped, bits, lock, guarded;
  u64 swapped;
  float real;
  double precise;
};

__global__ void tally(Tallies* out) {
  __shared__ int block_sum;
  const int t = int((blockIdx.y * gridDim.x + blockIdx.x) * 60 + (threadIdx.z * 4 + threadIdx.y) * 5 + threadIdx.x);
  if (t % 60 == 0) block_sum = 0;
  __syncthreads();
  atomicAdd(&block_sum, t);
  __syncthreads();
  if (t % 60 == 0) atomicAdd(&out->sum, block_sum);
  atomicMin(&out->least, 100 - t);
  atomicInc(&out->wrapped, 99);
  atomicOr(&out->bits, 1u << t % 20);
  atomicAdd(&out->real, 0.25f);
  atomicAdd(&out->precise, 0.5);
  for (u64 seen = 0, expected = 1; seen != expected;)
    expected = seen, seen = atomicCAS(&out->swapped, expected, expected + 3);
  while (atomicExch(&out->lock, 1)) {
  }  // lanes of one warp compete for this lock
  __threadfence();
  *static_cast<volatile u32*>(&out->guarded) = *static_cast<volatile u32*>(&out->guarded) + 1;
  __threadfence();
  atomicExch(&out->lock, 0);
}

TEST_CASE("atomics and a spin lock, on a three-dimensional block") {
  const Buffer<Tallies> out(std::vector<Tallies>(1));
  tally<<<dim3(3, 2), dim3(5, 4, 3)>>>(out.data());
  const Tallies got = out.host()[0];
  CHECK(got.sum == 359 * 360 / 2);
  CHECK(got.least == -259);
  CHECK(got.wrapped == 60);
  CHECK(got.bits == 0xFFFFF);
  CHECK(got.real == 90);
  CHECK(got.precise == 180);
  CHECK(got.swapped == 1080);
  CHECK(got.guarded == 360);
}
