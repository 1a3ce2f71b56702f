// Loops that move the bytes of quantizing and compute next to nothing: the limit that memory sets.
#pragma once

#include <cstddef>

namespace bench {

/// Reads 2 × `count` bytes and writes `count`, a multiple of 64. It prefetches `ahead` bytes ahead.
void bare_narrow(const void* source, void* target, std::size_t count, std::size_t ahead);

/// The same, but writes `count` bytes to each of two targets, in order.
void bare_narrow_twice(const void* source, void* target, void* other, std::size_t count, std::size_t ahead);

}  // namespace bench
