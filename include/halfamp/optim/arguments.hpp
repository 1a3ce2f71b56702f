// The forms in which a caller gives an optimizer its tensors.
#pragma once

#include <halfamp/core/access.hpp>
#include <halfamp/optim/parameter_list.hpp>

namespace halfamp::detail {

/// Takes `{}`, which fits a name and options equally well, and this better than either.
enum class empty_braces : std::uint8_t {};

constexpr bool is_trainable(dtype type) { return type == dtype::float32 || size_of(type) == 2; }

/// Calls `use(T{})` with the type of float32, float16 or bfloat16.
template <class Use>
auto with_trainable(dtype type, const Use& use) {
  return type == dtype::float16 ? use(float16{}) : type == dtype::bfloat16 ? use(bfloat16{}) : use(float{});
}

/// Every form of `add`. Each leads to the optimizer's `insert<Weight, Gradient>(parameter)`.
template <class Optimizer>
class add_forms {
 public:
  /// Adds a tensor under the next index, and returns that. 16-bit weights get a float master copy of their present
  /// values. It may come at any time, and counts its own steps from then on. Allocates.
  ///
  /// The same weights, gradients and options again (tied weights) are updated once. Any other overlap is refused.
  template <class Weight, class Gradient>
  std::size_t add(Weight* weights, Gradient* gradients, std::size_t count, std::string_view name = {},
                  const tensor_options& options = {}) {
    static_assert(!std::is_const_v<Weight>, "an optimizer writes the weights, so they cannot be const");
    parameter added{view_of(weights, count, name), view_of(gradients, count, name), !std::is_const_v<Gradient>,
                    options};
    // Other types get as far as a refusal.
    using weight = std::conditional_t<is_trainable(dtype_of<Weight>), element_of<dtype_of<Weight>>, float>;
    using gradient = std::conditional_t<is_trainable(dtype_of<Gradient>), element_of<dtype_of<Gradient>>, float>;
    return insert<weight, gradient>(std::move(added));
  }

  /// For two contiguous ranges of one size.
  template <memory_range Weights, memory_range Gradients>
  std::size_t add(Weights&& weights, Gradients&& gradients, std::string_view name = {},
                  const tensor_options& options = {}) {
    require_lasting<Weights>();
    require_lasting<Gradients>();
    if (std::cmp_not_equal(std::size(weights), std::size(gradients)))
      fail('\'', name, "' has ", std::size(weights), " weights and ", std::size(gradients),
           " gradients: give ranges of one size");
    return add(data_of(weights), data_of(gradients), static_cast<std::size_t>(std::size(weights)), name, options);
  }

  /// For types that are known only at run time. It compiles the kernels of all nine pairs.
  std::size_t add(void* weights, dtype weight_type, void* gradients, dtype gradient_type, std::size_t count,
                  std::string_view name = {}, const tensor_options& options = {}) {
    return with_trainable(weight_type, [&]<class Weight>(Weight) {
      return with_trainable(gradient_type, [&]<class Gradient>(Gradient) {
        return this->template insert<Weight, Gradient>(
            {{weights, count, weight_type, name}, {gradients, count, gradient_type, name}, true, options});
      });
    });
  }

  // The same three, with options and no name.
  template <class Weight, class Gradient>
  std::size_t add(Weight* weights, Gradient* gradients, std::size_t count, const tensor_options& options) {
    return add(weights, gradients, count, {}, options);
  }

  template <memory_range Weights, memory_range Gradients>
  std::size_t add(Weights&& weights, Gradients&& gradients, const tensor_options& options) {
    return add(std::forward<Weights>(weights), std::forward<Gradients>(gradients), std::string_view{}, options);
  }

  std::size_t add(void* weights, dtype weight_type, void* gradients, dtype gradient_type, std::size_t count,
                  const tensor_options& options) {
    return add(weights, weight_type, gradients, gradient_type, count, {}, options);
  }

  template <class Weight, class Gradient>
  std::size_t add(Weight* weights, Gradient* gradients, std::size_t count, empty_braces) {
    return add(weights, gradients, count);
  }

  template <memory_range Weights, memory_range Gradients>
  std::size_t add(Weights&& weights, Gradients&& gradients, empty_braces) {
    return add(std::forward<Weights>(weights), std::forward<Gradients>(gradients));
  }

  std::size_t add(void* weights, dtype weight_type, void* gradients, dtype gradient_type, std::size_t count,
                  empty_braces) {
    return add(weights, weight_type, gradients, gradient_type, count);
  }

 private:
  template <class Weight, class Gradient>
  std::size_t insert(parameter&& added) {
    return static_cast<Optimizer&>(*this).template insert<Weight, Gradient>(std::move(added));
  }
};

/// Where a tensor's weights or gradients now lie: a pointer, a `void*` or a range.
struct new_place {
  const void* data = nullptr;
  bool is_writable = true;
  std::optional<dtype> type = std::nullopt;
  std::optional<std::size_t> count = std::nullopt;

  new_place(void* address) : data(address) {}

  template <element T>
  new_place(T* address) : data(address), is_writable(!std::is_const_v<T>), type(dtype_of<T>) {}

  template <memory_range Range>
    requires(!std::is_array_v<std::remove_reference_t<Range>>)
  new_place(Range&& range) : new_place(data_of(range)) {
    require_lasting<Range>();
    count = static_cast<std::size_t>(std::size(range));
  }

  /// Refuses another type than `old` has, and a range of another size than `wanted`.
  [[nodiscard]] tensor_view as(const char* role, const tensor_view& old, std::size_t wanted) const {
    if (type.value_or(old.type) != old.type || count.value_or(wanted) != wanted)
      fail("the new ", role, " of ", describe(old), " are ", count.value_or(wanted), ' ',
           name_of(type.value_or(old.type)), ": give ", wanted, ' ', name_of(old.type));
    return {data, wanted, old.type, old.name};
  }
};

}  // namespace halfamp::detail
