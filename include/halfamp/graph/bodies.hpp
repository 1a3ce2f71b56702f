// The nodes inside control-flow bodies and functions. A graph keeps them apart from its own. The precision rewrite
// unfolds them into one order of execution, so that it follows a value into a body as it does anywhere else.
#pragma once

#include <halfamp/graph/store.hpp>

namespace halfamp::detail {

/// Calls `visit` on the nodes that lie inside one of the main graph's, at any depth. A function's nodes lie inside its
/// first call.
template <class Visit>
void each_inner_node(const graph_store& g, const node_record& holder, const Visit& visit) {
  if (!holder.holds_bodies) return;
  const auto [first, end] = g.inner->places.at(holder.origin);
  for (node_id id = first; id < end; ++id) visit(g.inner->nodes[id]);
}

/// The graph with the inner nodes before the node that holds them. That then captures only what its bodies give back
/// as it is.
inline graph_store unfolded(const graph_store& g) {
  const node_list& inner = *g.inner;
  graph_store out = g.without_nodes(inner.size());
  std::vector<value_id> captures;
  for (const node_record& node : g.nodes) {
    each_inner_node(g, node, [&](node_record inside) {
      inside.region = node.region;
      out.append(inside, inner.inputs_of(inside), inner.captures_of(inside), inner.outputs_of(inside));
    });
    captures.clear();
    for (const value_id value : g.captures_of(node)) {
      if (g.values[value].leaves_body) captures.push_back(value);
    }
    out.append(node, g.inputs_of(node), captures, g.outputs_of(node));
  }
  out.inner = nullptr;
  return out;
}

/// The reverse of `unfolded`.
inline graph_store folded(graph_store g) {
  if (!g.scopes) return g;
  graph_store out = g.without_nodes();
  const auto inner = std::make_shared<inner_node_list>();
  std::vector<value_id> captures;
  const auto capture = [&](std::span<const value_id> values) {
    for (const value_id value : values) {
      if (value != no_id && g.values[value].scope == main_scope) captures.push_back(value);
    }
  };
  for (node_id first = 0; const node_record& node : g.nodes) {
    if (node.scope != main_scope) {
      capture(g.reads_of(node));
      inner->push(node, g.inputs_of(node), g.captures_of(node), g.outputs_of(node));
      g.each_output(node, [&](value_id value, char) { out.values[value].producer = no_id; });
    } else if (node.holds_bodies) {
      capture(g.captures_of(node));
      std::ranges::sort(captures);
      captures.erase(std::unique(captures.begin(), captures.end()), captures.end());
      out.append(node, g.inputs_of(node), captures, g.outputs_of(node));
      captures.clear();
      inner->places[node.origin] = {first, inner->size()};
      first = inner->size();
    } else {
      out.append(node, g.inputs_of(node), {}, g.outputs_of(node));
    }
  }
  out.inner = inner;
  return out;
}

}  // namespace halfamp::detail
