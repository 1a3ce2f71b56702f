// Arithmetic on packs of floats, lane by lane. Each operation is rounded once, so every executor gets the same bits.
#pragma once

#include <halfamp/engine/pack.hpp>

namespace halfamp::detail {

template <class Isa, class Registers>
struct basic_values;

/// What an update rule computes with. A float in an expression stands for a pack that is filled with it.
template <class Pack>
using values = basic_values<typename Pack::isa, std::make_index_sequence<Pack::registers>>;

template <class Isa, std::size_t... I>
struct basic_values<Isa, std::index_sequence<I...>> {
  using pack = basic_pack<Isa, std::index_sequence<I...>>;
  using reals = typename Isa::reals;
  using words = typename Isa::words;

  reals part[sizeof...(I)];

  basic_values() = default;
  HALFAMP_DETAIL_INLINE basic_values(const pack& x) : part{x.part[I]...} {}
  HALFAMP_DETAIL_INLINE basic_values(float x) : basic_values(pack::filled(x)) {}
  [[nodiscard]] HALFAMP_DETAIL_INLINE pack packed() const { return {{part[I]...}}; }

  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE basic_values& operator+=(const basic_values& x) {
    (Isa::add(part[I], x.part[I]), ...);
    return *this;
  }
  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE basic_values& operator-=(const basic_values& x) {
    (Isa::sub(part[I], x.part[I]), ...);
    return *this;
  }
  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE basic_values& operator*=(const basic_values& x) {
    (Isa::mul(part[I], x.part[I]), ...);
    return *this;
  }
  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE basic_values& operator/=(const basic_values& x) {
    (Isa::div(part[I], x.part[I]), ...);
    return *this;
  }

  HALFAMP_DETAIL_INLINE friend basic_values operator+(const basic_values& a, const basic_values& b) {
    return copy(copy(a) += b);
  }
  HALFAMP_DETAIL_INLINE friend basic_values operator-(const basic_values& a, const basic_values& b) {
    return copy(copy(a) -= b);
  }
  HALFAMP_DETAIL_INLINE friend basic_values operator*(const basic_values& a, const basic_values& b) {
    return copy(copy(a) *= b);
  }
  HALFAMP_DETAIL_INLINE friend basic_values operator/(const basic_values& a, const basic_values& b) {
    return copy(copy(a) /= b);
  }

  HALFAMP_DETAIL_INLINE friend basic_values operator-(const basic_values& x) {
    return pack{{__builtin_bit_cast(reals, __builtin_bit_cast(words, x.part[I]) ^ sign_bit)...}};
  }
  HALFAMP_DETAIL_INLINE friend basic_values abs(const basic_values& x) {
    return pack{{__builtin_bit_cast(reals, __builtin_bit_cast(words, x.part[I]) & ~sign_bit)...}};
  }
  HALFAMP_DETAIL_INLINE friend basic_values sqrt(const basic_values& x) { return x.root(); }

  /// 1, -1, or a zero for a zero.
  HALFAMP_DETAIL_INLINE friend basic_values sign(const basic_values& x) {
    basic_values result = copy(x);
    (take_sign(result.part[I]), ...);
    return result;
  }

  HALFAMP_DETAIL_INLINE friend basic_values max(const basic_values& a, const basic_values& b) {
    return choose(a - b, b, a);
  }
  HALFAMP_DETAIL_INLINE friend basic_values min(const basic_values& a, const basic_values& b) {
    return choose(a - b, a, b);
  }

 private:
  static constexpr std::uint32_t sign_bit = 0x80000000U;

  /// Register by register: g++ copies a whole pack in pieces that suit the narrowest instruction set.
  HALFAMP_DETAIL_INLINE static basic_values copy(const basic_values& x) { return x.packed(); }

  HALFAMP_DETAIL_ANY_CALLEE
  [[nodiscard]] HALFAMP_DETAIL_INLINE basic_values root() const {
    basic_values result = copy(*this);
    (Isa::sqrt(result.part[I]), ...);
    return result;
  }

  HALFAMP_DETAIL_INLINE static void take_sign(reals& x) {
    const auto bits = __builtin_bit_cast(words, x);
    const words is_nonzero = 0U - ((0U - (bits & ~sign_bit)) >> 31);
    x = __builtin_bit_cast(reals, (bits & sign_bit) | (is_nonzero & 0x3f800000U));
  }

  HALFAMP_DETAIL_INLINE static basic_values choose(const basic_values& test, const basic_values& if_negative,
                                                   const basic_values& otherwise) {
    const words is_negative[] = {(0U - (__builtin_bit_cast(words, test.part[I]) >> 31))...};
    return pack{{__builtin_bit_cast(reals, (__builtin_bit_cast(words, if_negative.part[I]) & is_negative[I]) |
                                               (__builtin_bit_cast(words, otherwise.part[I]) & ~is_negative[I]))...}};
  }
};

}  // namespace halfamp::detail
