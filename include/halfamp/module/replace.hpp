// Replaces what a dotted path names.
#pragma once

#include <halfamp/core/warning.hpp>
#include <halfamp/module/path.hpp>

#include <exception>

namespace halfamp {
namespace detail::tree {

/// Whether a pointer of this type can point to `target`.
inline bool can_point(const pointer_type& pointer, const node& target) {
  if (!target || (target.type->read_only && !pointer.to_const) || view_as(target, pointer.pointee) == nullptr)
    return false;
  return pointer.kind != ownership::sole || pointer.deletes_derived || identify(target).type == pointer.pointee;
}

template <class Pointer>
void reseat(const node& place, Pointer&& source, const std::shared_ptr<const void>& owner = {}) {
  const pointer_type& pointer = place.type->pointer;
  pointer.reseat(place.object, view_as(node_of(*source), pointer.pointee), owner);
}

/// Points the pointer at `place` to the object that `value` points to, or to a new one made from `value`.
/// Like `assign_to`, it moves from `value` only if it returns true.
template <class Value>
bool repoint(const node& place, Value&& value) {
  using type = std::decay_t<Value>;
  const pointer_type& pointer = place.type->pointer;
  if (pointer.reseat == nullptr) return false;
  const auto share = [&](const auto& owner) { reseat(place, owner, owner); };
  if constexpr (!object_pointer<type>) {
    if constexpr (std::is_same_v<type, std::remove_cvref_t<Value>>) {
      const node fresh = node_of(const_cast<type&>(value));  // its copy will not be const
      if (pointer.kind == ownership::borrowed || !can_point(pointer, fresh)) return false;
      if (pointer.kind == ownership::shared) {
        share(std::make_shared<type>(std::forward<Value>(value)));
      } else {
        reseat(place, new type(std::forward<Value>(value)));
      }
      return true;
    }
  } else if constexpr (std::is_pointer_v<type>) {
    if (pointer.kind != ownership::borrowed || !can_point(pointer, node_at(type{value}))) return false;
    reseat(place, value);
    return true;
  } else if constexpr (std::is_constructible_v<std::shared_ptr<pointee_t<type>>, Value> && requires { *value; }) {
    if (!can_point(pointer, node_at(value.get()))) return false;
    if (pointer.kind == ownership::shared) {
      share(std::shared_ptr<pointee_t<type>>{std::forward<Value>(value)});
      return true;
    }
    if constexpr (std::is_same_v<type, std::unique_ptr<pointee_t<type>>>) {
      if (pointer.kind != ownership::sole) return false;
      reseat(place, value.release());
      return true;
    }
  }
  return false;
}

/// Assigns to a place of the value's own type, or to an optional of it. The value passes through a local, because
/// it may lie inside what it replaces.
template <class Value>
bool assign_to(const node& place, Value&& value) {
  using type = std::decay_t<Value>;
  const identity whole = identify(place);
  if constexpr (std::is_move_assignable_v<type>) {
    if (whole.type == id_of<type>) {
      type local(std::forward<Value>(value));
      *static_cast<type*>(whole.address) = std::move(local);
      return true;
    }
  }
  if constexpr (!std::is_same_v<type, std::nullopt_t> && std::is_move_constructible_v<type>) {
    if (whole.type == id_of<std::optional<type>>) {
      type local(std::forward<Value>(value));
      static_cast<std::optional<type>*>(whole.address)->emplace(std::move(local));
      return true;
    }
  }
  return false;
}

/// Replaces a member, or else the first thing that it leads to which can take the value. Returns what stood in the way,
/// or "".
template <class Value>
std::string replace(const member& found, Value&& value) {
  if (found.pinned) return concat("cannot be replaced: ", *found.pinned);
  if (found.temporary) return "cannot be replaced: its parent lists a temporary pointer, and would not see the change";
  using type = std::decay_t<Value>;
  if constexpr (std::is_polymorphic_v<type>) {
    if (const type_id real = identify(node_of(value)).type; real != id_of<type>)
      return concat("would get only the base of a ", type_name(real), ": pass it as that, or by pointer");
  }
  route way;
  for (node at = found.place; at; at = follow_once(at, way)) {
    if (at.type->read_only) return "is const, and cannot be replaced";
    // NOLINTNEXTLINE(bugprone-use-after-move): neither moves unless it succeeds
    if (tree::assign_to(at, std::forward<Value>(value)) || tree::repoint(at, std::forward<Value>(value))) return "";
  }
  if (!std::is_move_assignable_v<type> && first_of_type(found.place, id_of<type>))
    return concat("is ", contents_of(found.place),
                  ", which has no assignment: hold it in a std::unique_ptr or std::optional");
  return concat("is ", contents_of(found.place), ", and cannot take a ", type_name(id_of<type>));
}

}  // namespace detail::tree

/// Replaces what the path names, which must exist, with `value`.
///
/// A member takes a value of its own type, and an optional also of its content's. A unique or shared pointer takes a
/// pointer that converts to it, or an object, for which it allocates: other owners keep the old one. A raw pointer
/// takes another, or an object, which is assigned to its target. A variant takes a variant, or an object of the
/// type that it holds.
///
/// Refused, with the tree and `value` left as they were: a path that does not exist, any other type, a const member,
/// and a member that its parent has pinned. Any other exception leaves the tree as it was too, unless it comes from the
/// value's own move. One from `visit_members` after the change becomes a warning.
template <module_tree Tree, class Value>
  requires(!std::is_const_v<Tree>)
void set_by_path(Tree& tree, std::string_view path, Value&& value) {
  static_assert(std::is_constructible_v<std::decay_t<Value>, Value>,
                "set_by_path cannot copy this value: pass it with std::move, or in a std::unique_ptr");
  using detail::tree::member;
  const detail::tree::path_lookup lookup{detail::tree::node_of(tree), path, [](const member&) {}};
  lookup.require_found();
  std::string problem;
  bool replaced = false;
  const auto replace_and_confirm = [&] {
    const void* replacement = nullptr;
    lookup.with_member([&](const member& found) {
      problem = detail::tree::replace(found, std::forward<Value>(value));
      replaced = problem.empty();
      replacement = detail::tree::unwrap(found.place).object;
    });
    // A local copy of a pointer looks like a member, until it is listed again.
    lookup.with_member([&](const member& found) {
      if (!replaced || detail::tree::unwrap(found.place).object == replacement) return;
      replaced = false;
      problem = "was not replaced, because its parent lists a copy of the pointer: list the member itself";
    });
  };
  std::exception_ptr thrown;
  detail::catching(replace_and_confirm, [&](const char* what) {
    if (replaced) {
      detail::warn_without_throwing("set_by_path has made its change, but then listing the parent's members threw: ",
                                    what);
    } else {
      thrown = std::current_exception();
    }
  });
  if (thrown) std::rethrow_exception(thrown);
  if (!problem.empty()) lookup.refuse(problem);
}

}  // namespace halfamp
