// Which rank owns which elements, and how an owner's elements are cut into messages. Every rank works out all of it.
#pragma once

#include <halfamp/core/sequence.hpp>
#include <halfamp/core/tensor_view.hpp>
#include <halfamp/optim/state_size.hpp>

#include <algorithm>
#include <vector>

namespace halfamp {

/// The elements of a tensor whose state one rank keeps.
struct tensor_share {
  std::size_t first = 0;
  std::size_t count = 0;
};

namespace detail {

/// Some elements of the tensor at `place` among those that are not repeats.
struct stretch {
  std::size_t place, first, count;
  /// Where they lie in a message, in bytes.
  std::size_t offset = 0;
};

/// A tensor's shares depend only on the tensors before it, so a later one moves no state. No rank has more than its
/// even part, a 256th of that, and a block.
class partition {
 public:
  explicit partition(std::size_t ranks) : loads_(ranks), stretches_(ranks), next_(ranks) {}

  [[nodiscard]] std::span<const stretch> of_rank(std::size_t rank) const { return stretches_[rank].view(); }

  /// Works out each rank's share of one more tensor. After this, `commit` cannot fail.
  std::span<const tensor_share> propose(std::size_t count) {
    const std::size_t ranks = loads_.size(), level = (total_ + count + ranks - 1) / ranks;
    std::ranges::fill(next_, tensor_share{});
    if (count <= std::max<std::size_t>(moment_block, level / 256)) {
      next_[static_cast<std::size_t>(std::ranges::min_element(loads_) - loads_.begin())].count = count;
    } else {
      for (std::size_t rank = 0, wanted = 0, first = 0; first < count; ++rank) {
        wanted += level - std::min(level, loads_[rank]);
        const std::size_t end = std::min(count, (wanted + moment_block - 1) / moment_block * moment_block);
        if (end != first) next_[rank] = {first, end - first};
        first = end;
      }
    }
    for (std::size_t rank = 0; rank < ranks; ++rank)
      if (next_[rank].count != 0) stretches_[rank].make_room();
    return next_;
  }

  void commit(std::size_t place) noexcept {
    for (std::size_t rank = 0; rank < next_.size(); ++rank) {
      const auto [first, count] = next_[rank];
      if (count != 0) stretches_[rank].push_back({place, first, count});
      loads_[rank] += count;
      total_ += count;
    }
  }

 private:
  std::size_t total_ = 0;
  std::vector<std::size_t> loads_;
  std::vector<sequence<stretch>> stretches_;
  std::vector<tensor_share> next_;
};

/// Walks over one owner's elements, a message at a time. First come the large shares, which travel from where they lie,
/// and then the small ones, packed together.
class message_cursor {
 public:
  struct message {
    std::size_t bytes = 0;
    bool is_packed = false;
  };

  /// Empty at the end. `width(place)` is the size of a tensor's elements, or 0 if it stays at home. Fills `parts`.
  template <class Width>
  message next(std::span<const stretch> shares, std::size_t most_bytes, const Width& width, sequence<stretch>& parts) {
    parts.clear();
    std::size_t bytes = 0;
    for (; at_ < 2 * shares.size(); ++at_, done_ = 0) {
      const bool wants_small = at_ >= shares.size();
      const stretch& share = shares[wants_small ? at_ - shares.size() : at_];
      const std::size_t each = width(share.place);
      if (each == 0 || done_ == share.count || (share.count * each < most_bytes / 4) != wants_small) continue;
      const std::size_t count = std::min(share.count - done_, most_bytes / each);
      const std::size_t offset = (bytes + alignment - 1) / alignment * alignment;
      if (offset + count * each > most_bytes) break;
      parts.push_back({share.place, share.first + done_, count, offset});
      bytes = offset + count * each;
      done_ += count;
      if (!wants_small) return {bytes, false};
    }
    return {bytes, true};
  }

 private:
  /// A GPU's widest access.
  static constexpr std::size_t alignment = 16;

  std::size_t at_ = 0, done_ = 0;
};

}  // namespace detail
}  // namespace halfamp
