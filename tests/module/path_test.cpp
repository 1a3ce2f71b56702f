#include <array>
#include <filesystem>
#include <list>
#include <unordered_map>

#include "modules.hpp"
#include "support/allocations.hpp"

using halfamp::find_by_path;
using halfamp::get_by_path;
using halfamp::set_by_path;
using namespace test;

namespace {

static_assert(halfamp::module_tree<linear> && halfamp::module_tree<const foreign>);
static_assert(halfamp::module_tree<std::vector<std::unique_ptr<layer>>>);
static_assert(!halfamp::module_tree<int> && !halfamp::module_tree<std::vector<float>> && !halfamp::module_tree<tagged>);
static_assert(!halfamp::module_tree<std::filesystem::path>);

/// Each name after a space. It also checks that each leads back to its module.
std::string names_in(auto& tree) {
  std::string names;
  halfamp::for_each_module(tree, [&](std::string_view name, halfamp::module_ref found) {
    (names += ' ') += name;
    if (const auto* leaf = found.as<const linear>()) CHECK_EQ(&get_by_path<const linear>(tree, name), leaf);
  });
  return names;
}

struct hidden;
enum class side { left = -1, right = 4 };

struct every_kind {
  bool training = true;
  linear outside, c_array[1];
  std::array<std::optional<linear>, 2> optionals{std::nullopt, linear{}};
  std::tuple<int, std::pair<linear, std::list<linear>>> nested{5, {{}, {linear{}}}};
  std::unordered_map<side, std::vector<std::unique_ptr<linear>>> by_enum;
  std::multimap<int, linear> repeats{{3, {}}};
  std::variant<int, linear> either = linear{};
  linear* raw = &outside;
  std::shared_ptr<const linear> shared = std::make_shared<linear>();
  std::weak_ptr<const linear> weak = shared;
  std::reference_wrapper<linear> reference = outside;
  hidden* opaque = nullptr;
  std::string label = "label";

  void visit_members(auto&& visit) {
    visit("array", c_array);
    visit("optionals", optionals);
    visit("nested", nested);
    visit("enum", by_enum);
    visit("repeats", repeats);
    visit("either", either);
    visit("raw", raw);
    visit("weak", weak);
    visit("shared", shared);
    visit("reference", reference);
    visit("opaque", opaque);
    visit("label", label);
    visit("self", this);
  }
};

struct sequential {
  bool training = true;
  std::vector<linear> layers;
  void visit_members(auto&& visit) { visit.elements(layers); }
};

struct counted {
  static inline int visits = 0;
  bool training = true;
  std::vector<counted> list;
  std::map<std::string, counted> map;
  void visit_members(auto&& visit) {
    ++visits;
    visit("list", list);
    visit("map", map);
  }
};

}  // namespace

TEST_CASE("the walk gives parents first, and a shared module once") {
  net model;
  model.experts["a"] = model.experts["b"] = std::make_shared<block>();
  model.experts["none"] = nullptr;
  const std::string expected = "  head blocks.0 blocks.0.fc blocks.1 blocks.1.fc experts.a experts.a.fc";
  CHECK_EQ(names_in(model), expected);
  CHECK_EQ(names_in(std::as_const(model)), expected);
  CHECK_EQ(names_in(model.blocks), " 0 0.fc 1 1.fc");
}

