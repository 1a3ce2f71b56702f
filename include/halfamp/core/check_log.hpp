// Which list each verdict was made from, so that an optimizer can tell whether a verdict vouches for its gradients.
#pragma once

#include <halfamp/core/list_contents.hpp>

#include <array>

namespace halfamp::detail {

/// Refers to a list as it was once, and does not keep it alive.
class list_reference {
 public:
  list_reference() = default;
  explicit list_reference(const std::shared_ptr<list_contents>& list)
      : list_(list), version_(list ? list->version : 0), was_empty_(!list) {}

  [[nodiscard]] bool was_empty() const { return was_empty_; }

  /// Null if it was empty, is gone or has changed.
  [[nodiscard]] std::shared_ptr<const list_contents> get() const {
    std::shared_ptr<const list_contents> list = list_.lock();
    return list && list->version == version_ ? list : nullptr;
  }

 private:
  std::weak_ptr<list_contents> list_;
  std::uint64_t version_ = 0;
  bool was_empty_ = true;
};

/// The check that made a verdict.
struct verdict_origin {
  /// Counts an executor's checks from 1.
  std::uint64_t number = 0;
  list_reference list = {};
  /// A graph makes the verdict anew in each replay.
  bool is_captured = false;
  /// It also vouches for what other ranks have listed.
  bool is_sharded = false;
};

/// An executor's latest checks. It keeps their lists alive, for a step whose verdict is from a temporary one.
class check_log {
 public:
  /// Returns the check's number.
  std::uint64_t add(const void* scaler, const std::shared_ptr<list_contents>& list) noexcept {
    latest_[++count_ % latest_.size()] = {scaler, list};
    return count_;
  }

  /// Whether the same scaler is known to have checked the same memory again since.
  [[nodiscard]] bool is_superseded(std::uint64_t number) const {
    if (count_ - number >= latest_.size()) return false;
    for (std::uint64_t later = number + 1; later <= count_; ++later)
      if (at(later).scaler == at(number).scaler && at(later).first() == at(number).first())
        return at(number).first() != nullptr;
    return false;
  }

 private:
  struct check {
    const void* scaler = nullptr;
    std::shared_ptr<list_contents> list;

    [[nodiscard]] const void* first() const {
      for (const row<1>& tensor : rows_of(list))
        if (tensor.count != 0) return tensor.data[0];
      return nullptr;
    }
  };

  [[nodiscard]] const check& at(std::uint64_t number) const { return latest_[number % latest_.size()]; }

  std::array<check, 8> latest_;
  std::uint64_t count_ = 0;
};

}  // namespace halfamp::detail
