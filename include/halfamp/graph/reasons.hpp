// The reasons that the passes give for their decisions.
#pragma once

#include <halfamp/core/config.hpp>

#include <cstdint>
#include <string_view>

namespace halfamp {

/// Why `rewrite_precision` gave a node its type. `describe` says what each means. The list may grow at its end.
enum class precision_reason : std::uint8_t {
  none,
  allow_list,
  between_lowered,
  beside_lowered,
  stored_low,
  inserted_cast,
  retargeted_cast,
  reads_low,
  deny_list,
  after_deny,
  amp_disabled,
  constant_overflows,
  constant_vanishes,
  float_mask,
  unsupported,
  unlisted,
  not_between_lowered,
  not_beside_lowered,
  fewer_casts,
  not_float32,
  unknown_type,
  range_overflows,
  range_vanishes,
  phase,
  square,
  quantized,
  in_kept_node,
  mixed_calls,
};

/// Why a partition put a node in a region, or left it out. The list may grow at its end.
enum class region_reason : std::uint8_t {
  none,
  grouped,
  too_few,
  shared_constant,
  dynamic_operation,
  shape_from_data,
  not_taken,
  unknown_operation,
};

/// A phrase that completes "the node ...".
constexpr std::string_view describe(precision_reason reason) {
  using enum precision_reason;
  switch (reason) {
    case none: break;
    case allow_list: return "is on the allow list";
    case between_lowered: return "lies between lowered nodes";
    case beside_lowered: return "is on the clear list, beside a lowered node";
    case stored_low: return "is a constant, stored in the low type";
    case inserted_cast: return "is a new cast";
    case retargeted_cast: return "is a cast whose readers are all lowered";
    case reads_low: return "can read the low type as it is";
    case deny_list: return "is on the deny list";
    case after_deny: return "follows a node that needs float";
    case amp_disabled: return "was recorded inside disable_amp()";
    case constant_overflows: return "depends on a constant too large for the low type";
    case constant_vanishes: return "depends on a constant too small for the low type";
    case float_mask: return "adds a float mask, which may be too large for the low type";
    case unsupported: return "does not take the low type in this opset";
    case unlisted: return "is on no list";
    case not_between_lowered: return "is not between lowered nodes";
    case not_beside_lowered: return "is not beside a lowered node";
    case fewer_casts: return "would cost casts or accuracy if lowered";
    case not_float32: return "does not compute in float32";
    case unknown_type: return "has inputs or outputs of unknown type";
    case range_overflows: return "reads or writes a value whose range is too large for the low type";
    case range_vanishes: return "reads or writes a value whose range is too small for the low type";
    case phase: return "computes a phase for Sin, Cos or Tan";
    case square: return "computes a square";
    case quantized: return "is part of a quantized operation";
    case in_kept_node: return "lies inside a node that is treated as a whole";
    case mixed_calls: return "lies in a function whose calls differ in their types or their arguments";
  }
  return "has not been through the precision rewrite";
}

/// A phrase that completes "the node ...".
constexpr std::string_view describe(region_reason reason) {
  using enum region_reason;
  switch (reason) {
    case none: break;
    case grouped: return "is in a region";
    case too_few: return "has too few neighbours to form a region";
    case shared_constant: return "is a constant that no single region owns";
    case dynamic_operation: return "has a dynamic shape";
    case shape_from_data: return "takes its shape from data";
    case not_taken: return "is not taken by the back end";
    case unknown_operation: return "is an operation whose shapes are not known";
  }
  return "has not been partitioned";
}

}  // namespace halfamp
