// How work is described to an executor: rows of tensors, and the formats that a functor is compiled for.
#pragma once

#include <halfamp/core/dtype.hpp>

#include <cstdint>
#include <span>
#include <type_traits>

namespace halfamp::detail {

/// The formats of the tensors that a functor works on together. Each tensor is one of its streams.
template <dtype... Formats>
struct signature {
  static constexpr int streams = sizeof...(Formats);
  /// A bit for each stream that rows of this signature have. A derived signature may leave some out.
  static constexpr unsigned present = (1U << streams) - 1;
  /// If a derived signature makes this 32, each pack is one block of that many elements, counted from the row's first.
  static constexpr int block = 0;

  /// The type that arithmetic is done in.
  using value = std::conditional_t<((Formats == dtype::float64) || ...), double, float>;

  HALFAMP_HOST_DEVICE static constexpr dtype format(int stream) {
    dtype found{};
    int at = 0;
    ((found = at++ == stream ? Formats : found), ...);
    return found;
  }

  HALFAMP_HOST_DEVICE static constexpr int bytes(int stream) { return static_cast<int>(size_of(format(stream))); }
};

/// The signatures that a functor is compiled for. A row's `kind` is an index among them.
template <class... Signatures>
struct signatures {
  /// Calls `visitor` with the signature at index `kind`.
  HALFAMP_DETAIL_ANY_CALLEE
  template <class Visitor>
  HALFAMP_DETAIL_INLINE static void visit(int kind, const Visitor& visitor) {
    int at = 0;
    (void)((at++ == kind && (visitor(Signatures{}), true)) || ...);
  }
};

struct no_settings {};

/// Tensors of one length that are worked on together. Never empty.
template <int Streams, class Settings = no_settings>
struct row {
  void* data[Streams];
  std::uint64_t count;
  /// Its place when the rows of a list are laid end to end, by `next_start`. Threads divide the work by it.
  std::uint64_t start;
  /// Its index in the caller's list.
  std::uint32_t index;
  std::uint8_t kind;
  [[no_unique_address]] Settings settings = {};
};

// A functor whose rows differ in more than their tensors has a type `settings`, and `for_row(index, settings)` gives
// what runs on one row.
template <class Functor>
struct settings_of {
  using type = no_settings;
};

template <class Functor>
  requires requires { typename Functor::settings; }
struct settings_of<Functor> {
  using type = typename Functor::settings;
};

template <class Functor>
using row_for = row<Functor::streams, typename settings_of<Functor>::type>;

template <class Functor, class Settings>
HALFAMP_DETAIL_INLINE decltype(auto) for_row(const Functor& functor, std::uint32_t index, const Settings& settings) {
  if constexpr (std::is_same_v<Settings, no_settings>) {
    return functor;
  } else {
    return functor.for_row(index, settings);
  }
}

/// A functor may learn from the executor's memory that it has nothing to do. Then no row is touched.
template <class Functor>
HALFAMP_DETAIL_INLINE bool is_idle(const Functor& functor) {
  if constexpr (requires { functor.idle; }) {
    return functor.idle;
  } else {
    return false;
  }
}

/// Rows start at multiples of this, which every pack's length divides.
inline constexpr std::uint64_t row_alignment = 256;

template <int Streams, class Settings>
constexpr std::uint64_t next_start(const row<Streams, Settings>& last) {
  return last.start + (last.count + row_alignment - 1) / row_alignment * row_alignment;
}

/// The partial result of a functor that only maps.
struct no_result {
  HALFAMP_DETAIL_INLINE void merge(const no_result&) {}
};

/// Makes a functor that needs nothing from the executor's memory.
template <class Functor>
struct ready {
  Functor functor;
  HALFAMP_DETAIL_INLINE Functor operator()() const { return functor; }
};

/// A list of one row.
template <int Streams>
std::span<const row<Streams>, 1> only(const row<Streams>& one) {
  return std::span<const row<Streams>, 1>{&one, 1};
}

}  // namespace halfamp::detail
