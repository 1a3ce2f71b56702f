// The user's edits of the four lists: by operation, by name and by pattern.
#pragma once

#include <halfamp/graph/precision_options.hpp>
#include <halfamp/graph/store.hpp>

#include <optional>
#include <set>

namespace halfamp::detail {

/// A star in the pattern stands for any text, and every other character for itself.
constexpr bool matches_pattern(std::string_view pattern, std::string_view name) {
  std::size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == name;
  if (!name.starts_with(pattern.substr(0, star))) return false;
  for (name.remove_prefix(star);; name.remove_prefix(star)) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    if (star == std::string_view::npos) return name.ends_with(pattern);
    const std::size_t place = name.find(pattern.substr(0, star));
    if (place == std::string_view::npos) return false;
    name.remove_prefix(place);
  }
}

class list_edits {
 public:
  list_edits(const graph_store& g, const precision_options& options) : g_(g), nodes_(options.nodes) {
    for (const op_record& op : g.ops) {
      const auto edit = options.operations.find(op.name);
      by_op_.push_back(edit == options.operations.end() ? std::nullopt : std::optional(edit->second));
    }
    for (const auto& [name, list] : nodes_) {
      if (name.find('*') != std::string::npos) patterns_.emplace(name.size(), std::pair{std::string_view(name), list});
    }
  }

  std::optional<op_list> find(const node_record& node) {
    std::optional<op_list> list = by_op_[node.op];
    if (nodes_.empty()) return list;
    // From the least specific to the most.
    for (const auto& [size, pattern] : patterns_) {
      each_name(node, [&, &edit = pattern](std::string_view name) {
        if (matches_pattern(edit.first, name)) apply(edit.first, edit.second, list);
      });
    }
    each_name(node, [&](std::string_view name) {
      if (const auto edit = nodes_.find(name); edit != nodes_.end()) apply(edit->first, edit->second, list);
    });
    return list;
  }

  void refuse_unmatched() const {
    for (const auto& [name, list] : nodes_) {
      if (!matched_.contains(name)) fail("no node, node output or constant is named '", name, "'; check its spelling");
    }
  }

 private:
  template <class Visit>
  void each_name(const node_record& node, const Visit& visit) const {
    const auto offer = [&](std::string_view name) {
      if (!name.empty()) visit(name);
    };
    g_.each_input(node, [&](value_id value, char) {
      if (g_.values[value].data != no_id) offer(g_.name(value));
    });
    g_.each_output(node, [&](value_id value, char) { offer(g_.name(value)); });
    offer(g_.text(node.name));
  }

  void apply(std::string_view key, op_list edit, std::optional<op_list>& list) {
    matched_.insert(key);
    list = edit;
  }

  const graph_store& g_;
  const std::map<std::string, op_list, std::less<>>& nodes_;
  std::vector<std::optional<op_list>> by_op_;
  std::multimap<std::size_t, std::pair<std::string_view, op_list>> patterns_;  // by their length
  std::set<std::string_view> matched_;
};

}  // namespace halfamp::detail
