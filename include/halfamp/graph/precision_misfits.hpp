// Which values the low type cannot hold: constants, values with a measured range, and what is made from them.
#pragma once

#include <halfamp/core/printable.hpp>
#include <halfamp/graph/constants.hpp>
#include <halfamp/graph/flow.hpp>
#include <halfamp/graph/precision_options.hpp>

#include <unordered_map>

namespace halfamp::detail {

/// Why a value does not fit, or `none`, and the constant or the measured value that is the cause.
struct misfit {
  precision_reason reason = precision_reason::none;
  value_id cause = no_id;
};

/// A sequence has the type `other`.
constexpr bool may_hold_floats(value_type type) {
  return type == value_type::float32 || type == value_type::other || type == value_type::unknown;
}

/// A weight of 1e5 is no safer for having been transposed, nor a mask of -3e38 for having been added to the scores.
class misfit_table {
 public:
  misfit_table(const graph_store& g, const value_flow& flow, const precision_options& options, value_type low)
      : g_(g), flow_(flow), low_(low) {
    follow_constants();
    follow_ranges(options);
  }

  [[nodiscard]] misfit of(value_id value) const {
    using enum precision_reason;
    if (has(large_, value)) return {constant_overflows, named(large_[value])};
    if (has(small_, value) && !has(beyond_, value)) return {constant_vanishes, named(small_[value])};
    return of_range(value);
  }

  [[nodiscard]] misfit of_attributes(const node_record& node) const {
    const constant_fit fit = attribute_fit(node);
    if (fit == constant_fit::fits) return {};
    return {fit == constant_fit::overflows ? precision_reason::constant_overflows
                                           : precision_reason::constant_vanishes};
  }

  /// By the measured ranges alone.
  [[nodiscard]] misfit of_range(value_id value) const {
    if (has(beyond_, value)) return {precision_reason::range_overflows, beyond_[value]};
    if (has(below_, value)) return {precision_reason::range_vanishes, below_[value]};
    return {};
  }

 private:
  // Marks are empty until the first one is set, as they stay in most graphs.
  static bool has(const value_marks& marks, value_id value) { return !marks.empty() && marks[value] != no_id; }

  void seed(value_marks& marks, value_id value) const {
    if (marks.empty()) marks = flow_.no_marks();
    marks[value] = value;
  }

  /// An attribute has no name to give.
  [[nodiscard]] value_id named(value_id cause) const { return g_.values[cause].data == no_id ? no_id : cause; }

  [[nodiscard]] constant_fit attribute_fit(const node_record& node) const {
    return low_ == value_type::float16 ? node.float16_fit : node.bfloat16_fit;
  }

  /// Whether a node's outputs are as large as this input. Into and out of a sequence they are.
  [[nodiscard]] bool carries(node_id id, value_id input, char role) const {
    const node_record& node = g_.nodes[id];
    if (g_.spec(node).kind == op_kind::dynamic) return !node.holds_bodies && may_hold_floats(g_.type(input));
    return g_.spec(node).carries() && (role == port::own || role == port::any);
  }

  /// Indices and truth values keep nothing of their source's size, but the result of a Cast does.
  [[nodiscard]] bool keeps_size(value_id value) const {
    const node_id producer = g_.values[value].producer;
    if (g_.type(value) != value_type::int64 || producer == no_id) return g_.type(value) != value_type::boolean;
    return g_.spec(g_.nodes[producer]).outputs.find('i') == std::string_view::npos;
  }

  void follow_constants() {
    const auto note = [&](constant_fit fit, value_id value) {
      if (fit != constant_fit::fits) seed(fit == constant_fit::overflows ? large_ : small_, value);
    };
    for (value_id value = 0; value < g_.values.size(); ++value) {
      const value_record& record = g_.values[value];
      if (record.data != no_id) note(fit_of(record.type, *g_.constants[record.data], low_), value);
    }
    for (const node_record& node : g_.nodes) {
      const op_spec& spec = g_.spec(node);
      const bool passes_on = spec.carries() || spec.kind == op_kind::foreign || spec.kind == op_kind::constant;
      if (attribute_fit(node) != constant_fit::overflows || !passes_on) continue;
      g_.each_output(node, [&](value_id value, char) { seed(large_, value); });
    }
    const auto takes = [&](value_id value) { return keeps_size(value); };
    flow_.forward(large_, [&](node_id id, value_id input, char role) { return carries(id, input, role); }, takes);
    if (small_.empty()) return;
    // A product is small if one factor is, and anything else if all of its inputs are.
    std::vector<std::uint32_t> missing(g_.size());
    for (node_id id = 0; id < g_.size(); ++id) {
      g_.each_input(g_.nodes[id], [&](value_id input, char role) { missing[id] += carries(id, input, role); });
    }
    const auto becomes_small = [&](node_id id, value_id input, char role) {
      const node_record& node = g_.nodes[id];
      const op_spec& spec = g_.spec(node);
      if (spec.kind == op_kind::multiplies || (spec.list == op_list::allow && g_.inputs_of(node).size() == 2))
        return true;
      return carries(id, input, role) && --missing[id] == 0;
    };
    flow_.forward(small_, becomes_small, takes);
  }

  /// A value that has no range of its own is taken to be as large as what it is made from.
  void follow_ranges(const precision_options& options) {
    if (options.ranges.empty()) return;
    struct range {
      double magnitude;
      bool is_used;
    };
    std::unordered_map<std::string_view, range> ranges(options.ranges.size());
    for (const auto& [name, magnitude] : options.ranges) ranges.emplace(name, range{magnitude, false});
    std::vector<bool> measured(g_.values.size());
    for (value_id value = 0; value < g_.values.size(); ++value) {
      const auto found = ranges.find(g_.name(value));
      if (found == ranges.end() || found->first.empty()) continue;
      found->second.is_used = true;
      // A function's input is as large as its arguments, whatever else has its name.
      measured[value] = !g_.values[value].is_input;
      // A constant is known in full, and needs no margin.
      if (g_.values[value].data != no_id && !g_.values[value].is_input) continue;
      const double seen = found->second.magnitude;
      if (fit_of_magnitude(to_bits(seen * options.range_margin), low_) == constant_fit::overflows) seed(beyond_, value);
      if (seen > 0 && fit_of_magnitude(to_bits(seen), low_) == constant_fit::vanishes) seed(below_, value);
    }
    for (const auto& entry : options.ranges) {
      if (ranges.at(entry.first).is_used) continue;
      fail("the ranges name '", printable(entry.first),
           "', but the graph has no such value; measure them on this graph");
    }
    const auto takes = [&](value_id value) { return !measured[value] && keeps_size(value); };
    flow_.forward(beyond_, [&](node_id id, value_id input, char role) { return carries(id, input, role); }, takes);
    // A sum with a small value need not be small, so that only passes into and out of bodies and functions.
    flow_.forward(below_, [](node_id, value_id, char) { return false; }, takes);
  }

  const graph_store& g_;
  const value_flow& flow_;
  value_type low_;
  value_marks large_, small_, beyond_, below_;
};

}  // namespace halfamp::detail
