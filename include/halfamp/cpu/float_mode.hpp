// Puts the calling thread's floating-point unit in a known mode for a scope.
#pragma once

#include <halfamp/core/config.hpp>

#include <cstdint>

namespace halfamp::detail {

/// Rounding to nearest and no traps, with subnormals as zeros if `Flushes`. Linking with -ffast-math turns subnormals
/// off in every thread, and a program may trap overflows, which are an everyday outcome here.
template <bool Flushes>
class float_mode {
 public:
  float_mode() : saved_(read()) {
    if (differs()) write(wanted);
  }

  float_mode(const float_mode&) = delete;
  float_mode& operator=(const float_mode&) = delete;

  ~float_mode() {
    if (differs()) write(saved_);
  }

 private:
  // The memory clobbers keep the scope's arithmetic, which starts and ends in memory, between the two writes.
#if defined(__x86_64__)
  using word = std::uint32_t;
  static constexpr word wanted = Flushes ? 0x9fc0 : 0x1f80, mode_bits = 0xffc0;
  static word read() {
    word mode = 0;
    asm volatile("stmxcsr %0" : "=m"(mode));
    return mode;
  }
  static void write(word mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#elif defined(__aarch64__)
  using word = std::uint64_t;
  static constexpr word wanted = Flushes ? 1 << 24 : 0, mode_bits = ~word{0};
  static word read() {
    word mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(word mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  // Other processors keep the caller's mode.
  using word = std::uint32_t;
  static constexpr word wanted = 0, mode_bits = 0;
  static word read() { return 0; }
  static void write(word) {}
#endif

  [[nodiscard]] bool differs() const { return (saved_ & mode_bits) != wanted; }

  word saved_;
};

/// IEEE 754's default.
using default_float_mode = float_mode<false>;

}  // namespace halfamp::detail
