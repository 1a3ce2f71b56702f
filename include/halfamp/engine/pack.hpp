// The values that an algorithm works on at once: a few vector registers on the CPU, a few values in a CUDA thread.
#pragma once

#include <halfamp/engine/codec.hpp>

#include <utility>

namespace halfamp::detail {

template <class Isa, class Registers>
struct basic_pack;

template <class Isa, int Registers>
using pack = basic_pack<Isa, std::make_index_sequence<Registers>>;

template <class Isa, std::size_t... I>
struct basic_pack<Isa, std::index_sequence<I...>> {
  // A struct of one vector is passed in a register only by functions built for its instruction set.
  static_assert(sizeof...(I) >= 2, "a pack of one register would have two calling conventions");

  using isa = Isa;
  using value = typename Isa::value;
  static constexpr int registers = sizeof...(I);
  static constexpr int lanes = registers * Isa::lanes;

  typename Isa::reals part[registers];

  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE static basic_pack filled(value x) {
    basic_pack result;
    (Isa::fill(result.part[I], x), ...);
    return result;
  }

  /// The registers' elements start `gap` elements apart.
  template <dtype Format>
  HALFAMP_DETAIL_INLINE static basic_pack load(const bits_t<Format>* from, std::size_t gap) {
    basic_pack result;
    (codec<Isa>::template load<Format>(result.part[I], from + I * gap), ...);
    return result;
  }

  template <dtype Format, bool Fits = false>
  HALFAMP_DETAIL_INLINE void store(bits_t<Format>* to, std::size_t gap) const {
    (codec<Isa>::template store<Format, Fits>(to + I * gap, part[I]), ...);
  }

  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE basic_pack operator*(const basic_pack& other) const {
    basic_pack result{{part[I]...}};
    (Isa::mul(result.part[I], other.part[I]), ...);
    return result;
  }

  /// Adds a × b.
  HALFAMP_DETAIL_ANY_CALLEE
  HALFAMP_DETAIL_INLINE void add_product(const basic_pack& a, const basic_pack& b) {
    (Isa::mul_add(part[I], a.part[I], b.part[I]), ...);
  }

  /// The sum of the lanes, in a fixed order.
  HALFAMP_DETAIL_ANY_CALLEE
  [[nodiscard]] HALFAMP_DETAIL_INLINE value total() const {
    typename Isa::reals sum;
    add_tree<0, registers>(sum);
    return Isa::total(sum);
  }

  /// The largest magnitude among the packs that it has seen. It compares bits as integers, so an infinity lies above
  /// every finite value and a NaN above that.
  class peak {
   public:
    HALFAMP_DETAIL_ANY_CALLEE
    HALFAMP_DETAIL_INLINE void see(const basic_pack& x) {
      constexpr auto magnitude = encoding<real_format<value>>::magnitude_mask;
      (Isa::max(top_[I % 2], __builtin_bit_cast(typename Isa::words, x.part[I]) & magnitude), ...);
    }

    HALFAMP_DETAIL_ANY_CALLEE
    [[nodiscard]] HALFAMP_DETAIL_INLINE bits_t<real_format<value>> bits() const {
      typename Isa::words top = top_[0];
      Isa::max(top, top_[1]);
      return opaque(Isa::largest(top));
    }

   private:
    typename Isa::words top_[2] = {};  // two, to halve the chain of dependent instructions
  };

 private:
  HALFAMP_DETAIL_ANY_CALLEE
  template <int First, int Count>
  HALFAMP_DETAIL_INLINE void add_tree(typename Isa::reals& sum) const {
    if constexpr (Count == 1) {
      sum = part[First];
    } else {
      typename Isa::reals rest;
      add_tree<First, Count / 2>(sum);
      add_tree<First + Count / 2, Count - Count / 2>(rest);
      Isa::add(sum, rest);
    }
  }
};

}  // namespace halfamp::detail
