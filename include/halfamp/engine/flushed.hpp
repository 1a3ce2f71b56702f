// Arithmetic on one register in which subnormals are zeros, going in and coming out. A CPU takes up to a hundred times
// as long over a subnormal, and an optimizer's moments decay into that range wherever gradients are zero.
#pragma once

#include <halfamp/engine/scalar_isa.hpp>

namespace halfamp::detail {

/// On the host it needs `float_mode<true>`. Processors disagree about a result that reaches the least normal value
/// only by rounding. x86 rounds to 24 bits and then looks, and the others are made to do the same.
template <class Isa>
struct flushed {
  using reals = typename Isa::reals;

#ifdef __CUDA_ARCH__
  HALFAMP_DETAIL_INLINE static void add(reals& a, const reals& b) {
    asm("add.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  }
  HALFAMP_DETAIL_INLINE static void sub(reals& a, const reals& b) {
    asm("sub.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  }
  HALFAMP_DETAIL_INLINE static void sqrt(reals& a) { asm("sqrt.rn.ftz.f32 %0, %0;" : "+f"(a)); }

  /// Twice the product is rounded to 24 bits even at the border, and halving it is exact or gives zero.
  HALFAMP_DETAIL_INLINE static void mul(reals& a, const reals& b) {
    float twice = b;
    add(twice, b);
    asm("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(twice) : "f"(a));
    asm("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    if (fabsf(twice) <= 0x1p-125F) asm("mul.rz.ftz.f32 %0, %1, 0f3F000000;" : "=f"(a) : "f"(twice));
  }

  /// In 24 bits, a quotient is a power of two only if the mantissas are equal.
  HALFAMP_DETAIL_INLINE static void div(reals& a, const reals& b) {
    const bool mantissas_differ = (to_bits(a) ^ to_bits(b)) << 9 != 0;
    asm("div.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    if (mantissas_differ && fabsf(a) == 0x1p-126F) a = detail::bit_cast<float>(to_bits(a) & 0x80000000U);
  }
#else
  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE static void add(reals& a, const reals& b) { Isa::add(a, b); }
  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE static void sub(reals& a, const reals& b) { Isa::sub(a, b); }
  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE static void div(reals& a, const reals& b) { Isa::div(a, b); }
  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE static void sqrt(reals& a) { Isa::sqrt(a); }

  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE static void mul(reals& a, const reals& b) {
#ifdef __aarch64__
    // Arm looks before it rounds. Twice the product shows where that has lost the least normal value.
    using words = typename Isa::words;
    reals twice = b, border;
    Isa::add(twice, b);
    Isa::mul(twice, a);
    Isa::fill(border, 0x1p-125F);
    words is_border;
    Isa::equal(is_border, __builtin_bit_cast(reals, __builtin_bit_cast(words, twice) & 0x7fffffffU), border);
    Isa::mul(a, b);
    a = __builtin_bit_cast(reals, __builtin_bit_cast(words, a) | (is_border & 0x00800000U));
#else
    Isa::mul(a, b);
#endif
  }
#endif
};

}  // namespace halfamp::detail
