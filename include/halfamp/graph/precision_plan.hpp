// The second stage of the precision rewrite: spreading each type from the nodes that need it. Nodes are in an order
// of execution, so a search that stays inside a scope is one sweep forward or backward.
#pragma once

#include <halfamp/graph/precision_lists.hpp>

#include <numeric>
#include <utility>

namespace halfamp::detail {

/// How many ports read a value, by the type that they want.
struct value_uses {
  std::uint32_t as_low = 0;
  std::uint32_t as_is = 0;
  std::uint32_t as_either = 0;  // takes the low type only where that loses nothing
  bool born_low = false;        // a lowered node writes it
  bool pinned = false;          // it is read by name, from outside the graph or from a body
  bool exact = false;           // a node that is kept in float reads it
  bool delicate = false;        // that, or one on no list, such as a Cast to an index or a comparison

  [[nodiscard]] bool only_low() const { return as_low > 0 && as_is == 0 && as_either == 0; }
};

/// How a value's low form comes to be.
enum class low_form : std::uint8_t {
  unneeded,
  computed,    // by its lowered producer
  stored,      // the constant is replaced
  copied,      // the constant is stored in both types
  retargeted,  // by the Cast that made it float
  recovered,   // it is the input of the Cast that made it float
  cast,
};

class precision_plan {
 public:
  precision_plan(const graph_store& g, const precision_options& options, value_type low)
      : g_(g),
        options_(options),
        low_(low),
        flow_(g),
        misfits_(g, flow_, options, low),
        nodes_(node_classifier(g, flow_, misfits_, low).classify(options)),
        uses_(g.values.size()) {
    spread_deny();
    lower_between();
    count_uses();
    lower_clear_groups();
    pin_what_bodies_read();
  }

  [[nodiscard]] const node_plan& node(node_id id) const { return nodes_[id]; }
  [[nodiscard]] const value_uses& uses(value_id value) const { return uses_[value]; }

  [[nodiscard]] low_form form(value_id value) const {
    const value_uses& use = uses_[value];
    if (use.born_low) return low_form::computed;
    const value_record& record = g_.values[value];
    if (use.as_low == 0 && record.data == no_id) return low_form::unneeded;
    const node_record* producer = record.producer == no_id ? nullptr : &g_.nodes[record.producer];
    const bool editable =
        producer == nullptr || (!nodes_[record.producer].exact && g_.spec(*producer).supports(low_, g_.opset));
    if (editable && record.data != no_id && !record.is_input && !record.is_sparse) {
      const bool whole = producer == nullptr || g_.inputs_of(*producer).empty();
      if (use.only_low() || (whole && is_table(value))) return low_form::stored;
      if (whole && use.as_low > 0) return low_form::copied;
    }
    if (use.as_low == 0) return low_form::unneeded;
    if (editable && producer != nullptr && is_plain_cast(*producer)) {
      if (g_.type(g_.inputs_of(*producer).front()) == low_) return low_form::recovered;
      if (use.only_low()) return low_form::retargeted;
    }
    return low_form::cast;
  }

  /// 1 if the value needs a cast to serve all of its readers.
  [[nodiscard]] std::size_t casts(value_id value) const {
    const low_form how = form(value);
    return how == low_form::cast || (how == low_form::computed && uses_[value].as_is > 0);
  }

  /// One that reads from an outer scope does not count: it cannot serve the readers there.
  [[nodiscard]] bool is_plain_cast(const node_record& node) const {
    const auto is_one = [&](std::span<const value_id> ids) {
      return ids.size() == 1 && ids.front() != no_id && g_.values[ids.front()].scope == node.scope;
    };
    return g_.spec(node).kind == op_kind::cast && is_one(g_.inputs_of(node)) && is_one(g_.outputs_of(node));
  }

 private:
  using flags = std::vector<bool>;

  template <class Visit>
  void each_changing_input(node_id id, const Visit& visit) const {
    g_.each_input(g_.nodes[id], [&](value_id value, char role) {
      if (changes_with_node(role, g_.type(value))) visit(value);
    });
  }

  template <class Visit>
  void each_changing_output(node_id id, const Visit& visit) const {
    g_.each_output(g_.nodes[id], [&](value_id value, char role) {
      if (changes_with_node(role, g_.type(value))) visit(value);
    });
  }

  /// A flagged input, or `no_id`.
  [[nodiscard]] value_id flagged_input(node_id id, const flags& flagged) const {
    value_id found = no_id;
    each_changing_input(id, [&](value_id value) { found = flagged[value] ? value : found; });
    return found;
  }

