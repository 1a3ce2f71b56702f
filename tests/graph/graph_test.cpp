#include <halfamp/graph.hpp>

#include <algorithm>
#include <bit>
#include <limits>
#include <random>
#include <set>

#include "support/allocations.hpp"
#include "support/refusal.hpp"

using namespace halfamp;
using why = precision_reason;

namespace {

constexpr auto f32 = value_type::float32, f16 = value_type::float16;

graph_node named(const graph& g, std::string_view name) {
  for (node_id id = 0; id < g.node_count(); ++id) {
    if (g.node(id).name == name) return g.node(id);
  }
  throw std::out_of_range(std::string(name));
}

/// Operations in a row, each reading the one before it and, if it is binary, a constant.
graph chain(std::initializer_list<std::string_view> ops) {
  graph g;
  value_id last = g.input("x");
  for (const std::string_view op : ops) {
    last = op == "MatMul" || op == "Add" ? g.add(op, {last, g.constant("", 2.0F)}) : g.add(op, {last});
  }
  g.output(last);
  return g;
}

/// The nodes in order, with a star on those that compute in 16 bits. Casts are just "cast".
std::string outline(const graph& g) {
  std::string text;
  for (node_id id = 0; id < g.node_count(); ++id) {
    const graph_node node = g.node(id);
    const bool low = node.type == f16 || node.type == value_type::bfloat16;
    text += (id == 0 ? "" : " ") + (node.op == "Cast" ? "cast" : std::string(node.op) + (low ? "*" : ""));
  }
  return text;
}

std::string lowered(std::initializer_list<std::string_view> ops, const precision_options& options = {}) {
  return outline(rewrite_precision(chain(ops), options));
}

bool has(const std::string& text, std::string_view part) { return text.find(part) != std::string::npos; }

graph matmul_by(const std::vector<float>& weights) {
  graph g;
  g.output(g.add("MatMul", {g.input("x"), g.constant("w", weights)}, {.name = "y"}));
  return g;
}

graph random_graph(unsigned seed) {
  std::mt19937 random(seed);
  graph g;
  std::vector<value_id> floats{g.input("x"), g.constant("w", 2.0F), g.constant("tiny", 1e-12F)};
  const auto pick = [&] { return floats[floats.size() - 1 - random() % std::min<std::size_t>(floats.size(), 6)]; };
  const auto cast = [&](value_id value, value_type to) { return g.add("Cast", {value}, {.outputs = {to}}); };
  for (int i = 0; i < 24; ++i) {
    constexpr std::string_view unary[] = {"Relu", "Transpose", "Tanh", "Exp", "Sin", "Mine"};
    constexpr std::string_view binary[] = {"MatMul", "MatMul", "Add", "Concat", "Mul"};
    const bool was_disabled = set_amp_disabled(random() % 12 == 0);
    const node_options options{.name = std::to_string(i)};
    switch (random() % 10) {
      case 0: floats.push_back(cast(g.add("NonZero", {pick()}), f32)); break;
      case 1: floats.push_back(cast(cast(pick(), random() % 2 == 0 ? f16 : f32), f32)); break;
      case 2: floats.push_back(g.constant(options.name, random() % 4 == 0 ? 1e5F : 1.0F)); break;
      case 3:
      case 4:
      case 5: floats.push_back(g.add(unary[random() % 6], {pick()}, options)); break;
      default: floats.push_back(g.add(binary[random() % 5], {pick(), pick()}, options));
    }
    set_amp_disabled(was_disabled);
    if (i == 23 || random() % 8 == 0) g.output(floats.back());
  }
  return g;
}

/// Every value exists before it is read, no node mixes types, and each region lies in one piece.
bool is_sound(const graph& g) {
  std::set<std::uint32_t> regions;
  for (node_id id = 0; id < g.node_count(); ++id) {
    const graph_node node = g.node(id);
    for (const value_id input : node.inputs) {
      const graph_value value = g.value(input);
      const bool is_given = value.data != nullptr || input == g.inputs()[0];
      if (value.producer == no_id ? !is_given : value.producer >= id) return false;
      if (node.op != "Cast" && value.type != node.type && node.op != "NonZero") return false;
    }
    const bool opens = node.region != no_id && (id == 0 || g.node(id - 1).region != node.region);
    if (opens && !regions.insert(node.region).second) return false;
  }
  return true;
}

}  // namespace

