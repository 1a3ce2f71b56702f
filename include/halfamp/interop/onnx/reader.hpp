// Building a graph from a parsed ONNX model, with its bodies and the functions that it calls.
#pragma once

#include <halfamp/graph/bodies.hpp>
#include <halfamp/interop/onnx/newer_fields.hpp>
#include <halfamp/interop/onnx/scope_reader.hpp>

namespace halfamp::detail {

/// It calls itself for bodies and functions, to a depth of `deepest_call` and the 30 or so bodies that protobuf nests.
class onnx_reader {
 public:
  explicit onnx_reader(std::shared_ptr<onnx_source> source)
      : source_(std::move(source)), dynamic_(dynamic_operations(source_->model)) {
    for (int index = 0; const pb::FunctionProto& function : source_->model.functions()) {
      functions_[key_of(function)].index = index++;
    }
  }

  graph_store read() && {
    g_.opset = standard_opset(source_->model.opset_import());
    for (const pb::OperatorSetIdProto& opset : source_->model.opset_import()) domains_.insert(domain_of(opset));
    const scope_reader main = open(*source_->model.mutable_graph(), nullptr);
    g_.inputs = main.inputs();
    add_nodes(main);
    for (const value_id output : main.outputs()) g_.mark_output(output);
    for (const auto& [key, function] : functions_) {
      if (function.scope != no_id && !function.calls_agree) {
        scopes_.obstacles[function.scope] = precision_reason::mixed_calls;
      }
    }
    for (const value_record& value : g_.values) source_->types.push_back(value.type);
    source_->input_count = g_.inputs.size();
    g_.next_origin = main.unsorted().size();
    g_.source = source_;
    if (!scopes_.held_by.empty()) g_.scopes = std::make_shared<const scope_table>(std::move(scopes_));
    return folded(std::move(g_));
  }

 private:
  using id_span = std::span<const value_id>;

  static constexpr int deepest_call = 100;

  /// A function is read once, at its first call, which gives its inputs their types.
  struct local_function {
    int index = 0;
    scope_id scope = no_id;
    bool is_open = false;
    bool calls_agree = true;
    std::vector<value_id> inputs{}, outputs{};
  };

  template <class Message>
  static std::string_view domain_of(const Message& message) {
    return is_default_domain(message.domain()) ? std::string_view() : message.domain();
  }

  static int standard_opset(const pb_list<pb::OperatorSetIdProto>& opsets) {
    std::int64_t version = 0;
    for (const pb::OperatorSetIdProto& opset : opsets) version = domain_of(opset).empty() ? opset.version() : version;
    return static_cast<int>(std::clamp<std::int64_t>(version, 0, newest_opset));
  }

  scope_reader open(pb::GraphProto& graph, const scope_reader* outer) {
    scopes_.obstacles.push_back(precision_reason::none);
    return {g_, source_, graph, outer};
  }

  void add_nodes(const scope_reader& scope) {
    ++depth_;
    for (const node_id id : scope.execution_order()) add_node(scope, id);
    --depth_;
  }

  /// Adds the nodes of a body or a function, and returns its outputs.
  std::vector<value_id> add_inner_nodes(const scope_reader& scope) {
    add_nodes(scope);
    std::vector<value_id> outputs = scope.outputs();
    for (const value_id output : outputs) g_.values[output].leaves_body = true;
    return outputs;
  }

  /// Links each value, but the first `skipped`, to its like among the targets. With `types_pass`, a target of unknown
  /// type gets that of its source.
  void link(id_span sources, id_span targets, bool types_pass, std::size_t skipped = 0) {
    for (std::size_t i = 0; i + skipped < sources.size() && i < targets.size(); ++i) {
      const value_id from = sources[i + skipped], to = targets[i];
      if (from == no_id || to == no_id) continue;
      scopes_.links.push_back({from, to});
      if (types_pass && g_.type(to) == value_type::unknown) g_.values[to].type = g_.type(from);
    }
  }

  void add_body(const scope_reader& outer, const pb::NodeProto& node, node_record& record, pb::GraphProto& graph) {
    const scope_reader body = open(graph, &outer);
    record.holds_bodies = true;
    scopes_.held_by[record.origin].push_back(body.id());
    const std::string op = g_.ops[record.op].name;
    const bool is_loop = op == "Loop", is_scan = op == "Scan", is_known = is_loop || is_scan || op == "If";
    if (g_.spec(record).kind == op_kind::foreign) scopes_.obstacles[body.id()] = precision_reason::in_kept_node;
    const id_span inputs = outer.unsorted().inputs_of(record), entries = body.inputs();
    link(inputs, entries, is_known, is_scan && g_.opset < 9 ? 1 : 0);  // which starts with the sequences' lengths
    const std::vector<value_id> results = add_inner_nodes(body);
    link(results, outer.unsorted().outputs_of(record), is_known, is_loop ? 1 : 0);  // which starts with the condition
    if (is_loop && !entries.empty()) link(results, entries.subspan(1), false);
    if (const pb::AttributeProto* scanned = find_attribute(node, "num_scan_inputs"); is_scan && scanned != nullptr) {
      link(results, entries.first(entries.size() - std::min(entries.size(), static_cast<std::size_t>(scanned->i()))),
           false);
    }
  }

