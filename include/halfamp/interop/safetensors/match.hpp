// Finds each of an optimizer's tensors in a file, and refuses one that does not fit. It changes nothing.
#pragma once

#include <halfamp/interop/safetensors/names.hpp>
#include <halfamp/interop/safetensors/reader.hpp>
#include <halfamp/optim/arguments.hpp>

namespace halfamp::detail::safetensors {

/// What a file has for one tensor. An array that it lacks is null.
struct saved_tensor {
  std::size_t index;
  std::int64_t steps;
  bool is_active;
  const stored_array* weights;
  const stored_array* master = nullptr;
  std::array<const stored_array*, max_moments> moments = {};
  const stored_array* average = nullptr;
};

inline std::int64_t steps_in(const json& record, std::int64_t most = (std::int64_t{1} << 62) - 1) {
  const std::uint64_t steps = record.at("steps").count();
  if (std::cmp_greater(steps, most)) record.file->damaged(quote(record.key), " has ", steps, " steps");
  return static_cast<std::int64_t>(steps);
}

class tensor_matcher {
 public:
  /// `needs_moments` tells for each group whether its saved rule does.
  tensor_matcher(const reader& from, const json& optimizer, const tensor_names& names, std::vector<bool> needs_moments)
      : from_(from),
        file_(from.file),
        optimizer_(optimizer),
        records_(optimizer.at("tensors")),
        names_(names),
        needs_moments_(std::move(needs_moments)) {}

  /// One for each of `parameters.all()`.
  std::vector<saved_tensor> match(const parameter_list& parameters) {
    std::vector<saved_tensor> tensors;
    tensors.reserve(names_.tensors.size());
    for (std::size_t i = 0; i < names_.tensors.size(); ++i)
      tensors.push_back(match(parameters.all()[i], record_of(parameters, i)));
    for (const json& record : records_.members())
      if (!used_records_.contains(&record))
        file_.refuse("it has the tensor ", quote(record.key), ", which this optimizer lacks: add it first");
    for (const stored_array& array : from_.contents().arrays)
      if (!used_arrays_.contains(&array))
        file_.refuse("it has the state ", quote(array.name), ", which this halfamp does not know: use a newer one");
    return tensors;
  }

 private:
  /// Tied weights are saved under the name that was added first.
  const json& record_of(const parameter_list& parameters, std::size_t place) {
    const json* record = records_.find(names_.tensors[place]);
    for (const std::size_t repeat : parameters.all()[place].repeats)
      if (record == nullptr) record = records_.find(as_utf8(parameters.gradients()[repeat].name));
    if (record == nullptr || !used_records_.insert(record).second)
      file_.refuse("it lacks the tensor ", quote(names_.tensors[place]),
                   ": give tensors the names that they were saved with, and add a new one after loading");
    return *record;
  }

  saved_tensor match(const parameter& tensor, const json& record) {
    const std::string& name = record.key;
    const std::size_t group = tensor.options.group;
    if (const std::uint64_t saved = record.at("group").count(); saved != group)
      file_.refuse(quote(name), " was saved in group ", saved, ", and is in group ", group, " here: add it as before");
    const auto is_tensor = [&](const std::string& other) { return records_.find(other) != nullptr; };
    saved_tensor saved{record.at("index").count(), steps_in(record, steps_in(optimizer_)), record.at("active").flag(),
                       take(names_.of_weights(name, is_tensor), true)};
    require_alike(name, *saved.weights, tensor);
    if (tensor.weights.count == 0) return saved;

    const auto state = [&](std::string_view role, bool is_needed) {
      const stored_array* array = take(names_.of_state(name, role), is_needed);
      if (array != nullptr && (array->shape != saved.weights->shape || !is_trainable(array->type)))
        file_.damaged(quote(array->name), " does not fit its weights");
      return array;
    };
    saved.master = state(master_role, false);
    for (std::size_t i = 0; i < names_.moments.size(); ++i)
      saved.moments[i] = state(names_.moments[i], needs_moments_[group] || saved.moments[0] != nullptr);
    saved.average = state(average_role, tensor.array(average_slot) != nullptr);
    return saved;
  }

  const stored_array* take(const std::string& name, bool is_needed) {
    const stored_array* array = from_.find(name);
    if (array == nullptr && is_needed) file_.damaged("it lacks ", quote(name));
    used_arrays_.insert(array);
    return array;
  }

  /// A vector stands for any shape of its size, since a tensor that was given none is saved as one.
  void require_alike(const std::string& name, const stored_array& saved, const parameter& tensor) const {
    if (saved.type != tensor.weights.type)
      file_.refuse(quote(name), " was saved as ", name_of(saved.type), ", and is ", name_of(tensor.weights.type),
                   " here: add it in the type that it had");
    const tensor_shape& given = tensor.options.shape;
    const auto shape = given ? std::vector(given.begin(), given.end()) : std::vector{tensor.weights.count};
    if (saved.count() != tensor.weights.count || (shape.size() != 1 && saved.shape.size() != 1 && shape != saved.shape))
      file_.refuse(quote(name), " was saved with the size ", json_of(saved.shape), ", and has ", json_of(shape),
                   " here: add or resize it to what checkpoint_shapes() says");
  }

  const reader& from_;
  const source& file_;
  const json &optimizer_, &records_;
  const tensor_names& names_;
  std::vector<bool> needs_moments_;
  std::set<const json*> used_records_;
  std::set<const stored_array*> used_arrays_;
};

}  // namespace halfamp::detail::safetensors
