// What an ONNX node's attributes tell the passes: the types that it gives, and what its bodies read.
#pragma once

#include <halfamp/graph/constants.hpp>
#include <halfamp/interop/onnx/tensors.hpp>

#include <functional>
#include <iterator>
#include <optional>
#include <unordered_set>

namespace halfamp::detail {

/// The attribute that a node in a function takes from the function's call, or null.
inline const pb::AttributeProto* attribute_from_call(const pb::NodeProto& node) {
  for (const pb::AttributeProto& attribute : node.attribute()) {
    if (!attribute.ref_attr_name().empty()) return &attribute;
  }
  return nullptr;
}

/// The type that a standard operation's attributes give an output. It is `unknown` if a function's call decides it.
inline std::optional<value_type> type_from_attributes(const pb::NodeProto& node, int output) {
  const std::string& op = node.op_type();
  for (const pb::AttributeProto& attribute : node.attribute()) {
    const std::string& name = attribute.name();
    const bool tells = output == 0 ? name == "to" || name == "dtype" || name.starts_with("output_d")
                                   : name == "stash_type" && op == "LayerNormalization";
    if (!tells || op == "SequenceEmpty") continue;
    if (attribute.i() != 0 || !attribute.ref_attr_name().empty()) return from_onnx(attribute.i());
  }
  return std::nullopt;
}

/// How the numbers among the attributes fit. Old opsets keep there what newer ones read from constants.
inline constant_fit fit_of_attributes(const pb::NodeProto& node, value_type low) {
  const std::string& op = node.op_type();
  // These use their epsilon in float32, whatever their type.
  if (op == "LayerNormalization" || op == "RMSNormalization") return constant_fit::fits;
  for (const pb::AttributeProto& attribute : node.attribute()) {
    if (!attribute.has_f()) continue;
    const float number = attribute.f();
    // An epsilon or a slope need not be precise, as long as it does not become zero.
    const std::uint64_t magnitude = largest_magnitude(value_type::float32, std::as_bytes(std::span(&number, 1)));
    const constant_fit fit = fit_of_magnitude(magnitude, low, 1);
    const bool is_no_bound = op == "Clip" && (attribute.name() == "min") == (number < 0);
    if (fit == constant_fit::vanishes || (fit == constant_fit::overflows && !is_no_bound)) return fit;
  }
  return constant_fit::fits;
}

/// Adds to `outer` the names that a body reads but does not define. It calls itself for inner bodies, which
/// protobuf nests no more than about 30 deep.
inline void find_captures(const pb::GraphProto& body, std::vector<std::string_view>& outer) {
  std::unordered_set<std::string_view> defined{""};
  std::vector<std::string_view> read;
  for (const pb::ValueInfoProto& input : body.input()) defined.insert(input.name());
  for (const pb::TensorProto& tensor : body.initializer()) defined.insert(tensor.name());
  for (const pb::SparseTensorProto& sparse : body.sparse_initializer()) defined.insert(sparse.values().name());
  for (const pb::NodeProto& node : body.node()) {
    read.insert(read.end(), node.input().begin(), node.input().end());
    defined.insert(node.output().begin(), node.output().end());
    each_body(node, [&](const pb::GraphProto& inner) { find_captures(inner, read); });
  }
  for (const pb::ValueInfoProto& output : body.output()) read.push_back(output.name());
  for (const std::string_view name : read) {
    if (!defined.contains(name)) outer.push_back(name);
  }
}

/// Calls `visit` on a node and on every node in its bodies, at any depth.
template <class Visit>
void each_nested_node(const pb::NodeProto& node, const Visit& visit) {
  visit(node);
  each_body(node, [&](const pb::GraphProto& body) {
    for (const pb::NodeProto& inner : body.node()) each_nested_node(inner, visit);
  });
}

/// Tells whether a node passes a test, or has one that does inside: in its bodies or in the functions that it calls.
class node_search {
 public:
  node_search(const pb::ModelProto& model, std::function<bool(const pb::NodeProto&)> test) : test_(std::move(test)) {
    std::unordered_map<std::string, std::vector<const pb::FunctionProto*>> callers;
    std::vector<const pb::FunctionProto*> found;
    for (const pb::FunctionProto& function : model.functions()) {
      for (const pb::NodeProto& outer : function.node()) {
        each_nested_node(outer, [&](const pb::NodeProto& node) {
          callers[qualified_name(node.domain(), node.op_type())].push_back(&function);
          if (test_(node)) found.push_back(&function);
        });
      }
    }
    while (!found.empty()) {
      const auto [name, is_new] = functions_.insert(qualified_name(found.back()->domain(), found.back()->name()));
      found.pop_back();
      if (is_new) std::ranges::copy(callers[*name], std::back_inserter(found));
    }
  }

  [[nodiscard]] bool finds_in(const pb::NodeProto& outer) const {
    bool found = false;
    each_nested_node(outer, [&](const pb::NodeProto& node) {
      found = found || test_(node) || functions_.contains(qualified_name(node.domain(), node.op_type()));
    });
    return found;
  }

 private:
  std::function<bool(const pb::NodeProto&)> test_;
  std::unordered_set<std::string> functions_;
};

inline node_search dynamic_operations(const pb::ModelProto& model) {
  // Each name is looked up in the table once.
  return {model, [known = graph_tables{}](const pb::NodeProto& node) mutable {
            const std::uint32_t op = known.add_op(qualified_name(node.domain(), node.op_type()));
            return known.ops[op].spec->kind == op_kind::dynamic;
          }};
}

}  // namespace halfamp::detail
