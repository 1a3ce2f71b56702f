// What is kept of a loaded ONNX model, and walks over the parts that nest inside one.
#pragma once

#include <halfamp/graph/store.hpp>

// Debian's build of libonnx, and the default of ONNX's own. Its CMake package defines these as it was built.
#ifndef ONNX_NAMESPACE
#define ONNX_NAMESPACE onnx
#define ONNX_ML 1
#endif
#include <onnx/onnx_pb.h>

#include <deque>
#include <filesystem>
#include <set>
#include <unordered_map>

namespace halfamp::detail {

namespace pb = ::ONNX_NAMESPACE;

template <class Message>
using pb_list = google::protobuf::RepeatedPtrField<Message>;

/// Where a tensor says that its data lies, in its own words.
struct external_place {
  std::string location{}, offset{}, length{};

  auto operator<=>(const external_place&) const = default;
};

struct external_block {
  std::unique_ptr<std::byte[]> data;
  std::size_t size = 0;
};

/// What is taken out of a graph, a body or a function as it is read.
struct onnx_scope {
  const onnx_scope* outer = nullptr;  // whose values it may read
  pb_list<pb::NodeProto> nodes;
  pb_list<pb::TensorProto> initializers;
  std::unordered_map<std::string_view, value_id> ids;

  [[nodiscard]] value_id find(std::string_view name) const {
    const auto found = ids.find(name);
    return found == ids.end() ? no_id : found->second;
  }

  [[nodiscard]] value_id find_visible(std::string_view name) const {
    value_id id = no_id;
    for (const onnx_scope* scope = this; scope != nullptr && id == no_id; scope = scope->outer) id = scope->find(name);
    return id;
  }
};

/// A function that is called. The graph has its inputs, outputs and declarations.
struct onnx_function {
  scope_id scope = no_id;
  pb::GraphProto graph{};
};

struct HALFAMP_DETAIL_VISIBLE onnx_source : graph_source {
  /// Once it is read, it lacks what the scopes have, and so is cheap to copy.
  pb::ModelProto model;
  std::deque<onnx_scope> scopes;
  std::map<int, onnx_function> functions;   // by their index in the model
  std::vector<const pb::NodeProto*> nodes;  // by their origin

  /// The name as it was given, for messages, and the real paths of the model and its data.
  std::string name;
  std::filesystem::path real_file;
  std::set<std::filesystem::path> data_files;
  std::map<external_place, external_block> blocks;

  /// The graph as it was read.
  std::vector<value_type> types;
  std::size_t input_count = 0;

  /// Before IR version 4 every initializer is listed among the inputs, and is a constant all the same.
  [[nodiscard]] bool lists_constants_as_inputs() const { return model.ir_version() < 4; }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail("cannot load '", name, "': ", parts...);
  }
};

inline bool is_default_domain(std::string_view domain) { return domain.empty() || domain == "ai.onnx"; }

inline std::string qualified_name(std::string_view domain, std::string_view name) {
  return is_default_domain(domain) ? std::string(name) : concat(domain, "::", name);
}

inline const pb::AttributeProto* find_attribute(const pb::NodeProto& node, std::string_view name) {
  for (const pb::AttributeProto& attribute : node.attribute()) {
    if (attribute.name() == name) return &attribute;
  }
  return nullptr;
}

template <class Visit>
void each_body(const pb::NodeProto& node, const Visit& visit) {
  for (const pb::AttributeProto& attribute : node.attribute()) {
    if (attribute.has_g()) visit(attribute.g());
    for (const pb::GraphProto& body : attribute.graphs()) visit(body);
  }
}

template <class Visit>
void each_body(pb::NodeProto& node, const Visit& visit) {
  for (pb::AttributeProto& attribute : *node.mutable_attribute()) {
    if (attribute.has_g()) visit(*attribute.mutable_g());
    for (pb::GraphProto& body : *attribute.mutable_graphs()) visit(body);
  }
}

/// The graphs and tensors of a model, at any depth.
struct model_parts {
  std::vector<pb::GraphProto*> graphs;
  std::vector<pb::TensorProto*> tensors;

  explicit model_parts(pb::ModelProto& model) : graphs{model.mutable_graph()} {
    for (pb::FunctionProto& function : *model.mutable_functions()) add(*function.mutable_node());
    for (std::size_t done = 0; done < graphs.size();) {
      pb::GraphProto& next = *graphs[done++];
      for (pb::TensorProto& tensor : *next.mutable_initializer()) tensors.push_back(&tensor);
      for (pb::SparseTensorProto& sparse : *next.mutable_sparse_initializer()) add(sparse);
      add(*next.mutable_node());
    }
  }

 private:
  void add(pb::SparseTensorProto& sparse) {
    if (sparse.has_values()) tensors.push_back(sparse.mutable_values());
    if (sparse.has_indices()) tensors.push_back(sparse.mutable_indices());
  }

  void add(pb_list<pb::NodeProto>& nodes) {
    for (pb::NodeProto& node : nodes) {
      for (pb::AttributeProto& attribute : *node.mutable_attribute()) {
        if (attribute.has_t()) tensors.push_back(attribute.mutable_t());
        if (attribute.has_sparse_tensor()) add(*attribute.mutable_sparse_tensor());
        if (attribute.has_g()) graphs.push_back(attribute.mutable_g());
        for (pb::TensorProto& tensor : *attribute.mutable_tensors()) tensors.push_back(&tensor);
        for (pb::SparseTensorProto& sparse : *attribute.mutable_sparse_tensors()) add(sparse);
        for (pb::GraphProto& body : *attribute.mutable_graphs()) graphs.push_back(&body);
      }
    }
  }
};

}  // namespace halfamp::detail