TEST_CASE("the walk and paths go through every kind of container and pointer") {
  every_kind model;
  model.by_enum[side::left].push_back(std::make_unique<linear>());
  CHECK_EQ(names_in(model), "  array.0 optionals.1 nested.1.0 nested.1.1.0 enum.-1.0 repeats.0.1 either raw weak");
  CHECK_EQ(get_by_path<int>(model, "nested.0"), 5);
  CHECK_EQ(get_by_path<std::string>(model, "self.self.label"), "label");
  CHECK_EQ(&get_by_path<linear*>(model, "raw"), &model.raw);
  CHECK_EQ(&get_by_path<linear>(model, "reference"), &model.outside);
  CHECK_EQ(&get_by_path<every_kind>(model, ""), &model);
  CHECK_REFUSED("\"shared\" is const: ask for a const test::linear", get_by_path<linear>(model, "shared"));
  CHECK_REFUSED("\"shared\" is const", set_by_path(model, "shared", 1));
  CHECK_FALSE(find_by_path<linear>(model, "shared"));
  CHECK_REFUSED("temporary pointer", set_by_path(model, "self", &model));

  set_by_path(model, "optionals.0", linear{4});
  CHECK_EQ(model.optionals[0].value_or(linear{}).id, 4);
  set_by_path(model, "raw", linear{8});
  CHECK_EQ(model.outside.id, 8);
  set_by_path(model, "raw", &model.c_array[0]);
  CHECK_EQ(model.raw, &model.c_array[0]);
}

TEST_CASE("a typed walk gives references, and a const tree gives only const ones") {
  net model;
  int count = 0, sum = 0;
  halfamp::for_each_module<linear>(model, [&](std::string_view, linear& fc) { fc.id = ++count; });
  halfamp::for_each_module<linear>(std::as_const(model), [&](std::string_view, auto& fc) {
    static_assert(std::is_same_v<decltype(fc), const linear&>);
    sum += fc.id;
  });
  CHECK_EQ(sum, 1 + 2 + 3);
  static_assert(std::is_same_v<decltype(get_by_path<linear>(std::as_const(model), "")), const linear&>);
  const auto freeze = [](std::string_view, halfamp::module_ref found) { found.set_training(false); };
  CHECK_REFUSED("test::net is const", halfamp::for_each_module(std::as_const(model), freeze));
  halfamp::for_each_module(model.blocks[1], freeze);
  CHECK((model.training && !model.blocks[1].training && !model.blocks[1].fc.training));
}

TEST_CASE("a base-class pointer leads to the derived type and its members") {
  holding<std::unique_ptr<layer>> model;
  set_by_path(model, "x", std::make_unique<residual>());
  CHECK_EQ(names_in(model), "  x x.inner");
  CHECK_EQ(&get_by_path<layer>(model, "x"), model.x.get());
  CHECK_EQ(&get_by_path<residual>(model, "x"), dynamic_cast<residual*>(model.x.get()));
  CHECK_EQ(get_by_path<tagged>(model, "x").tag, 7);

  set_by_path(model, "x", layer{});
  CHECK_REFUSED("that holds a test::layer, not a test::residual", get_by_path<residual>(model, "x"));
  residual next;
  next.inner.id = 9;
  CHECK_REFUSED("would get only the base of a test::residual", set_by_path(model, "x", static_cast<layer&>(next)));
  set_by_path(model, "x", next);
  CHECK_EQ(get_by_path<linear>(model, "x.inner").id, 9);
}

TEST_CASE("a key with a dot, a backslash or no letters can be reached") {
  holding<std::map<std::string, block>> model;
  for (const char* key : {"", "\\e", "a", "a.fc", "v1.5"}) model.x[key];
  CHECK_EQ(names_in(model), R"(  x.\e x.\e.fc x.\\e x.\\e.fc x.a x.a.fc x.a\.fc x.a\.fc.fc x.v1\.5 x.v1\.5.fc)");
  CHECK_EQ(&get_by_path<linear>(model, "x.v1.5.fc"), &model.x["v1.5"].fc);
  CHECK_EQ(&get_by_path<linear>(model, "x.a.fc"), &model.x["a"].fc);
}

TEST_CASE("a path can end at a container or a plain member") {
  net model;
  CHECK_EQ(&get_by_path<std::vector<block>>(model, "blocks"), &model.blocks);
  set_by_path(model, "blocks.1.weight", std::vector<float>{4, 5});
  CHECK_EQ(get_by_path<float>(model, "blocks.1.weight.1"), 5);
  CHECK_EQ(model.blocks[0].weight.size(), 3);
}

