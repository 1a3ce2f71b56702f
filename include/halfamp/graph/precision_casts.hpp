// The last stage of the precision rewrite: building the new graph, with at most one new cast on each value.
#pragma once

#include <halfamp/graph/precision_plan.hpp>

#include <unordered_set>

namespace halfamp::detail {

/// Makes names for new values and nodes. Each has a type's name in it, so only the few old names that do too can
/// clash, and only those are looked up.
class fresh_names {
 public:
  explicit fresh_names(const graph_store& g) {
    const auto note = [&](std::string_view name) {
      if (name.find("float") != std::string_view::npos) taken_.insert(name);
    };
    for (const value_record& value : g.values) note(g.text(value.name));
    for (const node_record& node : g.nodes) note(g.text(node.name));
    if (g.source) std::ranges::for_each(g.source->hidden_names, note);
  }

  /// What derives from an unnamed value is unnamed too. Scopes may use the same names, so each has its own ending.
  [[nodiscard]] std::string make(std::string_view base, std::string_view link, value_type type, scope_id scope) const {
    if (base.empty()) return {};
    std::string name = concat(base, link, name_of(type));
    if (scope != main_scope) name += concat("_in_", scope);
    const std::size_t stem = name.size();
    for (int attempt = 2; taken_.contains(name); ++attempt) name = concat(name.substr(0, stem), '_', attempt);
    return name;
  }

 private:
  std::unordered_set<std::string_view> taken_;
};

class cast_placer {
 public:
  cast_placer(const graph_store& g, const precision_plan& plan, value_type low)
      : g_(g), plan_(plan), low_(low), names_(g), forms_(g.values.size()) {}

  graph_store build() && {
    std::size_t casts = 0;
    for (value_id value = 0; value < g_.values.size(); ++value) casts += plan_.casts(value);
    out_ = g_.without_nodes(casts);
    for (value_id value = 0; value < g_.values.size(); ++value) {
      forms_[value].as_is = value;
      if (g_.values[value].data != no_id && plan_.form(value) == low_form::stored) store_low(value);
    }
    for (node_id id = 0; id < g_.size(); ++id) place(id);
    return std::move(out_);
  }

 private:
  /// The values of the new graph that stand for one of the old, where they exist so far.
  struct forms {
    value_id as_is = no_id;
    value_id low = no_id;
    bool low_first = false;   // the low form is the original, and the other a cast of it
    bool low_is_old = false;  // the old graph had the low form, so its own casts to that type stay

    [[nodiscard]] value_id first() const { return low_first ? low : as_is; }
  };

  void retype(value_id value) {
    out_.values[value].type = low_;
    forms_[value] = {.low = value, .low_first = true};
  }

  void store_low(value_id value) {
    const std::uint32_t data = g_.values[value].data;
    out_.constants[data] = std::make_shared<const constant_data>(lowered(*g_.constants[data], low_));
    retype(value);
  }

  value_id derive(value_id value, value_type type) {
    const scope_id scope = g_.values[value].scope;
    return out_.add_value(names_.make(g_.name(value), "_", type, scope), type, scope);
  }

  /// A cast joins the region of the node that it is placed beside. It lies in the scope of its value, so that both
  /// branches of an If share it, and a loop does not repeat it.
  void add_cast(value_id of, value_id from, value_id to, const node_record& beside) {
    const scope_id scope = g_.values[of].scope;
    out_.append({.op = out_.add_op("Cast"),
                 .name = out_.add_name(names_.make(g_.name(of), "_cast_to_", out_.type(to), scope)),
                 .region = beside.region,
                 .scope = scope,
                 .why_type = precision_reason::inserted_cast,
                 .why_region = beside.region == no_id ? region_reason::none : region_reason::grouped},
                {&from, 1}, {}, {&to, 1});
  }

  value_id read_low(value_id value, const node_record& reader) {
    forms& form = forms_[value];
    if (form.low != no_id) return form.low;
    form.low = derive(value, low_);
    if (plan_.form(value) == low_form::copied) {
      out_.set_data(form.low, lowered(*g_.constants[g_.values[value].data], low_));
    } else {
      add_cast(value, form.as_is, form.low, reader);
    }
    return form.low;
  }

