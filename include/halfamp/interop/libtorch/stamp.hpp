// Tells whether a tensor has been replaced or written, as far as libtorch keeps count.
#pragma once

#include <halfamp/interop/libtorch/batch.hpp>

#include <c10/core/GradMode.h>

namespace halfamp::detail::aten {

using storage_place = std::pair<const c10::StorageImpl*, std::int64_t>;

/// It keeps none of the tensor's memory alive, but keeps the storage's address from being given to a new storage.
struct stamp {
  stamp() = default;

  explicit stamp(const at::Tensor& tensor) {
    if (!tensor.defined()) return;
    const c10::NoGradGuard no_grad;
    const at::Tensor values = values_of(tensor);
    if (!values.has_storage() || values.numel() == 0) return;
    storage = values.storage().getWeakStorageImpl();
    offset = values.storage_offset() * values.element_size();
    bytes = (values.is_non_overlapping_and_dense() ? values.numel() : 1) * values.element_size();
    version = tensor.is_inference() ? 0 : tensor._version();
  }

  [[nodiscard]] storage_place begin() const { return {storage ? storage->_unsafe_get_target() : nullptr, offset}; }
  [[nodiscard]] storage_place end() const { return {begin().first, offset + bytes}; }
  bool operator==(const stamp& other) const { return begin() == other.begin() && version == other.version; }

  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
  std::int64_t offset = 0;
  /// A tensor with gaps stands for its first element alone, since others may lie in the gaps.
  std::int64_t bytes = 0;
  std::int64_t version = 0;
};

}  // namespace halfamp::detail::aten
