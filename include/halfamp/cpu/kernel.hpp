// Turns a functor into one compiled loop for each signature and instruction set, and runs it on part of a row.
#pragma once

#include <halfamp/cpu/avx2.hpp>
#include <halfamp/cpu/avx512.hpp>
#include <halfamp/cpu/instruction_set.hpp>
#include <halfamp/cpu/neon.hpp>
#include <halfamp/engine/pack.hpp>
#include <halfamp/engine/rows.hpp>

#include <algorithm>
#include <cstring>

namespace halfamp::detail {

template <real T>
struct portable_isa {
  template <class Kernel, class... Arguments>
  static void enter(Arguments... arguments) {
    Kernel::run(arguments...);
  }
};

/// Part of a row that is a whole number of packs long.
template <int Streams>
struct cpu_piece {
  std::byte* data[Streams];
  std::size_t packs;
  std::uint32_t index;
  /// Where it begins in the row.
  std::size_t first_element;
};

/// The packs that a functor gets in one call. They stay in the first-level cache, so reading them again is cheap.
template <class Isa, class Signature, unsigned Reads>
struct cpu_run {
  using signature = Signature;

  // One core reads memory fastest from several places at once. So with a single tensor, each of four registers walks
  // its own quarter of the piece.
  static constexpr bool spread = Signature::streams == 1;
  using pack = detail::pack<Isa, Signature::block != 0 ? Signature::block / Isa::lanes : spread ? 4 : 2>;
  static constexpr int step = spread ? Isa::lanes : pack::lanes;

  /// A lane of floats may sum this many squares and keep a norm within 1e-6.
  static constexpr int max_packs = std::is_same_v<typename Isa::value, float> ? 24 : 128;

  cpu_piece<Signature::streams> piece;
  std::size_t first = 0;
  int count = 0;
  std::uintptr_t ahead = prefetch_distance();

  [[nodiscard]] HALFAMP_DETAIL_INLINE int packs() const { return count; }
  [[nodiscard]] HALFAMP_DETAIL_INLINE std::uint32_t index() const { return piece.index; }
  /// Whether this thread is about to leave the row.
  [[nodiscard]] HALFAMP_DETAIL_INLINE bool is_last() const { return first + max_packs >= piece.packs; }

  /// The low 32 bits of the index in the row of a pack's first element. Its other lanes follow that one.
  [[nodiscard]] HALFAMP_DETAIL_INLINE std::uint32_t element(int at) const {
    static_assert(!spread);
    return static_cast<std::uint32_t>(piece.first_element + (first + static_cast<std::size_t>(at)) * step);
  }

  /// Which of the row's blocks a pack is, for a signature that has them.
  [[nodiscard]] HALFAMP_DETAIL_INLINE std::uint64_t block(int at) const {
    return piece.first_element / Signature::block + first + static_cast<std::size_t>(at);
  }

  template <int Stream>
  [[nodiscard]] HALFAMP_DETAIL_INLINE pack load(int at) const {
    prefetch<Stream>(at);
    return pack::template load<Signature::format(Stream)>(address<Stream>(at), gap());
  }

  template <int Stream, bool Fits = false>
  HALFAMP_DETAIL_INLINE void store(int at, const pack& x) const {
    if constexpr ((Reads >> Stream & 1) == 0) prefetch<Stream>(at);
    x.template store<Signature::format(Stream), Fits>(address<Stream>(at), gap());
  }

 private:
  /// Once for each cache line, or each part of one, that a pack touches.
  template <int Stream>
  HALFAMP_DETAIL_INLINE void prefetch([[maybe_unused]] int at) const {
#if defined(__x86_64__) && !defined(__CUDA_ARCH__)
    if constexpr (Isa::lanes > 1) {
      const std::uintptr_t target = reinterpret_cast<std::uintptr_t>(address<Stream>(at)) + ahead;
      const std::uintptr_t apart = gap() * Signature::bytes(Stream);
      __builtin_prefetch(reinterpret_cast<const void*>(target));
      if (spread || apart >= 64) __builtin_prefetch(reinterpret_cast<const void*>(target + apart));
      if (spread) __builtin_prefetch(reinterpret_cast<const void*>(target + 2 * apart));
      if (spread) __builtin_prefetch(reinterpret_cast<const void*>(target + 3 * apart));
    }
#endif
  }

  [[nodiscard]] HALFAMP_DETAIL_INLINE std::size_t gap() const { return (spread ? piece.packs : 1) * Isa::lanes; }