  value_id read_as_is(value_id value, const node_record& reader) {
    forms& form = forms_[value];
    if (form.as_is != no_id) return form.as_is;
    form.as_is = derive(value, value_type::float32);
    add_cast(value, form.low, form.as_is, reader);
    return form.as_is;
  }

  value_id read(value_id value, char role, const node_plan& plan, node_record& reader) {
    if (value == no_id) return no_id;
    if (plan.low && changes_with_node(role, g_.type(value))) return read_low(value, reader);
    if (plan.exact || (role != port::any && role != port::layout)) return read_as_is(value, reader);
    if (forms_[value].low_first) reader.why_type = precision_reason::reads_low;
    return forms_[value].first();
  }

  /// The value that a node writes in place of its old output. One that is read by name stays, behind a cast.
  value_id write(value_id value, node_record& writer) {
    if (value == no_id) return no_id;
    const low_form form = plan_.form(value);
    if (form == low_form::stored) writer.why_type = precision_reason::stored_low;
    if (form == low_form::retargeted) writer.why_type = precision_reason::retargeted_cast;
    if (form != low_form::computed && form != low_form::retargeted) return value;
    if (plan_.uses(value).pinned) {
      forms_[value] = {.as_is = value, .low = derive(value, low_), .low_first = true};
    } else {
      retype(value);
    }
    return forms_[value].low;
  }

  /// Lets an old cast do the work of a new one. Returns true if it has no work left, and is dropped.
  bool absorb_cast(value_id from, value_id to) {
    forms& source = forms_[from];
    const value_uses& use = plan_.uses(to);
    if (g_.type(to) == value_type::float32) {
      if (source.as_is == no_id && !use.only_low()) source.as_is = to;
      const bool reads_low = out_.type(source.first()) == low_;
      if (!reads_low && (g_.type(from) != value_type::float32 || plan_.form(to) != low_form::retargeted)) return false;
      if (!reads_low && source.low == no_id) {
        source.low = to;
        return false;
      }
      forms_[to] = {.as_is = to,
                    .low = reads_low ? source.first() : source.low,
                    .low_first = use.only_low(),
                    .low_is_old = g_.type(from) == low_};
      return use.only_low();
    }
    if (g_.type(to) != low_ || g_.type(from) != value_type::float32) return false;
    if (source.low == no_id) {
      source.low = to;
      source.low_is_old = true;
    }
    if (source.low_is_old || use.pinned) return false;
    forms_[to].as_is = source.low;
    return true;
  }

  void place(node_id id) {
    const node_record& old = g_.nodes[id];
    const node_plan& plan = plan_.node(id);
    const auto inputs = g_.inputs_of(old), outputs = g_.outputs_of(old);
    if (!plan.exact && plan_.is_plain_cast(old) && absorb_cast(inputs.front(), outputs.front())) {
      out_.values[outputs.front()].producer = no_id;
      return;
    }
    node_record node = old;
    // What an earlier run lowered or added keeps the reason that it was given then.
    const bool settled =
        plan.reason == precision_reason::not_float32 || old.why_type == precision_reason::inserted_cast;
    if (!settled || old.why_type == precision_reason::none) {
      node.why_type = plan.reason;
      node.cause = plan.cause;
    }
    reads_.clear();
    writes_.clear();
    for (const value_id value : inputs) reads_.push_back(read(value, g_.spec(old).input(reads_.size()), plan, node));
    for (const value_id value : outputs) writes_.push_back(write(value, node));
    out_.append(node, reads_, g_.captures_of(old), writes_);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (writes_[i] != outputs[i]) add_cast(outputs[i], writes_[i], outputs[i], node);
    }
  }

  const graph_store& g_;
  const precision_plan& plan_;
  value_type low_;
  fresh_names names_;
  std::vector<forms> forms_;
  graph_store out_;
  std::vector<value_id> reads_, writes_;
};

}  // namespace halfamp::detail
