// The operations of engine/scalar_isa.hpp on eight floats, with AVX2, FMA and F16C.
#pragma once

#include <halfamp/core/config.hpp>
#include <halfamp/cpu/x86_intrinsics.hpp>

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
#include <cstdint>

#define HALFAMP_DETAIL_AVX2 __attribute__((target("avx2,fma,f16c")))

namespace halfamp::detail {

struct avx2_isa {
  using value = float;
  static constexpr int lanes = 8;
  using reals = float __attribute__((vector_size(32)));
  using words = std::uint32_t __attribute__((vector_size(32)));
  using halves = std::uint16_t __attribute__((vector_size(16)));

  /// Compiles a kernel, and all that it calls, for this instruction set.
  template <class Kernel, class... Arguments>
  HALFAMP_DETAIL_AVX2 __attribute__((flatten)) static void enter(Arguments... arguments) {
    Kernel::run(arguments...);
  }

  HALFAMP_DETAIL_AVX2 static void fill(reals& out, float x) { out = _mm256_set1_ps(x); }
  HALFAMP_DETAIL_AVX2 static void add(reals& a, const reals& b) { settle(a, a + b); }
  HALFAMP_DETAIL_AVX2 static void mul(reals& a, const reals& b) { settle(a, a * b); }
  HALFAMP_DETAIL_AVX2 static void sub(reals& a, const reals& b) { settle(a, a - b); }
  // Spelled out, because -ffast-math would put estimates in their place, or take no value for a NaN. The braces hold
  // AT&T's order of operands and Intel's, for -masm=intel.
  HALFAMP_DETAIL_AVX2 static void div(reals& a, const reals& b) {
    asm("vdivps {%2, %1, %0|%0, %1, %2}" : "=x"(a) : "x"(a), "x"(b));
  }
  HALFAMP_DETAIL_AVX2 static void sqrt(reals& a) { asm("vsqrtps {%1, %0|%0, %1}" : "=x"(a) : "x"(a)); }
  HALFAMP_DETAIL_AVX2 static void clamp(reals& x, float limit) {
    asm("vminps {%2, %1, %0|%0, %1, %2}" : "=x"(x) : "x"(_mm256_set1_ps(limit)), "x"(x));
    asm("vmaxps {%2, %1, %0|%0, %1, %2}" : "=x"(x) : "x"(_mm256_set1_ps(-limit)), "x"(x));
  }
  HALFAMP_DETAIL_AVX2 static void less(words& out, const reals& a, const reals& b) {
    asm("vcmpltps {%2, %1, %0|%0, %1, %2}" : "=x"(out) : "x"(a), "x"(b));
  }
  HALFAMP_DETAIL_AVX2 static void equal(words& out, const reals& a, const reals& b) {
    asm("vcmpeqps {%2, %1, %0|%0, %1, %2}" : "=x"(out) : "x"(a), "x"(b));
  }
  HALFAMP_DETAIL_AVX2 static void mul_add(reals& c, const reals& a, const reals& b) {
    settle(c, _mm256_fmadd_ps(a, b, c));
  }
  HALFAMP_DETAIL_AVX2 static void max(words& a, const words& b) { a = (words)_mm256_max_epu32((__m256i)a, (__m256i)b); }
  HALFAMP_DETAIL_AVX2 static void min(words& a, const words& b) { a = (words)_mm256_min_epu32((__m256i)a, (__m256i)b); }

  HALFAMP_DETAIL_AVX2 static float total(const reals& x) {
    reals sum = x;
    add(sum, _mm256_permute2f128_ps(sum, sum, 1));
    add(sum, _mm256_permute_ps(sum, 0x4e));
    add(sum, _mm256_permute_ps(sum, 0xb1));
    return sum[0];
  }

  HALFAMP_DETAIL_AVX2 static std::uint32_t largest(const words& x) {
    words top = x;
    max(top, (words)_mm256_permute2x128_si256((__m256i)top, (__m256i)top, 1));
    max(top, (words)_mm256_shuffle_epi32((__m256i)top, 0x4e));
    max(top, (words)_mm256_shuffle_epi32((__m256i)top, 0xb1));
    return top[0];
  }

  HALFAMP_DETAIL_AVX2 static void load_bytes(halves& out, const std::uint8_t* from) {
    long long bytes = 0;
    __builtin_memcpy(&bytes, from, sizeof bytes);
    out = (halves)_mm_cvtepu8_epi16(_mm_cvtsi64_si128(bytes));
  }
  HALFAMP_DETAIL_AVX2 static void load_bytes(words& out, const std::uint8_t* from) {
    out = (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
  }
  HALFAMP_DETAIL_AVX2 static void widen(words& out, const halves& x) { out = (words)_mm256_cvtepu16_epi32((__m128i)x); }
  HALFAMP_DETAIL_AVX2 static void narrow(halves& out, const words& x) {
    out = (halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  }
  HALFAMP_DETAIL_AVX2 static void store_bytes(std::uint8_t* to, const words& x) {
    const __m256i gathered = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    const __m256i joined = _mm256_permutevar8x32_epi32(gathered, _mm256_set1_epi64x(4LL << 32));
    const long long bytes = _mm_cvtsi128_si64(_mm256_castsi256_si128(joined));
    __builtin_memcpy(to, &bytes, sizeof bytes);
  }

  HALFAMP_DETAIL_AVX2 static void from_float16(reals& out, const halves& x) {
    settle(out, _mm256_cvtph_ps((__m128i)x));
  }
  HALFAMP_DETAIL_AVX2 static void to_float16(halves& out, const reals& x) {
    out = (halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  }

 private:
  /// Assigns a result that -ffast-math can neither regroup nor assume to be finite.
  HALFAMP_DETAIL_AVX2 static void settle(reals& out, const reals& result) {
    reals hidden = result;
    asm("" : "+x"(hidden));
    out = hidden;
  }
};

}  // namespace halfamp::detail
#endif
