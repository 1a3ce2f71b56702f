// Memory for master weights, moments and averages.
#pragma once

#include <halfamp/core/memory_space.hpp>

namespace halfamp::detail {

/// Large arrays get an allocation each, and small ones share. An allocation is freed with the last of its arrays.
class state_arena {
 public:
  /// Not initialised, and null for no elements. It begins as many elements past a sector's border as `beside` does, so
  /// that a kernel can align both at once.
  template <class T>
  HALFAMP_DETAIL_APART std::shared_ptr<T> take(memory_space& space, const tensor_view& beside) {
    if (beside.count == 0) return nullptr;
    const std::size_t phase = begin_of(beside) % 32 / size_of(beside.type);
    const std::size_t bytes = ((phase + beside.count) * sizeof(T) + line - 1) / line * line;
    if (bytes > shared_bytes / 16) {
      const bool staggers = bytes >= shared_bytes && space.wants_stagger();
      const std::size_t stagger = staggers ? (1 + large_arrays_++ % 5) * 11 * line : 0;
      return part_of<T>(space.allocate(stagger + bytes), stagger, phase);
    }
    if (!shared_ || used_ + bytes > shared_bytes) {
      shared_ = space.allocate(shared_bytes);
      used_ = 0;
    }
    used_ += bytes;
    return part_of<T>(shared_, used_ - bytes, phase);
  }

 private:
  static constexpr std::size_t line = 64, shared_bytes = std::size_t{1} << 18;

  template <class T>
  static std::shared_ptr<T> part_of(const std::shared_ptr<std::byte>& allocation, std::size_t offset,
                                    std::size_t phase) {
    return {allocation, reinterpret_cast<T*>(allocation.get() + offset) + phase};
  }

  std::shared_ptr<std::byte> shared_;
  std::size_t used_ = 0;
  std::size_t large_arrays_ = 0;
};

}  // namespace halfamp::detail