  [[nodiscard]] bool has_flagged_output(node_id id, const flags& flagged) const {
    bool found = false;
    each_changing_output(id, [&](value_id value) { found = found || flagged[value]; });
    return found;
  }

  void flag_inputs(node_id id, flags& flagged) const {
    each_changing_input(id, [&](value_id value) { flagged[value] = true; });
  }

  /// Deny spreads forward through infer operations, and through the clear ones that lead to more arithmetic.
  void spread_deny() {
    value_marks feeds_arithmetic = flow_.no_marks(), denied = flow_.no_marks();
    for (node_id id = 0; id < g_.size(); ++id) {
      const op_list list = nodes_[id].list;
      if (list == op_list::deny) g_.each_output(g_.nodes[id], [&](value_id value, char) { denied[value] = value; });
      if (list != op_list::deny && list != op_list::infer) continue;
      each_changing_input(id, [&](value_id value) { feeds_arithmetic[value] = value; });
    }
    flags leads_to_arithmetic(g_.size());
    flow_.backward(feeds_arithmetic, [&](node_id id, value_id input, char role) {
      leads_to_arithmetic[id] = true;
      return nodes_[id].list == op_list::clear && changes_with_node(role, g_.type(input));
    });
    const auto deny = [&](node_id id, value_id input, char role) {
      if (!changes_with_node(role, g_.type(input))) return false;
      bool conducts = nodes_[id].list == op_list::infer;
      if (nodes_[id].list == op_list::clear) conducts = leads_to_arithmetic[id];
      if (conducts) nodes_[id] = {.list = op_list::deny, .reason = precision_reason::after_deny, .cause = input};
      return conducts;
    };
    flow_.forward(denied, deny, [](value_id) { return true; });
  }

  /// Lowers what lies on a path from one lowered node to another.
  void lower_between() {
    flags after_low(g_.values.size()), before_low(g_.values.size());
    const auto follows_low = [&](node_id id) { return nodes_[id].can_lower && flagged_input(id, after_low) != no_id; };
    for (node_id id = 0; id < g_.size(); ++id) {
      if (nodes_[id].low || follows_low(id)) each_changing_output(id, [&](value_id value) { after_low[value] = true; });
    }
    for (node_id id = g_.size(); id-- > 0;) {
      if (!nodes_[id].low && has_flagged_output(id, before_low) && follows_low(id)) {
        nodes_[id].low = true;
        nodes_[id].reason = precision_reason::between_lowered;
      }
      if (nodes_[id].low) flag_inputs(id, before_low);
    }
  }

  void count_uses() {
    const auto pin = [&](value_id value) {
      uses_[value].pinned = true;
      ++uses_[value].as_is;
    };
    for (const value_id value : g_.outputs) pin(value);
    for (value_id value = 0; g_.scopes && value < g_.values.size(); ++value) {
      if (g_.values[value].leaves_body) pin(value);
    }
    for (node_id id = 0; id < g_.size(); ++id) {
      const node_plan& plan = nodes_[id];
      g_.each_input(g_.nodes[id], [&](value_id value, char role) {
        value_uses& use = uses_[value];
        use.exact = use.exact || plan.exact;
        use.delicate = use.delicate || plan.exact || (plan.list == op_list::unlisted && role != port::layout);
        if (plan.exact || (role != port::any && role != port::layout)) {
          ++use.as_is;
        } else if (role == port::any) {
          ++use.as_either;
        }
      });
      if (plan.low) set_low(id, true);
    }
    if (g_.scopes) keep_arguments_exact();
  }

  /// What a kept node reads inside a function must not be rounded before the call.
  void keep_arguments_exact() {
    value_marks exact = flow_.no_marks();
    for (value_id value = 0; value < g_.values.size(); ++value) exact[value] = uses_[value].exact ? value : no_id;
    flow_.backward(exact, [](node_id, value_id, char) { return false; });
    for (value_id value = 0; value < g_.values.size(); ++value) uses_[value].exact = exact[value] != no_id;
  }

  /// A float node in a body goes on reading a computed value by its old name.
  void pin_what_bodies_read() {
    for (node_id id = 0; g_.scopes && id < g_.size(); ++id) {
      g_.each_input(g_.nodes[id], [&](value_id value, char) {
        value_uses& use = uses_[value];
        const bool is_outer = g_.values[value].scope != g_.nodes[id].scope;
        use.pinned = use.pinned || (is_outer && use.born_low && use.as_is > 0 && !nodes_[id].low);
      });
    }
  }

