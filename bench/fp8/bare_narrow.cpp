#include "bare_narrow.hpp"

#include <cstdint>

using line = std::uint64_t __attribute__((vector_size(64), aligned(1), may_alias));

void bench::bare_narrow(const void* source, void* target, std::size_t count, std::size_t ahead) {
  const auto* from = static_cast<const line*>(source);
  auto* to = static_cast<line*>(target);
  const std::size_t lines = ahead / sizeof(line);
#pragma omp parallel for schedule(guided, 2048) firstprivate(from, to, lines)
  for (std::size_t i = 0; i < count / sizeof(line); ++i) {
    __builtin_prefetch(from + 2 * i + lines);
    __builtin_prefetch(from + 2 * i + lines + 1);
    __builtin_prefetch(to + i + lines);
    to[i] = from[2 * i] ^ from[2 * i + 1];
  }
}

void bench::bare_narrow_twice(const void* source, void* target, void* other, std::size_t count, std::size_t ahead) {
  const auto* from = static_cast<const line*>(source);
  auto* to = static_cast<line*>(target);
  auto* also = static_cast<line*>(other);
  const std::size_t lines = ahead / sizeof(line);
#pragma omp parallel for schedule(guided, 2048) firstprivate(from, to, also, lines)
  for (std::size_t i = 0; i < count / sizeof(line); ++i) {
    __builtin_prefetch(from + 2 * i + lines);
    __builtin_prefetch(from + 2 * i + lines + 1);
    __builtin_prefetch(to + i + lines);
    __builtin_prefetch(also + i + lines);
    to[i] = from[2 * i];
    also[i] = from[2 * i + 1];
  }
}