TEST_CASE("replacing a sequential container, or its element 10, changes that slot alone") {
  holding<std::pair<sequential, sequential>> model;
  set_by_path(model, "x.1", sequential{true, std::vector<linear>(12)});
  CHECK(model.x.first.layers.empty());
  set_by_path(model, "x.1.10", linear{1});
  REQUIRE_EQ(model.x.second.layers.size(), 12);
  for (int i = 0; i < 12; ++i) CHECK_EQ(model.x.second.layers[i].id, i == 10);
}

TEST_CASE("replacing a shared module leaves its other owners alone") {
  net model;
  model.experts["a"] = model.experts["b"] = model.experts["c"] = std::make_shared<block>();
  set_by_path(model, "experts.a", block{{1}});
  set_by_path(model, "experts.b", std::make_unique<block>(linear{2}, true));
  CHECK_EQ(model.experts["a"]->fc.id, 1);
  CHECK_EQ(model.experts["b"]->fc.id, 2);
  CHECK_EQ(model.experts["c"]->fc.id, 0);
  set_by_path(model, "experts.c", model.experts["a"]);
  CHECK_EQ(model.experts["c"], model.experts["a"]);
}

TEST_CASE("a module can be replaced by one inside it") {
  counted model;
  model.list.resize(1);
  model.list[0].list.resize(1);
  model.list[0].list[0].list.resize(3);
  set_by_path(model, "list.0", std::move(model.list[0].list[0]));
  CHECK_EQ(model.list[0].list.size(), 3);
}

TEST_CASE("an error shows the path, the part that failed and the names there") {
  net model;
  model.experts["none"] = nullptr;
  CHECK_REFUSED(R"(in the path "blocks.1.fx.w", "fx" does not exist; "blocks.1" has fc, weight)",
                get_by_path<linear>(model, "blocks.1.fx.w"));
  CHECK_REFUSED(R"("Head" does not exist; the root has head, blocks, experts)", get_by_path<linear>(model, "Head"));
  CHECK_REFUSED(R"("head" is a test::linear, not a test::block; the root has head)", get_by_path<block>(model, "head"));
  CHECK_REFUSED(R"(because "experts.none" is null or empty)", get_by_path<linear>(model, "experts.none.fc"));
  model.blocks.resize(100);
  CHECK_REFUSED(R"("100" does not exist; "blocks" has 0 to 99)", set_by_path(model, "blocks.100", block{}));
  for (const char* path : {".", "head.", ".head", " head", "blocks..0", "blocks.-1", "blocks.01", "blocks.+1", "\\",
                           "blocks.1x", "blocks.18446744073709551616", "experts.none", "experts.new"}) {
    CAPTURE(std::string{path});
    CHECK_FALSE(find_by_path<block>(model, path));
    CHECK_FALSE(find_by_path<linear>(model, path));
    CHECK_REFUSED("in the path", get_by_path<block>(model, path));
  }
  CHECK_EQ(model.experts.size(), 1);
}

TEST_CASE("a refused replacement changes neither the tree nor the value") {
  net model;
  auto value = std::make_unique<linear>();
  for (const char* path : {"nowhere", "blocks.0", "head"})
    CHECK_REFUSED("in the path", set_by_path(model, path, std::move(value)));
  CHECK(value);
  CHECK_REFUSED("is a test::block, and cannot take a test::linear", set_by_path(model, "blocks.0", linear{3}));
  CHECK_EQ(model.blocks[0].fc.id, 0);
}

TEST_CASE("a module without an assignment can be replaced only in a pointer or an optional") {
  struct fixed {
    const int id = 0;
    bool training = true;
  };
  holding<std::pair<fixed, std::optional<fixed>>> model;
  CHECK_REFUSED("has no assignment", set_by_path(model, "x.0", fixed{1}));
  set_by_path(model, "x.1", fixed{2});
  CHECK_EQ(get_by_path<fixed>(model, "x.1").id, 2);
}

TEST_CASE("a name that is listed twice is refused") {
  struct twice {
    bool training = true;
    linear a, b;
    void visit_members(const halfamp::member_visitor& visit) {
      visit("a", a);
      visit("a", b);
    }
  } model;
  CHECK_REFUSED("\"a\" is the name of several members", get_by_path<linear>(model, "a"));
}