  /// Moves a node's ports from one type to the other.
  void set_low(node_id id, bool low) {
    nodes_[id].low = low;
    each_changing_input(id, [&](value_id value) {
      --(low ? uses_[value].as_is : uses_[value].as_low);
      ++(low ? uses_[value].as_low : uses_[value].as_is);
    });
    each_changing_output(id, [&](value_id value) { uses_[value].born_low = low; });
  }

  [[nodiscard]] bool is_undecided_clear(node_id id) const {
    return id != no_id && nodes_[id].list == op_list::clear && nodes_[id].can_lower && !nodes_[id].low;
  }

  /// Finds each connected group of the clear nodes that are still float, and decides it as a whole.
  void lower_clear_groups() {
    // A union-find, and beside it a ring through the members of each set.
    std::vector<node_id> parent(g_.size());
    std::iota(parent.begin(), parent.end(), node_id{0});
    std::vector<node_id> next = parent;
    const auto root = [&](node_id id) {
      while (parent[id] != id) id = parent[id] = parent[parent[id]];
      return id;
    };
    for (node_id id = 0; id < g_.size(); ++id) {
      if (!is_undecided_clear(id)) continue;
      each_changing_input(id, [&](value_id value) {
        if (!is_undecided_clear(g_.values[value].producer)) return;
        const node_id ours = root(id), theirs = root(g_.values[value].producer);
        parent[std::max(ours, theirs)] = std::min(ours, theirs);
        std::swap(next[ours], next[theirs]);
      });
    }
    std::vector<node_id> group, counted_by(g_.values.size(), no_id);
    std::vector<value_id> touched;
    for (node_id id = 0; id < g_.size(); ++id) {
      if (parent[id] != id || !is_undecided_clear(id)) continue;
      group.assign(1, id);
      while (next[group.back()] != id) group.push_back(next[group.back()]);
      touched.clear();
      const auto touch = [&](value_id value) {
        if (std::exchange(counted_by[value], id) != id) touched.push_back(value);
      };
      for (const node_id member : group) {
        each_changing_input(member, touch);
        each_changing_output(member, touch);
      }
      decide_group(group, touched);
    }
  }

  /// A group beside a lowered node is lowered, unless that takes more casts, or takes as many and would round a
  /// float value on its way to a float reader. No saving is worth rounding one on its way to a delicate reader: an
  /// index of 2049 would become 2048.
  void decide_group(std::span<const node_id> group, std::span<const value_id> touched) {
    bool beside_low = false;
    for (const node_id id : group) {
      each_changing_input(id, [&](value_id value) { beside_low = beside_low || uses_[value].born_low; });
      each_changing_output(id, [&](value_id value) { beside_low = beside_low || uses_[value].as_low > 0; });
    }
    if (!beside_low) return;
    const auto count_casts = [&] {
      std::size_t count = 0;
      for (const value_id value : touched) count += casts(value);
      return count;
    };
    const std::size_t before = count_casts();
    for (const node_id id : group) set_low(id, true);
    const std::size_t after = count_casts();
    bool casts_down = false, casts_up = false, rounds = false, delicate = false;
    for (const node_id id : group) {
      each_changing_input(id, [&](value_id value) {
        const low_form how = form(value);
        casts_down = casts_down || how == low_form::cast;
        rounds = rounds || (how != low_form::computed && how != low_form::recovered);
      });
      each_changing_output(id, [&](value_id value) {
        casts_up = casts_up || casts(value) > 0;
        delicate = delicate || uses_[value].delicate;
      });
    }
    const bool saves = after < before || (after == before && !(casts_down && casts_up));
    const bool lower = saves && !(rounds && delicate);
    for (const node_id id : group) {
      if (!lower) set_low(id, false);
      nodes_[id].reason = lower ? precision_reason::beside_lowered : precision_reason::fewer_casts;
    }
  }

  [[nodiscard]] bool is_table(value_id value) const {
    const value_uses& use = uses_[value];
    return options_.lower_tables && g_.type(value) == value_type::float32 && use.as_is > 0 && !use.pinned &&
           !use.exact && misfits_.of(value).reason == precision_reason::none && foreign_op.supports(low_, g_.opset) &&
           g_.constants[g_.values[value].data]->bytes.size() / sizeof(float) >= options_.smallest_table;
  }

  const graph_store& g_;
  const precision_options& options_;
  value_type low_;
  value_flow flow_;
  misfit_table misfits_;
  std::vector<node_plan> nodes_;
  std::vector<value_uses> uses_;
};

}  // namespace halfamp::detail
