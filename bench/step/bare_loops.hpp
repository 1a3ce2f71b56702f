// Loops that move halfamp's bytes and compute next to nothing: the limit that memory sets. They are compiled for this
// very processor, in several variants, of which a benchmark takes the fastest.
#pragma once

#include <cstddef>
#include <vector>

namespace bench {

/// A tensor, with the arrays that a step keeps for it. Only whole cache lines of them are moved.
struct bare_tensor {
  std::size_t count;
  std::size_t element_bytes;
  void* gradients;
  /// Null for float weights, which are `state[0]`.
  void* low_weights = nullptr;
  /// `state[0]` is also where gradients are accumulated.
  void* state[3] = {};
  /// The size of the state's elements. With smaller ones than floats, the low weights are read too.
  std::size_t state_bytes = 4;
};

inline constexpr int read_variants = 6, update_variants = 3;

/// Reads the gradients.
void bare_read(const std::vector<bare_tensor>& tensors, int variant);

/// Reads the gradients, reads and writes the state, and writes the low weights. It changes no value but those.
void bare_update(const std::vector<bare_tensor>& tensors, int variant);

/// Reads the gradients, and reads and writes `state[0]`. Its variants are the update's.
void bare_accumulate(const std::vector<bare_tensor>& tensors, int variant);

/// Reads two ranks' gradients, and writes as many floats, on one thread.
void bare_add(void* ours, void* theirs, float* sums, std::size_t count, std::size_t element_bytes);

}  // namespace bench
