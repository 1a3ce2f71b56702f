// The settings of the precision rewrite.
#pragma once

#include <halfamp/core/dtype.hpp>
#include <halfamp/graph/operations.hpp>

#include <map>
#include <string>

namespace halfamp {

struct precision_options {
  /// float16 or bfloat16.
  dtype type = dtype::float16;
  /// Moves operations to other lists, or puts your own on one: `{{"Softmax", op_list::deny}}`.
  std::map<std::string, op_list, std::less<>> operations{};
  /// The same for single nodes, and it comes first. A name is that of a node, of one of its outputs, or of a
  /// constant that it reads. A `*` in it stands for any text; a plain name comes before a pattern, and a longer
  /// pattern before a shorter. A name that matches nothing is refused.
  std::map<std::string, op_list, std::less<>> nodes{};
  /// Also stores large constants in the low type when their readers stay float, as an embedding's do. A cast
  /// restores the type, so the model is smaller but no faster.
  bool lower_tables = false;
  /// The fewest elements of such a constant.
  std::size_t smallest_table = 16384;
  /// The largest magnitude seen for each value, by its name. A node stays float if it reads or writes a value whose
  /// range, times the margin, passes the low type's, or is so small that the low type loses its precision. Values
  /// may be left out, but a name that the graph lacks is refused.
  std::map<std::string, double, std::less<>> ranges{};
  /// How many times larger a value may get than it was seen to be. At least 1.
  double range_margin = 2;
};

/// The list that an operation is on unless the options move it.
inline op_list default_list(std::string_view op) { return detail::find_op(op, detail::newest_opset).list; }

}  // namespace halfamp
