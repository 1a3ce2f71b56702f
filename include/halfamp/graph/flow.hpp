// Following values through a graph: from node to node, into and out of bodies and functions, and around loops.
#pragma once

#include <halfamp/graph/store.hpp>

#include <numeric>

namespace halfamp::detail {

/// For each value, the one from which a mark has spread to it, or `no_id`.
using value_marks = std::vector<value_id>;

/// Lists of items by a value, in two flat arrays.
template <class Item>
class lists_by_value {
 public:
  /// `each(add)` calls `add(value, item)` for every item, and is called twice.
  template <class Each>
  lists_by_value(std::size_t values, const Each& each) : starts_(values + 2) {
    each([&](value_id value, const Item&) { ++starts_[value + 2]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    items_.resize(starts_.back());
    each([&](value_id value, const Item& item) { items_[starts_[value + 1]++] = item; });
  }

  std::span<const Item> operator[](value_id value) const {
    return {items_.data() + starts_[value], starts_[value + 1] - starts_[value]};
  }

 private:
  std::vector<std::uint32_t> starts_;
  std::vector<Item> items_;
};

/// Spreads marks over an unfolded graph. A search passes each value and each node once, so its time is linear.
class value_flow {
 public:
  explicit value_flow(const graph_store& g)
      : g_(g),
        readers_(g.values.size(), [&](const auto& add) { each_reader(add); }),
        targets_(links_by(&value_link::from, &value_link::to)),
        sources_(links_by(&value_link::to, &value_link::from)) {}

  [[nodiscard]] value_marks no_marks() const { return value_marks(g_.values.size(), no_id); }

  /// A mark passes a node once `enters(node, input, port)`, and goes on to each output that `takes(output)`.
  template <class Enters, class Takes>
  void forward(value_marks& marks, const Enters& enters, const Takes& takes) const {
    std::vector<bool> passed(g_.size());
    search(marks, [&](value_id value, const auto& mark) {
      const auto offer = [&](value_id next, char = 0) {
        if (takes(next)) mark(next);
      };
      if (g_.scopes) std::ranges::for_each(targets_[value], offer);
      for (const auto& [id, role] : readers_[value]) {
        if (passed[id] || !enters(id, value, role)) continue;
        passed[id] = true;
        g_.each_output(g_.nodes[id], offer);
      }
    });
  }

  /// A mark goes from a node's output to each input that it `reaches(node, input, port)`.
  template <class Reaches>
  void backward(value_marks& marks, const Reaches& reaches) const {
    std::vector<bool> passed(g_.size());
    search(marks, [&](value_id value, const auto& mark) {
      if (g_.scopes) std::ranges::for_each(sources_[value], mark);
      const node_id id = g_.values[value].producer;
      if (id == no_id || passed[id]) return;
      passed[id] = true;
      g_.each_input(g_.nodes[id], [&](value_id input, char role) {
        if (reaches(id, input, role)) mark(input);
      });
    });
  }

 private:
  struct reader {
    node_id node;
    char role;
  };

  template <class Add>
  void each_reader(const Add& add) const {
    for (node_id id = 0; id < g_.size(); ++id) {
      g_.each_input(g_.nodes[id], [&](value_id value, char role) { add(value, reader{id, role}); });
    }
  }

  [[nodiscard]] lists_by_value<value_id> links_by(value_id value_link::* key, value_id value_link::* item) const {
    return {g_.scopes ? g_.values.size() : 0, [&](const auto& add) {
              if (!g_.scopes) return;
              for (const value_link& link : g_.scopes->links) add(link.*key, link.*item);
            }};
  }

  /// Calls `step(value, mark)` for each marked value, those that `mark` adds included.
  template <class Step>
  static void search(value_marks& marks, const Step& step) {
    std::vector<value_id> pending;
    for (auto value = static_cast<value_id>(marks.size()); value-- > 0;) {
      if (marks[value] != no_id) pending.push_back(value);
    }
    while (!pending.empty()) {
      const value_id value = pending.back();
      pending.pop_back();
      step(value, [&](value_id next) {
        if (marks[next] != no_id) return;
        marks[next] = marks[value];
        pending.push_back(next);
      });
    }
  }

  const graph_store& g_;
  lists_by_value<reader> readers_;
  lists_by_value<value_id> targets_, sources_;  // by link
};

}  // namespace halfamp::detail
