// A record of a tree's shape and modes that stays safe to use when the tree changes.
#pragma once

#include <halfamp/module/identity_index.hpp>
#include <halfamp/module/spelling.hpp>
#include <halfamp/module/visitor.hpp>

#include <algorithm>
#include <numeric>

namespace halfamp::detail::tree {

/// Once the user's code has run, no saved address is followed unless a weak pointer vouches for it. Modules are found
/// again by walking the live tree beside the record, from the root and from each object that a shared_ptr held.
class saved_modes {
 public:
  /// A module or a container.
  struct record {
    std::size_t first_edge = 0, end_edge = 0;
    bool is_module = false;
    bool training = false;
    /// Only raw or weak pointers led to it when it was first met.
    bool borrowed = false;
    /// Its setter was called, so it is owed a second call whatever its flag says.
    bool told = false;
  };

  /// Reads the tree. Returns the object of each record, which holds until the tree changes.
  std::vector<node> save(const node& root) {
    root_ = root;
    std::vector<node> objects;
    std::vector<std::pair<std::size_t, node>> borrowed;  // these wait, so that an object's owner claims it first
    std::weak_ptr<const void> watch;

    const auto enter = [&](node at, const route& way) {
      const auto [index, is_new] = numbers_.insert(identify(at));
      if (is_new) {
        const bool training = is_module(at) && at.type->is_training(at.object);
        records_.push_back({0, 0, is_module(at), training, way.kind == ownership::borrowed});
        objects.push_back(at);
      } else if (at.type->members != nullptr && objects[index].type->members == nullptr) {
        const std::string base = type_name(objects[index].type->id);
        fail("a ", type_name(at.type->id), " is held as a ", base, ", which hides its members: give ", base,
             " a virtual visit_members(halfamp::member_visitor&), and override it");
      }
      if (way.kind == ownership::shared && (is_new || records_[index].borrowed))
        holders_.push_back({std::move(watch), way.holder, index});
      return index;
    };
    const auto add_edge = [&](const member& found) {
      route way{.watch = &watch};
      const node at = unwrap(found.place, way);
      if (!at || is_left_alone(found, at, way)) return;
      edges_.push_back({keys_.size(), at.object, static_cast<std::uint32_t>(found.name.size()), 0});
      keys_ += found.name;
      if (way.kind == ownership::borrowed) {
        borrowed.emplace_back(edges_.size() - 1, at);
      } else {
        edges_.back().target = enter(at, way);
      }
    };

    add_edge({"", root});
    for (std::size_t done = 0, next_borrowed = 0; done < objects.size() || next_borrowed < borrowed.size();) {
      if (done == objects.size()) {
        const auto [index, at] = borrowed[next_borrowed++];
        edges_[index].target = enter(at, {.kind = ownership::borrowed});
        continue;
      }
      records_[done].first_edge = edges_.size();
      list_members(node{objects[done]}, true, nullptr, [&](const member& found) { add_edge(found); });
      records_[done++].end_edge = edges_.size();
    }
    make_room(borrowed.size());
    return objects;
  }

  /// Calls `reach(module, record)` once for each live module that has a record, before it looks at its members.
  /// Members are listed inside `attempt(action)`, which may keep one module's exception from ending the walk.
  /// It allocates nothing until it has met more new objects than were saved.
  template <class Reach, class Attempt>
  void revisit(const Reach& reach, const Attempt& attempt) {
    seen_.assign(numbers_.size(), false);
    stack_.clear();
    borrowed_.clear();
    const auto is_first_sight = [&](pairing next) {
      const std::uint32_t number = numbers_.number_of(identify(next.at), next.index);
      if (number >= seen_.size()) seen_.resize(number + 1);
      if (seen_[number]) return false;
      seen_[number] = true;
      return true;
    };
    const auto claim = [&](pairing next) {
      if (is_first_sight(next)) stack_.push_back(next);
    };
    const auto follow_edge = [&](const node& place, const edge& saved) {
      route way;
      const node at = unwrap(place, way);
      if (!is_writable(at)) return;
      if (way.kind != ownership::borrowed) return claim({at, saved.target});
      // A pointer into the tree that has not moved dangles if the owner has dropped its target.
      if (at.object != saved.address || records_[saved.target].borrowed) borrowed_.push_back({at, saved.target});
    };
    const auto drain = [&] {
      while (!stack_.empty()) {
        const pairing next = stack_.back();
        stack_.pop_back();
        record& saved = records_[next.index];
        if (saved.is_module && is_module(next.at)) reach(next.at, saved);
        const auto first = static_cast<std::ptrdiff_t>(stack_.size());
        attempt([&] { match_members(next.at, saved, follow_edge); });
        std::reverse(stack_.begin() + first, stack_.end());
      }
    };

    // A holder is claimed at once, so that it keeps its own record at whichever path it turns up.
    for (holder& held : holders_) {
      const node at = held.watch.expired() ? node{} : unwrap(held.object);
      held.claimed = is_writable(at) && is_first_sight({at, held.index});
    }
    if (!edges_.empty()) follow_edge(root_, edges_.front());
    drain();
    for (const holder& held : holders_) {
      const auto alive = held.watch.lock();
      if (const node at = alive && held.claimed ? unwrap(held.object) : node{}) stack_.push_back({at, held.index});
      drain();
    }
    for (std::size_t done = 0; done < borrowed_.size(); ++done) {
      claim(borrowed_[done]);
      drain();
    }
  }

