// Fields that IR version 10 added. A libonnx that is older keeps them among a message's unknown fields.
#pragma once

#include <halfamp/interop/onnx/model.hpp>

namespace halfamp::detail {

inline constexpr int node_overload_field = 8, function_value_info_field = 12, function_overload_field = 13;

inline std::vector<std::string> unknown_fields(const google::protobuf::UnknownFieldSet& fields, int number) {
  std::vector<std::string> found;
  for (int i = 0; i < fields.field_count(); ++i) {
    const google::protobuf::UnknownField& field = fields.field(i);
    if (field.number() == number && field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      found.emplace_back(field.length_delimited());
    }
  }
  return found;
}

template <class Message>
std::string overload_of(const Message& message, [[maybe_unused]] int field) {
  if constexpr (requires { message.overload(); }) {
    return message.overload();
  } else {
    const std::vector<std::string> found = unknown_fields(message.unknown_fields(), field);
    return found.empty() ? "" : found.back();
  }
}

/// The name and the overload, which tell a model's functions apart.
using function_key = std::pair<std::string, std::string>;

inline function_key key_of(const pb::FunctionProto& function) {
  return {qualified_name(function.domain(), function.name()), overload_of(function, function_overload_field)};
}

inline function_key key_of(const pb::NodeProto& call) {
  return {qualified_name(call.domain(), call.op_type()), overload_of(call, node_overload_field)};
}

/// Moves a function's declarations of its values to the end of a list.
template <class Function>
void take_declarations(Function& function, pb_list<pb::ValueInfoProto>& list) {
  if constexpr (requires { function.value_info(); }) {
    list.MergeFrom(function.value_info());
    function.clear_value_info();
  } else {
    for (const std::string& bytes : unknown_fields(function.unknown_fields(), function_value_info_field)) {
      list.Add()->ParseFromString(bytes);
    }
    function.mutable_unknown_fields()->DeleteByNumber(function_value_info_field);
  }
}

template <class Function>
void add_declaration(Function& function, const pb::ValueInfoProto& info) {
  if constexpr (requires { function.value_info(); }) {
    *function.add_value_info() = info;
  } else {
    function.mutable_unknown_fields()->AddLengthDelimited(function_value_info_field, info.SerializeAsString());
  }
}

}  // namespace halfamp::detail