TEST_SUITE_BEGIN("recording");

TEST_CASE("a graph prints its values with their types, and the mark of disable_amp") {
  graph g;
  const value_id product = g.add("MatMul", {g.input("x"), g.constant("w", std::vector<float>(6), {2, 3})});
  {
    const auto off = disable_amp();
    g.add("Exp", {product}, {.name = "e"});
  }
  g.output(g.add("ArgMax", {product}, {.name = "best"}));
  CHECK_EQ(to_text(g),
           "input x: float32\n"
           "constant w: float32[2, 3]\n"
           "%2: float32 = MatMul(x, w)\n"
           "e: float32 = Exp(%2) [disable_amp]\n"
           "best: int64 = ArgMax(%2)\n"
           "output best\n");
}

TEST_CASE("misuse is refused, and records nothing") {
  graph g;
  const value_id x = g.input("x"), half = g.input("h", f16);
  CHECK_REFUSED("no value 7", g.add("Relu", {7}));
  CHECK_REFUSED("no value 7", g.output(7));
  CHECK_REFUSED("no node 0", g.node(0));
  CHECK_REFUSED("has no name", g.add("", {x}));
  CHECK_REFUSED("float32 and float16", g.add("Add", {x, half}));
  CHECK_REFUSED(".outputs", g.add("Cast", {x}));
  CHECK_REFUSED("its 3 elements", g.constant("w", std::vector<float>(3), {2, 2}));
  CHECK_EQ(g.node_count(), 0);
  CHECK_EQ(g.value_count(), 2);
  CHECK_REFUSED("use float16 or bfloat16", rewrite_precision(g, {.type = dtype::float8_e4m3}));
}

TEST_CASE("a scalar constant has the type of its argument") {
  graph g;
  CHECK_EQ(g.value(g.constant("axis", std::int64_t{16'777'217})).type, value_type::int64);
  g.constant("d", 0.5);
  g.constant("h", float16{0.5F});
  CHECK_EQ(to_text(g), "constant axis: int64[]\nconstant d: float64[]\nconstant h: float16[]\n");
}