  /// Whether a holder has been freed. A `revisit` during which that happens passes over a module that takes its
  /// address.
  [[nodiscard]] bool has_lost_a_holder() const {
    return std::any_of(holders_.begin(), holders_.end(), [](const holder& held) { return held.watch.expired(); });
  }

 private:
  struct edge {
    std::size_t key_begin;
    const void* address;  // compared, never followed
    std::uint32_t key_size;
    std::uint32_t target;
  };

  struct holder {
    std::weak_ptr<const void> watch;
    node object;
    std::uint32_t index;
    bool claimed = false;
  };

  /// A live object and its record.
  struct pairing {
    node at;
    std::uint32_t index;
  };

  /// For all that was saved, and a replacement for each.
  void make_room(std::size_t borrowed_edges) {
    numbers_.reserve(2 * records_.size());
    seen_.reserve(2 * records_.size());
    stack_.reserve(edges_.size());
    borrowed_.reserve(2 * borrowed_edges);
    std::size_t most_members = 0;
    for (const record& saved : records_) most_members = std::max(most_members, saved.end_edge - saved.first_edge);
    by_key_.reserve(most_members);
  }

  static bool is_writable(const node& at) { return at && !(at.type->read_only && is_module(at)); }

  /// A pointer to const says "not mine to change". A const member more likely comes from a slip.
  static bool is_left_alone(const member& found, node at, const route& way) {
    if (at.type->read_only && way.indirect) return true;
    if (!is_writable(at))
      fail("the module ", quote(found.name), ", a ", type_name(at.type->id), ", is const, so its mode cannot be set: ",
           "remove const from it and from visit_members, or list a pointer to const to leave it alone");
    return false;
  }

  [[nodiscard]] std::string_view key_of(const edge& saved) const {
    return {keys_.data() + saved.key_begin, saved.key_size};
  }

  /// Calls `matched(place, edge)` for each member whose name was saved. Mostly they come in the saved order.
  template <class Matched>
  void match_members(const node& parent, const record& saved, const Matched& matched) {
    if (saved.first_edge == saved.end_edge) return;
    std::size_t expected = saved.first_edge;
    by_key_.clear();
    list_members(parent, true, nullptr, [&](const member& found) {
      if (expected == saved.end_edge || key_of(edges_[expected]) != found.name) {
        if (!is_writable(unwrap(found.place))) return;
        const std::optional<std::size_t> known = find_edge(saved, found.name);
        if (!known) return;
        expected = *known;
      }
      matched(found.place, edges_[expected++]);
    });
  }

  std::optional<std::size_t> find_edge(const record& parent, std::string_view key) {
    const auto key_at = [&](std::size_t index) { return key_of(edges_[index]); };
    if (by_key_.empty()) {
      by_key_.resize(parent.end_edge - parent.first_edge);
      std::iota(by_key_.begin(), by_key_.end(), parent.first_edge);
      std::ranges::sort(by_key_, {}, [&](std::size_t index) { return std::pair{key_at(index), index}; });
    }
    const auto found = std::ranges::lower_bound(by_key_, key, {}, key_at);
    return found != by_key_.end() && key_at(*found) == key ? std::optional{*found} : std::nullopt;
  }

  node root_;
  identity_index numbers_;  // an object that was there from the start has the number of its record
  std::vector<record> records_;
  std::vector<edge> edges_;  // the first leads to the root
  std::vector<holder> holders_;
  std::string keys_;

  // What `revisit` works in.
  std::vector<bool> seen_;
  std::vector<pairing> stack_, borrowed_;
  std::vector<std::size_t> by_key_;  // one parent's edges, sorted once a member comes out of order
};

}  // namespace halfamp::detail::tree