TEST_CASE("a type described by module_traits is walked, and can refuse a replacement with its reason") {
  struct conv : foreign {};
  holding<foreign_handle> model;
  const auto child = std::make_shared<conv>();
  model.x.impl->registry.emplace_back("conv", child);
  CHECK_EQ(names_in(model), "  x x.conv");
  CHECK_EQ(&get_by_path<conv>(model, "x.conv"), child.get());
  CHECK_REFUSED("\"conv\" cannot be replaced: forward keeps its own handle", set_by_path(model, "x.conv", conv{}));
}

TEST_CASE("a path leads through a local copy of a pointer, and replacing that copy is refused") {
  struct registry {
    bool training = true;
    std::map<std::string, std::shared_ptr<block>> children{{"a", std::make_shared<block>()}};
    void visit_members(halfamp::member_visitor& visit) const {
      for (auto& [name, child] : std::map{children}) visit(name, child);
    }
  } model;
  CHECK_EQ(names_in(model), "  a a.fc");
  CHECK_EQ(&get_by_path<block>(model, "a"), model.children["a"].get());
  CHECK_REFUSED("that holds a test::block, not a test::linear", get_by_path<linear>(model, "a"));
  set_by_path(model, "a.fc", linear{1});
  CHECK_REFUSED("its parent lists a copy of the pointer", set_by_path(model, "a", block{{2}}));
  CHECK_EQ(model.children["a"]->fc.id, 1);
}

TEST_CASE("a pointer to an array is a plain member, and does not stand for its first element") {
  holding<std::unique_ptr<float[]>> model;
  set_by_path(model, "x", std::make_unique<float[]>(2));
  CHECK_EQ(&get_by_path<std::unique_ptr<float[]>>(model, "x"), &model.x);
  CHECK_REFUSED("cannot take a float", set_by_path(model, "x", 1.0f));
}

TEST_CASE("a pointer to const or to a base, listed before the owner, hides no module from the walk") {
  holding<std::tuple<const std::vector<linear>*, std::vector<linear>, closed_base*, behind_closed_base>> model;
  auto& [view, layers, base, derived] = model.x;
  layers.resize(1);
  view = &layers;
  base = &derived;
  std::string names;
  halfamp::for_each_module<linear>(model, [&](std::string_view name, linear&) { (names += ' ') += name; });
  CHECK_EQ(names, " x.1.0 x.3.inner");
  CHECK_EQ(names_in(model), "  x.0.0 x.2 x.3.inner");
}

TEST_CASE("a lookup visits only the modules on its path") {
  counted model;
  model.list.resize(100);
  for (int i = 0; i < 100; ++i) model.list[57].map[std::to_string(i)];
  counted::visits = 0;
  CHECK_EQ(&get_by_path<counted>(model, "list.57.map.31"), &model.list[57].map["31"]);
  CHECK_EQ(counted::visits, 2);
}

TEST_CASE("set_by_path that runs out of memory has changed neither the tree nor the value") {
  const std::string key = "a name that is too long to lie inside a string", path = "experts." + key;
  const auto make = [&] {
    std::pair<net, block> model_and_value{{}, {{2}}};
    model_and_value.first.experts[key] = std::make_shared<block>(block{{1}});
    return model_and_value;
  };
  int warnings = 0;
  halfamp::set_warning_handler([&](std::string_view) { ++warnings; });
  int id_at_last = 0;
  const auto attempt = [&](auto& both) {
    set_by_path(both.first, path, std::move(both.second));
    id_at_last = both.first.experts[key]->fc.id;
  };
  const int failures = test::fail_each_allocation(make, attempt, [&](auto& both) {
    CHECK_EQ(both.first.experts[key]->fc.id, 1);
    CHECK_EQ(both.second.weight.size(), 3);
  });
  halfamp::set_warning_handler(nullptr);
  CHECK_GT(failures, 2);
  CHECK_EQ(id_at_last, 2);
  CHECK_EQ(warnings, 1);  // the key could not be made once more, to confirm the change
}