  template <int Stream>
  [[nodiscard]] HALFAMP_DETAIL_INLINE auto* address(int at) const {
    using bits = bits_t<Signature::format(Stream)>;
    return reinterpret_cast<bits*>(piece.data[Stream]) + (first + static_cast<std::size_t>(at)) * step;
  }
};

template <class Functor, class Run>
struct cpu_loop {
  __attribute__((always_inline)) static void run(const Functor* shared, const row_for<Functor>* row,
                                                 const cpu_piece<Functor::streams>* piece,
                                                 typename Functor::partial* total) {
    // Local copies can stay in registers, since no store to a tensor can reach them.
    const auto functor = for_row(*shared, row->index, row->settings);
    typename Functor::partial partial = *total;
    for (Run packs{*piece}; packs.first < packs.piece.packs; packs.first += Run::max_packs) {
      packs.count = static_cast<int>(std::min<std::size_t>(packs.piece.packs - packs.first, Run::max_packs));
      functor(packs, partial);
    }
    *total = partial;
  }
};

/// A functor compiled for one signature and one instruction set.
template <class Functor>
struct cpu_kernel {
  static constexpr int streams = Functor::streams;
  using partial = typename Functor::partial;

  void (*loop)(const Functor*, const row_for<Functor>*, const cpu_piece<streams>*, partial*);
  unsigned lanes_log2;
  /// 0 for a stream that the signature leaves out.
  std::uint8_t element_bytes[streams];

  template <class Entry, class Isa, class Signature>
  static constexpr cpu_kernel compile() {
    using run = cpu_run<Isa, Signature, Functor::reads>;
    static_assert(run::pack::lanes * sizeof(typename Isa::value) <= largest_pack_bytes);
    cpu_kernel kernel{&Entry::template enter<cpu_loop<Functor, run>>, __builtin_ctz(run::pack::lanes), {}};
    for (int i = 0; i < streams; ++i)
      if (Signature::present >> i & 1) kernel.element_bytes[i] = static_cast<std::uint8_t>(Signature::bytes(i));
    return kernel;
  }

  /// Runs on `count` elements of a row from `first` on. A last, short pack is filled up with zeros.
  void operator()(const Functor& functor, const row_for<Functor>& row, std::size_t first, std::size_t count,
                  partial& total) const {
    cpu_piece<streams> piece{{}, count >> lanes_log2, row.index, first};
    for (int i = 0; i < streams; ++i) piece.data[i] = static_cast<std::byte*>(row.data[i]) + first * element_bytes[i];
    if (piece.packs != 0) loop(&functor, &row, &piece, &total);

    const std::size_t done = piece.packs << lanes_log2;
    if (done == count) return;
    alignas(64) std::byte padded[streams][largest_pack_bytes] = {};
    cpu_piece<streams> tail{{}, 1, row.index, first + done};
    for (int i = 0; i < streams; ++i) {
      tail.data[i] = padded[i];
      piece.data[i] += done * element_bytes[i];
      if ((Functor::reads >> i & 1) && element_bytes[i] != 0)
        std::memcpy(padded[i], piece.data[i], (count - done) * element_bytes[i]);
    }
    loop(&functor, &row, &tail, &total);
    for (int i = 0; i < streams; ++i)
      if ((Functor::writes >> i & 1) && element_bytes[i] != 0)
        std::memcpy(piece.data[i], padded[i], (count - done) * element_bytes[i]);
  }

 private:
  static constexpr std::size_t largest_pack_bytes = 256;
};

/// Doubles take the scalar path everywhere: with so few to a cache line, it keeps up with memory.
template <class Functor, class Isa, class Signature>
constexpr cpu_kernel<Functor> compile_for() {
  using value = typename Signature::value;
  if constexpr (std::is_same_v<value, double> || Isa::lanes == 1) {
    return cpu_kernel<Functor>::template compile<portable_isa<value>, scalar_isa<value>, Signature>();
  } else {
    return cpu_kernel<Functor>::template compile<Isa, Isa, Signature>();
  }
}

template <class Functor, class Isa, class... Signatures>
const cpu_kernel<Functor>* kernel_table(signatures<Signatures...>) {
  static constexpr cpu_kernel<Functor> table[] = {compile_for<Functor, Isa, Signatures>()...};
  return table;
}

/// A functor's kernels for a supported instruction set, indexed by a row's kind.
template <class Functor>
const cpu_kernel<Functor>* kernels_for([[maybe_unused]] instruction_set set) {
#ifdef __CUDA_ARCH__
  return nullptr;  // nvcc's device pass only parses host code, and has no vector types
#else
  constexpr typename Functor::formats formats;
#if defined(__x86_64__)
  if (set == instruction_set::avx512) return kernel_table<Functor, avx512_isa>(formats);
  if (set == instruction_set::avx2) return kernel_table<Functor, avx2_isa>(formats);
#elif defined(__aarch64__)
  if (set == instruction_set::neon) return kernel_table<Functor, neon_isa>(formats);
#endif
  return kernel_table<Functor, scalar_isa<float>>(formats);
#endif
}

}  // namespace halfamp::detail
