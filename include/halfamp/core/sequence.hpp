// A growing array for the lists that every training loop compiles.
#pragma once

#include <halfamp/core/config.hpp>

#include <cstddef>
#include <new>
#include <span>
#include <utility>

namespace halfamp::detail {

/// The few parts of std::vector that they need. A loop has ten such types, and as vectors they would take a sixth of
/// its compile time. Moving a `T` must not throw.
template <class T>
class sequence {
 public:
  using value_type = T;

  sequence() = default;
  sequence(const sequence& other) : sequence() {
    for (const T& item : other) push_back(T(item));
  }
  sequence(sequence&& other) noexcept { swap(other); }

  sequence& operator=(sequence other) noexcept {
    swap(other);
    return *this;
  }

  HALFAMP_DETAIL_APART ~sequence() {
    clear();
    ::operator delete(items_, std::align_val_t{alignof(T)});
  }

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] T* begin() const { return items_; }
  [[nodiscard]] T* end() const { return items_ + size_; }
  [[nodiscard]] T& operator[](std::size_t index) const { return items_[index]; }
  [[nodiscard]] T& back() const { return items_[size_ - 1]; }
  [[nodiscard]] std::span<const T> view() const { return {items_, size_}; }

  /// After this, it can come to hold `count` items without failing.
  void make_room(std::size_t count) {
    if (count > capacity_) grow(2 * count);
  }

  /// The same, for one more than it has.
  void make_room() { make_room(size_ + 1); }

  void push_back(T&& item) {
    make_room();
    new (end()) T(static_cast<T&&>(item));
    ++size_;
  }

  void pop_back() { items_[--size_].~T(); }

  void clear() {
    while (size_ != 0) pop_back();
  }

 private:
  HALFAMP_DETAIL_APART void grow(std::size_t capacity) {
    sequence larger;
    larger.items_ = static_cast<T*>(::operator new(capacity * sizeof(T), std::align_val_t{alignof(T)}));
    larger.capacity_ = capacity;
    for (; larger.size_ < size_; ++larger.size_) new (larger.end()) T(static_cast<T&&>(items_[larger.size_]));
    swap(larger);
  }

  void swap(sequence& other) noexcept {
    T* const items = items_;
    items_ = other.items_;
    other.items_ = items;
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

  T* items_ = nullptr;
  std::size_t size_ = 0, capacity_ = 0;
};

}  // namespace halfamp::detail