  void add_function(local_function& function, id_span arguments) {
    pb::FunctionProto& proto = *source_->model.mutable_functions(function.index);
    function.scope = checked_id(source_->scopes.size());
    onnx_function& kept = source_->functions[function.index] = {function.scope, graph_of(proto)};
    const scope_reader body = open(kept.graph, nullptr);
    // The passes know the operations as the model's opset has them. A function that only calls others names none.
    const int opset = standard_opset(proto.opset_import());
    if (opset != 0 && opset != g_.opset) scopes_.obstacles[body.id()] = precision_reason::unsupported;
    function.inputs = body.inputs();
    for (std::size_t i = 0; i < std::min(arguments.size(), function.inputs.size()); ++i) {
      if (g_.type(arguments[i]) != value_type::unknown) g_.values[function.inputs[i]].type = g_.type(arguments[i]);
    }
    function.is_open = true;
    function.outputs = add_inner_nodes(body);
    function.is_open = false;
  }

  /// Takes the nodes and the declarations out of a function.
  static pb::GraphProto graph_of(pb::FunctionProto& function) {
    pb::GraphProto graph;
    graph.mutable_node()->Swap(function.mutable_node());
    take_declarations(function, *graph.mutable_value_info());
    for (const std::string& name : function.input()) graph.add_input()->set_name(name);
    for (const std::string& name : function.output()) graph.add_output()->set_name(name);
    return graph;
  }

  void add_call(local_function& function, node_record& record, id_span arguments, id_span outputs) {
    if (function.is_open || (function.scope == no_id && depth_ >= deepest_call)) {
      // What it gives is not known, and may be a mask.
      function.calls_agree = false;
      record.float16_fit = record.bfloat16_fit = constant_fit::overflows;
      return;
    }
    if (function.scope == no_id) add_function(function, arguments);
    record.holds_bodies = true;
    scopes_.held_by[record.origin].push_back(function.scope);
    // An argument that is left out cannot be cast.
    const bool agrees = std::ranges::equal(arguments, function.inputs, [&](value_id argument, value_id input) {
      return argument != no_id && g_.type(argument) == g_.type(input);
    });
    function.calls_agree = function.calls_agree && agrees;
    link(arguments, function.inputs, false);
    link(function.outputs, outputs, agrees);
  }

  void read_constant(const scope_reader& scope, node_id id, node_record& record) {
    const id_span outputs = scope.unsorted().outputs_of(record);
    if (outputs.size() != 1 || outputs[0] == no_id) source_->refuse(scope.label(id), " must have one output");
    const pb::AttributeProto* given = attribute_from_call(scope.proto(id));
    if (given == nullptr) {
      scope.set_constant(outputs[0], constant_of(scope.proto(id), source_));
    } else if (given->name().starts_with("value_int")) {
      g_.values[outputs[0]].type = value_type::int64;
    } else {  // each call has its own value, which may be a mask
      record.float16_fit = record.bfloat16_fit = constant_fit::overflows;
    }
  }

  void infer_types(const pb::NodeProto& node, const op_spec& spec, id_span inputs, id_span outputs) {
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i] == no_id || g_.type(outputs[i]) != value_type::unknown) continue;
      const std::optional<value_type> given = type_from_attributes(node, static_cast<int>(i));
      g_.values[outputs[i]].type = given ? *given : g_.infer_type(spec, inputs, i);
    }
  }

  void add_node(const scope_reader& scope, node_id id) {
    pb::NodeProto& node = scope.proto(id);
    if (scope.id() == main_scope && !domains_.contains(domain_of(node))) {
      source_->refuse(scope.label(id), " is from the domain '", node.domain(), "', for which the model names no opset");
    }
    node_record record = scope.unsorted().nodes[id];
    record.op = g_.add_op(qualified_name(node.domain(), node.op_type()));
    record.name = g_.add_name(node.name());
    const id_span inputs = scope.unsorted().inputs_of(record), outputs = scope.unsorted().outputs_of(record);
    const op_spec& spec = g_.spec(record);
    record.opaque = spec.kind == op_kind::foreign;
    record.dynamic_shape = record.opaque && scope.id() == main_scope && dynamic_.finds_in(node);
    each_body(node, [&](pb::GraphProto& body) { add_body(scope, node, record, body); });
    if (record.opaque) {
      if (const auto called = functions_.find(key_of(node)); called != functions_.end()) {
        add_call(called->second, record, inputs, outputs);
      }
    } else if (spec.kind == op_kind::constant) {
      read_constant(scope, id, record);
    } else {
      record.float16_fit = fit_of_attributes(node, value_type::float16);
      record.bfloat16_fit = fit_of_attributes(node, value_type::bfloat16);
      infer_types(node, spec, inputs, outputs);
    }
    std::vector<value_id> given_back;
    for (const value_id value : scope.unsorted().captures_of(record)) {
      if (g_.values[value].leaves_body) given_back.push_back(value);
    }
    g_.append(record, inputs, given_back, outputs);
  }

  std::shared_ptr<onnx_source> source_;
  node_search dynamic_;
  graph_store g_;
  scope_table scopes_;
  std::map<function_key, local_function> functions_;
  std::unordered_set<std::string_view> domains_;
  int depth_ = 0;
};

}  // namespace halfamp::detail
