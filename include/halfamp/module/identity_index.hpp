// Remembers which objects a walk has met.
#pragma once

#include <halfamp/module/node.hpp>

#include <algorithm>
#include <utility>
#include <vector>

namespace halfamp::detail::tree {

/// Numbers objects in the order in which they are first inserted. It is a hash table in two vectors, because a standard
/// one's allocation for each entry would cost more than all the rest of a walk.
class identity_index {
 public:
  /// The object's number, and whether it is new.
  std::pair<std::uint32_t, bool> insert(const identity& object) {
    for (std::uint32_t at = bucket(object); at != none; at = entries_[at].next)
      if (entries_[at].object == object) return {at, false};
    if (size() >> 31 != 0) fail("a tree has over 2^31 modules and containers: handle its parts one by one");
    const auto number = static_cast<std::uint32_t>(size());
    entries_.push_back({object, bucket(object)});
    bucket(object) = number;
    if (size() > std::max(buckets_.size(), reserved_)) grow();
    return {number, true};
  }

  /// The same number, with no search if `guess` is right.
  std::uint32_t number_of(const identity& object, std::uint32_t guess) {
    return entries_[guess].object == object ? guess : insert(object).first;
  }

  /// Up to this size, inserting allocates nothing.
  void reserve(std::size_t count) {
    entries_.reserve(count);
    reserved_ = count;
  }

  [[nodiscard]] std::size_t size() const { return entries_.size(); }

 private:
  static constexpr std::uint32_t none = ~std::uint32_t{0};

  struct entry {
    identity object;
    std::uint32_t next;
  };

  /// Pages are scattered, but neighbours in a page get neighbouring buckets, which spares the cache in a large tree.
  std::uint32_t& bucket(const identity& object) {
    const auto address = std::uint64_t{reinterpret_cast<std::uintptr_t>(object.address)};
    const std::uint64_t page = (address >> 12) * std::uint64_t{0x9e3779b97f4a7c15} >> 32;
    return buckets_[(page + (address >> 4)) & (buckets_.size() - 1)];
  }

  void grow() {
    buckets_.assign(4 * buckets_.size(), none);
    for (std::uint32_t at = 0; at < size(); ++at) entries_[at].next = std::exchange(bucket(entries_[at].object), at);
  }

  std::vector<entry> entries_;
  std::vector<std::uint32_t> buckets_ = std::vector<std::uint32_t>(256, none);
  std::size_t reserved_ = 0;
};

}  // namespace halfamp::detail::tree
