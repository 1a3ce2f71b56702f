// The operations of engine/scalar_isa.hpp on sixteen floats, with AVX-512.
#pragma once

#include <halfamp/cpu/avx2.hpp>

#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
#define HALFAMP_DETAIL_AVX512 __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")))

namespace halfamp::detail {

struct avx512_isa {
  using value = float;
  static constexpr int lanes = 16;
  using reals = float __attribute__((vector_size(64)));
  using words = std::uint32_t __attribute__((vector_size(64)));
  using halves = std::uint16_t __attribute__((vector_size(32)));
  /// For blocks that are shorter than a pack.
  using narrower = avx2_isa;

  // Intrinsics come in their masked forms: the plain ones make g++ 12 warn of an uninitialised value in its header.
  static constexpr __mmask16 all = 0xffff;

  template <class Kernel, class... Arguments>
  HALFAMP_DETAIL_AVX512 __attribute__((flatten)) static void enter(Arguments... arguments) {
    Kernel::run(arguments...);
  }

  HALFAMP_DETAIL_AVX512 static void fill(reals& out, float x) { out = _mm512_set1_ps(x); }
  HALFAMP_DETAIL_AVX512 static void add(reals& a, const reals& b) { settle(a, a + b); }
  HALFAMP_DETAIL_AVX512 static void mul(reals& a, const reals& b) { settle(a, a * b); }
  HALFAMP_DETAIL_AVX512 static void sub(reals& a, const reals& b) { settle(a, a - b); }
  // Spelled out, as for AVX2.
  HALFAMP_DETAIL_AVX512 static void div(reals& a, const reals& b) {
    asm("vdivps {%2, %1, %0|%0, %1, %2}" : "=v"(a) : "v"(a), "v"(b));
  }
  HALFAMP_DETAIL_AVX512 static void sqrt(reals& a) { asm("vsqrtps {%1, %0|%0, %1}" : "=v"(a) : "v"(a)); }
  HALFAMP_DETAIL_AVX512 static void clamp(reals& x, float limit) {
    asm("vminps {%2, %1, %0|%0, %1, %2}" : "=v"(x) : "v"(_mm512_set1_ps(limit)), "v"(x));
    asm("vmaxps {%2, %1, %0|%0, %1, %2}" : "=v"(x) : "v"(_mm512_set1_ps(-limit)), "v"(x));
  }
  HALFAMP_DETAIL_AVX512 static void less(words& out, const reals& a, const reals& b) {
    __mmask16 lanes_set;
    asm("vcmpltps {%2, %1, %0|%0, %1, %2}" : "=k"(lanes_set) : "v"(a), "v"(b));
    out = (words)_mm512_movm_epi32(lanes_set);
  }
  HALFAMP_DETAIL_AVX512 static void equal(words& out, const reals& a, const reals& b) {
    __mmask16 lanes_set;
    asm("vcmpeqps {%2, %1, %0|%0, %1, %2}" : "=k"(lanes_set) : "v"(a), "v"(b));
    out = (words)_mm512_movm_epi32(lanes_set);
  }
  HALFAMP_DETAIL_AVX512 static void mul_add(reals& c, const reals& a, const reals& b) {
    settle(c, _mm512_fmadd_ps(a, b, c));
  }
  HALFAMP_DETAIL_AVX512 static void max(words& a, const words& b) {
    a = (words)_mm512_maskz_max_epu32(all, (__m512i)a, (__m512i)b);
  }
  HALFAMP_DETAIL_AVX512 static void min(words& a, const words& b) {
    a = (words)_mm512_maskz_min_epu32(all, (__m512i)a, (__m512i)b);
  }

  HALFAMP_DETAIL_AVX512 static float total(const reals& x) {
    avx2_isa::reals sum = _mm512_extractf32x8_ps(x, 0);
    avx2_isa::add(sum, _mm512_extractf32x8_ps(x, 1));
    return avx2_isa::total(sum);
  }

  HALFAMP_DETAIL_AVX512 static std::uint32_t largest(const words& x) {
    auto top = (avx2_isa::words)_mm512_extracti32x8_epi32((__m512i)x, 0);
    avx2_isa::max(top, (avx2_isa::words)_mm512_extracti32x8_epi32((__m512i)x, 1));
    return avx2_isa::largest(top);
  }

  HALFAMP_DETAIL_AVX512 static void load_bytes(halves& out, const std::uint8_t* from) {
    __m128i bytes;
    __builtin_memcpy(&bytes, from, sizeof bytes);
    out = (halves)_mm256_cvtepu8_epi16(bytes);
  }
  HALFAMP_DETAIL_AVX512 static void load_bytes(words& out, const std::uint8_t* from) {
    out = (words)_mm512_maskz_cvtepu8_epi32(all, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  HALFAMP_DETAIL_AVX512 static void widen(words& out, const halves& x) {
    out = (words)_mm512_maskz_cvtepu16_epi32(all, (__m256i)x);
  }
  HALFAMP_DETAIL_AVX512 static void narrow(halves& out, const words& x) {
    out = (halves)_mm512_maskz_cvtepi32_epi16(all, (__m512i)x);
  }
  HALFAMP_DETAIL_AVX512 static void store_bytes(std::uint8_t* to, const words& x) {
    const __m128i bytes = _mm512_maskz_cvtepi32_epi8(all, (__m512i)x);
    __builtin_memcpy(to, &bytes, sizeof bytes);
  }

  HALFAMP_DETAIL_AVX512 static void from_float16(reals& out, const halves& x) {
    settle(out, _mm512_maskz_cvtph_ps(all, (__m256i)x));
  }
  HALFAMP_DETAIL_AVX512 static void to_float16(halves& out, const reals& x) {
    out = (halves)_mm512_maskz_cvtps_ph(all, x, _MM_FROUND_TO_NEAREST_INT);
  }

 private:
  HALFAMP_DETAIL_AVX512 static void settle(reals& out, const reals& result) {
    reals hidden = result;
    asm("" : "+v"(hidden));
    out = hidden;
  }
};

}  // namespace halfamp::detail
#endif
