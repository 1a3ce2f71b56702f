// Memory for master weights, moments and averages.
#pragma once

#include <halfamp/core/memory_space.hpp>
#include <halfamp/optim/parameter.hpp>

namespace halfamp::detail {

/// Large arrays get an allocation each, and small ones share. An allocation is freed with the last of its arrays.
class state_arena {
 public:
  /// Not initialised, and null for no elements. It begins as many elements past a sector's border as the weights do,
  /// so that a kernel can align both at once. Blocks cannot be aligned in that way.
  HALFAMP_DETAIL_APART std::shared_ptr<std::byte> take(memory_space& space, const parameter& tensor, int slot) {
    if (tensor.weights.count == 0) return nullptr;
    const bool has_blocks = tensor.needs(first_scales_slot);
    const std::size_t phase =
        has_blocks ? 0 : begin_of(tensor.weights) % 32 / size_of(tensor.weights.type) * size_of(tensor.format_of(slot));
    const std::size_t bytes = (phase + tensor.bytes_of(slot) + line - 1) / line * line;
    if (bytes > shared_bytes / 16) {
      const bool staggers = bytes >= shared_bytes && space.wants_stagger();
      const std::size_t stagger = staggers ? (1 + large_arrays_++ % 5) * 11 * line : 0;
      return part_of(space.allocate(stagger + bytes), stagger + phase);
    }
    if (!shared_ || used_ + bytes > shared_bytes) {
      shared_ = space.allocate(shared_bytes);
      used_ = 0;
    }
    used_ += bytes;
    return part_of(shared_, used_ - bytes + phase);
  }

 private:
  static constexpr std::size_t line = 64, shared_bytes = std::size_t{1} << 18;

  static std::shared_ptr<std::byte> part_of(const std::shared_ptr<std::byte>& allocation, std::size_t offset) {
    return {allocation, allocation.get() + offset};
  }

  std::shared_ptr<std::byte> shared_;
  std::size_t used_ = 0;
  std::size_t large_arrays_ = 0;
};

}  // namespace halfamp::detail