TEST_CASE("a name stays text in a drawing") {
  graph g;
  g.output(g.add("Relu", {g.input("a\"];\n\\N&lt;")}));
  CHECK(has(to_dot(g), R"(label="a\"];\\u000a\\N&amp;lt;\n)"));
  g.input("caf\xe9 \xc2\x9b");  // a byte that is not UTF-8, and a control character above ASCII
  CHECK(has(to_text(g), "input caf\xef\xbf\xbd \\u009b: float32"));
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("precision");

TEST_CASE("the four lists act as TensorFlow's do") {
  CHECK_EQ(lowered({"MatMul", "Add", "Relu", "MatMul"}), "cast MatMul* Add* Relu* MatMul* cast");
  CHECK_EQ(lowered({"MatMul", "Add"}), "cast MatMul* cast Add");
  CHECK_EQ(lowered({"Exp", "Add", "Relu", "MatMul"}), "Exp Add cast Relu* MatMul* cast");
  CHECK_EQ(lowered({"MatMul", "Exp", "Relu", "Add", "MatMul"}), "cast MatMul* cast Exp Relu Add cast MatMul* cast");
  CHECK_EQ(lowered({"MatMul", "Add", "Floor", "MatMul"}), "cast MatMul* cast Add Floor cast MatMul* cast");
  CHECK_EQ(lowered({"Relu", "Add", "Exp"}), "Relu Add Exp");
}

TEST_CASE("deny spreads through a clear operation to an Add that lies between lowered nodes") {
  graph g;
  const value_id x = g.input("x"), product = g.add("MatMul", {x, x});
  const value_id sum = g.add("Add", {product, g.add("Relu", {g.add("Exp", {product})})}, {.name = "sum"});
  g.output(g.add("MatMul", {sum, x}));
  const graph result = rewrite_precision(g);
  CHECK_EQ(outline(result), "cast MatMul* cast Exp Relu Add cast MatMul* cast");
  CHECK_EQ(named(result, "sum").why_type, why::after_deny);
}

TEST_CASE("the lists are edited by operation and by name, and the name wins") {
  CHECK_EQ(lowered({"MatMul", "Mine", "MatMul"}, {.operations = {{"Mine", op_list::infer}}}),
           "cast MatMul* Mine* MatMul* cast");
  const graph g = matmul_by({1});
  CHECK_EQ(outline(rewrite_precision(g, {.operations = {{"MatMul", op_list::deny}}})), "MatMul");
  CHECK_EQ(outline(rewrite_precision(g, {.nodes = {{"w", op_list::deny}}})), "MatMul");
  CHECK_EQ(outline(rewrite_precision(g, {.operations = {{"MatMul", op_list::deny}}, .nodes = {{"y", op_list::allow}}})),
           "cast MatMul* cast");
  CHECK_REFUSED("named 'z'", rewrite_precision(g, {.nodes = {{"z", op_list::deny}}}));
}

TEST_CASE("a weight is stored in the low type, rounded to nearest even, and the original is untouched") {
  const graph g = matmul_by({1.0F, 1 + 0x1p-11F, 1 + 0x3p-11F, -65504.0F});
  const auto bits = [&](dtype type) {
    const graph result = rewrite_precision(g, {.type = type});
    const auto bytes = result.value(named(result, "y").inputs[1]).data->bytes;
    const auto* first = reinterpret_cast<const std::uint16_t*>(bytes.data());
    return std::vector(first, first + bytes.size() / 2);
  };
  CHECK_EQ(bits(dtype::float16), std::vector<std::uint16_t>{0x3c00, 0x3c00, 0x3c02, 0xfbff});
  CHECK_EQ(bits(dtype::bfloat16), std::vector<std::uint16_t>{0x3f80, 0x3f80, 0x3f80, 0xc780});
  CHECK_EQ(outline(g), "MatMul");
}

TEST_CASE("a constant that does not fit keeps its reader in float") {
  const auto reason = [](const std::vector<float>& weights, dtype type = dtype::float16) {
    return named(rewrite_precision(matmul_by(weights), {.type = type}), "y").why_type;
  };
  CHECK_EQ(reason({1, 65519}), why::allow_list);
  CHECK_EQ(reason({1, -65520}), why::constant_overflows);
  CHECK_EQ(reason({0, 0x7fp-24F}), why::constant_vanishes);
  CHECK_EQ(reason({0, 0x80p-24F}), why::allow_list);
  CHECK_EQ(reason({1, 1e-12F}), why::allow_list);
  CHECK_EQ(reason({0, 0}), why::allow_list);
  CHECK_EQ(reason({1, std::bit_cast<float>(0xff800000U)}), why::allow_list);  // minus infinity
  CHECK_EQ(reason({1e5F, 1e-12F}, dtype::bfloat16), why::allow_list);
  CHECK_EQ(reason({std::numeric_limits<float>::lowest()}, dtype::bfloat16), why::constant_overflows);
  for (const std::size_t place : {0, 63, 64, 199}) {
    std::vector<float> weights(200, 1);
    weights[place] = 1e5F;
    CHECK_EQ(reason(weights), why::constant_overflows);
  }
  CHECK_EQ(explain(rewrite_precision(matmul_by({1e5F})), 0), "depends on a constant too large for the low type (w)");
}

TEST_CASE("a constant that does not fit is followed through a Transpose") {
  graph g;
  g.output(g.add("MatMul", {g.input("x"), g.add("Transpose", {g.constant("w", 1e5F)})}));
  CHECK_EQ(outline(rewrite_precision(g)), "Transpose MatMul");
}

TEST_CASE("a pattern's star stands for any text, and the more specific name wins") {
  graph g;
  value_id last = g.input("x");
  for (const char* name : {"/layer.0/up", "/layer.0/down", "/layer.10/down", "head"}) {
    last = g.add("MatMul", {last, last}, {.name = name});
  }
  const auto types = [&](decltype(precision_options::nodes) nodes) {
    const graph result = rewrite_precision(g, {.nodes = std::move(nodes)});
    std::string text;
    for (node_id id = 0; id < g.node_count(); ++id) text += named(result, g.node(id).name).type == f16 ? 'h' : 'F';
    return text;
  };
  CHECK_EQ(types({{"*down", op_list::deny}}), "hFFh");
  CHECK_EQ(types({{"/layer.0/*", op_list::deny}}), "FFhh");
  CHECK_EQ(types({{"/*1**/d*", op_list::deny}}), "hhFh");
  CHECK_EQ(types({{"*", op_list::deny}, {"/*/down", op_list::allow}, {"head", op_list::allow}}), "Fhhh");
  CHECK_REFUSED("named 'hea*ad'", types({{"hea*ad", op_list::deny}}));
}

TEST_CASE("a range keeps a value's writer and readers in float, and is passed on to values without one") {
  graph g;
  const value_id w = g.constant("w", 2.0F), m = g.add("MatMul", {g.input("x"), w}, {.name = "m"});
  g.output(g.add("MatMul", {g.add("Mul", {m, w}, {.name = "scaled"}), w}, {.name = "y"}));
  const auto given = [&](const precision_options& options) { return outline(rewrite_precision(g, options)); };
  CHECK_EQ(given({.ranges = {{"m", 32'752}, {"w", 60'000}}}), "cast MatMul* Mul* MatMul* cast");
  CHECK_EQ(given({.ranges = {{"m", 32'760}}}), "MatMul Mul MatMul");
  CHECK_EQ(given({.ranges = {{"m", 32'760}, {"scaled", 1}}}), "MatMul Mul cast MatMul* cast");
  CHECK_EQ(given({.ranges = {{"y", 1e5}}}), "cast MatMul* cast Mul MatMul");
  CHECK_EQ(given({.ranges = {{"m", 60'000}}, .range_margin = 1}), "cast MatMul* Mul* MatMul* cast");
  CHECK_EQ(given({.type = dtype::bfloat16, .ranges = {{"m", 1e30}}}), "cast MatMul* Mul* MatMul* cast");
  CHECK_EQ(explain(rewrite_precision(g, {.ranges = {{"m", 1e5}}}), 2),
           "reads or writes a value whose range is too large for the low type (m)");
  CHECK_REFUSED("name 'z'", given({.ranges = {{"z", 1}}}));
  CHECK_REFUSED("range of 'm' is nan", given({.ranges = {{"m", std::bit_cast<double>(0x7ff8ULL << 48)}}}));
  CHECK_REFUSED("at least 1", given({.range_margin = 0.5}));
}

TEST_CASE("a phase is float back to its nearest product, unless that is allowed by name") {
  CHECK_EQ(lowered({"MatMul", "Relu", "MatMul", "Add", "Sin", "MatMul"}),
           "cast MatMul* cast Relu MatMul Add Sin cast MatMul* cast");
  CHECK_EQ(lowered({"MatMul", "Cos"}, {.operations = {{"MatMul", op_list::allow}}}), "cast MatMul* cast Cos");
  graph g;
  const value_id table = g.constant("frequencies", 0.1F);
  g.output(g.add("Sin", {g.add("MatMul", {g.input("x"), g.add("Transpose", {table})})}));
  CHECK_EQ(rewrite_precision(g, {.lower_tables = true, .smallest_table = 1}).value(table).type, f32);
}

TEST_CASE("a marked node keeps its type and its exact weight, even when it is allowed by name") {
  graph g;
  const value_id w = g.constant("w", 0.1F);
  value_id last = g.add("MatMul", {g.input("x"), w}, {.name = "free"});
  {
    const auto off = disable_amp();
    last = g.add("MatMul", {last, w}, {.name = "marked"});
  }
  g.output(last);
  const graph result =
      rewrite_precision(g, {.nodes = {{"marked", op_list::allow}}, .lower_tables = true, .smallest_table = 1});
  CHECK_EQ(outline(result), "cast MatMul* cast MatMul");
  CHECK_EQ(named(result, "marked").why_type, why::amp_disabled);
  CHECK_EQ(result.value(named(result, "marked").inputs[1]).data, g.value(w).data);
}

TEST_CASE("readers share one cast, and an old cast is retargeted or dropped") {
  graph fan;
  const value_id x = fan.input("x");
  fan.output(fan.add("MatMul", {fan.add("MatMul", {x, x}), x}));
  CHECK_EQ(outline(rewrite_precision(fan)), "cast MatMul* MatMul* cast");
  for (const value_type given : {value_type::int64, f16}) {
    graph g;
    const value_id as_float = g.add("Cast", {g.input("x", given)}, {.outputs = {f32}});
    g.output(g.add("MatMul", {as_float, as_float}));
    CHECK_EQ(outline(rewrite_precision(g)), given == f16 ? "MatMul* cast" : "cast MatMul* cast");
  }
}

TEST_CASE("a float value is not rounded on its way to a marked node, even to save a cast") {
  graph g;
  const value_id w = g.constant("w", 2.0F), x = g.add("Identity", {g.input("x")});
  for (const char* op : {"Transpose", "Relu", "Abs"}) g.output(g.add("MatMul", {g.add(op, {x}), w}));
  {
    const auto off = disable_amp();
    g.output(g.add("MatMul", {x, w}, {.name = "marked"}));
  }
  const graph result = rewrite_precision(g);
  CHECK_EQ(named(result, "marked").inputs[0], x);
  CHECK_EQ(result.value(x).type, f32);
}

TEST_CASE("a large table is stored low only on request") {
  graph g;
  const value_id table = g.constant("table", std::vector<float>(16384, 1));
  const value_id small = g.constant("small", std::vector<float>(16383, 1));
  g.output(g.add("Add", {g.add("Gather", {table, g.input("ids", value_type::int64)}), small}));
  CHECK_EQ(rewrite_precision(g).value(table).type, f32);
  const graph result = rewrite_precision(g, {.lower_tables = true});
  CHECK_EQ(outline(result), "cast Gather Add");
  CHECK_EQ(result.value(table).type, f16);
  CHECK_EQ(result.value(small).type, f32);
}

TEST_CASE("a session rewrites exactly when it says so") {
  const graph g = chain({"MatMul"});
  enable_graph_rewrite();
  const rewrite_session during, opted_out{false};
  disable_graph_rewrite();
  CHECK_EQ(outline(rewrite_precision(during, g)), "cast MatMul* cast");
  CHECK_EQ(outline(rewrite_precision(opted_out, g)), "MatMul");
  CHECK_EQ(outline(rewrite_precision(rewrite_session{}, g)), "MatMul");
  set_non_mixed_session_created(false);
}

TEST_CASE("random graphs stay sound, keep their ends, and do not change on a second run") {
  for (unsigned seed = 0; seed < 1000; ++seed) {
    CAPTURE(seed);
    const graph g = random_graph(seed);
    const precision_options options{.lower_tables = seed % 2 == 0, .smallest_table = 1};
    const graph once = rewrite_precision(g, options);
    REQUIRE(is_sound(once));
    REQUIRE(is_sound(partition_static(once)));
    REQUIRE(is_sound(rewrite_precision(partition_static(g), options)));
    REQUIRE_EQ(to_text(rewrite_precision(once, options)), to_text(once));
    for (const value_id output : g.outputs()) REQUIRE_EQ(once.value(output).type, f32);
    std::set<value_id> cast_values;
    for (node_id id = 0; id < once.node_count(); ++id) {
      const graph_node node = once.node(id);
      REQUIRE_NE(node.why_type, why::none);
      if (node.origin == no_id) REQUIRE(cast_values.insert(node.inputs[0]).second);
      if (node.amp_disabled && node.op != "Cast") REQUIRE_NE(node.type, f16);
    }
  }
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("partition");

TEST_CASE("a shape is dynamic when it comes from data, and not from constants or Shape") {
  const auto reshaped_by = [](std::string_view source) {
    graph g;
    const value_id x = g.input("x");
    const value_id shape = source.empty() ? g.constant("s", std::vector<std::int64_t>{-1}) : g.add(source, {x});
    g.output(g.add("Relu", {g.add("Reshape", {x, g.add("Abs", {shape})})}));
    return g;
  };
  CHECK(has_dynamic_shape(reshaped_by("ArgMax")));
  CHECK_FALSE(has_dynamic_shape(reshaped_by("")));
  CHECK_FALSE(has_dynamic_shape(reshaped_by("Shape")));
  CHECK_EQ(to_text(partition_static(reshaped_by("Shape")), {.reasons = true}), to_text(reshaped_by("Shape")));
}

TEST_CASE("a value that feeds two nodes of a region is one input") {
  graph g;
  const value_id a = g.add("Mine", {g.input("x")}, {.dynamic_shape = true});
  const value_id b = g.add("Relu", {a}), c = g.add("Add", {a, b});
  g.output(c);
  const std::vector<graph_region> regions = regions_of(partition_static(g));
  REQUIRE_EQ(regions.size(), 1);
  CHECK_EQ(regions[0].inputs, std::vector{a});
  CHECK_EQ(regions[0].outputs, std::vector{c});
}

TEST_CASE("nodes on both sides of a dynamic one never share a region, and a lone node has none") {
  graph g;
  const value_id p = g.add("Relu", {g.add("Neg", {g.input("x")})}, {.name = "p"});
  const value_id q = g.add("Unique", {p}, {.name = "q"});
  const value_id r = g.add("Add", {p, q}, {.name = "r"});
  CHECK_EQ(named(partition_static(g), "r").why_region, region_reason::too_few);
  g.output(g.add("Neg", {r}));
  const graph result = partition_static(g);
  CHECK_EQ(named(result, "p").region, 0);
  CHECK_EQ(named(result, "q").region, no_id);
  CHECK_EQ(named(result, "r").region, 1);
  CHECK_EQ(to_text(partition_static(result)), to_text(result));
}

TEST_CASE("a ladder of 100,000 nodes goes through both passes") {
  graph g;
  value_id left = g.input("x"), right = left;
  for (int rung = 1; rung <= 50'000; ++rung) {
    const value_id product = g.add("MatMul", {left, right});
    right = rung % 100 == 50 ? g.add("Unique", {right}) : g.add("Add", {left, right});
    left = product;
  }
  g.output(left);
  CHECK_EQ(regions_of(partition_static(rewrite_precision(g))).size(), 501);
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("back ends");

TEST_CASE("a user's back end runs its hooks around its partition, on a copy") {
  static std::string log;
  const auto hook = [](graph& g, const backend_options& options) {
    log += options.at("label") + std::to_string(regions_of(g).size());
    g.input("added");
  };
  register_backend("mine", {.takes = [](const graph& g, node_id id,
                                        const backend_options& options) { return g.node(id).op != options.at("skip"); },
                            .before = hook,
                            .after = hook,
                            .options = {{"skip", ""}, {"label", "n="}}});
  const graph g = chain({"Relu", "Exp", "Neg"});
  const graph result = optimize_for(g, "mine", {{"skip", "Exp"}});
  CHECK_EQ(log, "n=0n=2");
  CHECK_EQ(result.node(1).why_region, region_reason::not_taken);
  CHECK_EQ(regions_of(result)[1].backend, "mine");
  CHECK_EQ(result.inputs().size(), 3);
  CHECK_EQ(g.inputs().size(), 1);
  CHECK_REFUSED("already a back end 'mine'", register_backend("mine", {}));
  CHECK_REFUSED("it has: label, skip", optimize_for(g, "mine", {{"skp", ""}}));
}

TEST_CASE("the two passes are built in, and an unknown name lists them") {
  const graph g = chain({"MatMul", "Tanh", "Unique"});
  CHECK_EQ(outline(optimize_for(g, "mixed_precision", {{"allow", "Sin, Tanh "}})), "cast MatMul* Tanh* cast Unique");
  CHECK_EQ(optimize_for(g, "mixed_precision", {{"dtype", "bfloat16"}}).node(1).type, value_type::bfloat16);
  CHECK_EQ(regions_of(optimize_for(g, "static_shape")).size(), 1);
  CHECK_REFUSED("use float16 or bfloat16", optimize_for(g, "mixed_precision", {{"dtype", "int8"}}));
  CHECK_REFUSED("mixed_precision, static_shape", optimize_for(g, "tensorrt"));
}

TEST_SUITE_END();

TEST_CASE("a graph that runs out of memory is as it was, and takes the same call again") {
  const std::string name = "a name that is too long to lie inside a string";
  const graph larger = chain({"MatMul", "Add", "Relu", "MatMul"});
  const std::function<void(graph&)> changes[] = {
      [&](graph& g) { g.input(name); },
      [&](graph& g) { g.constant(name, std::array{1.0F, 2.0F}); },
      [&](graph& g) { g.add(name, {0, 1, 0, 1}, {.name = name, .outputs = {f32, f16, f32}}); },
      [&](graph& g) { g.output(0); },
      [&](graph& g) { g = larger; },
      [&](graph& g) { g = optimize_for(g, "mixed_precision"); },
      [&](graph& g) { g = partition_static(g); },
  };
  const auto contents = [](const graph& g) {
    std::string text = to_text(g) + to_text(rewrite_precision(g));
    for (value_id id = 0; id < g.value_count(); ++id) text += detail::concat(g.value(id).name, ',');
    for (node_id id = 0; id < g.node_count(); ++id) text += detail::concat(g.node(id).origin, ',');
    return text;
  };
  const auto make = [] { return chain({"MatMul"}); };
  for (const auto& change : changes) {
    CAPTURE(&change - changes);
    graph changed = make();
    change(changed);
    const std::string before = contents(make()), after = contents(changed);
    const int failures = test::fail_each_allocation(make, change, [&](graph& g) {
      REQUIRE_EQ(contents(g), before);
      change(g);
      REQUIRE_EQ(contents(g), after);
    });
    CHECK_GT(failures, 0);
  }
}

TEST_CASE("a back end that there was no memory for is not registered") {
  const std::string_view name = "a back end that is short of memory";
  const auto attempt = [&] { register_backend(name, {.options = {{"level", "1"}}}); };
  CHECK_GT(test::fail_each_allocation(attempt, [&] { CHECK_REFUSED("no back end", optimize_for({}, name)); }), 1);
  CHECK_EQ(optimize_for(chain({"Relu"}), name, {{"level", "2"}}).node_count(), 1);
}
