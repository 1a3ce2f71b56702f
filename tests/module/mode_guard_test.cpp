#include <functional>
#include <optional>

#include "modules.hpp"
#include "support/allocations.hpp"

using halfamp::module_mode_guard;
using namespace test;

namespace {

static_assert(!std::is_copy_constructible_v<module_mode_guard> && !std::is_move_constructible_v<module_mode_guard>);
static_assert(!std::is_constructible_v<module_mode_guard, const net&, bool>);
static_assert(!std::is_constructible_v<module_mode_guard, int&, bool>);

/// Each module's mode as 0 or 1, in the walk's order.
std::string modes_of(const auto& tree) {
  std::string modes;
  halfamp::for_each_module(tree, [&](std::string_view, auto found) { modes += found.is_training() ? '1' : '0'; });
  return modes;
}

/// Logs the calls of its `train`, and runs a hook in each.
struct hooked {
  bool training = true;
  std::string calls;
  std::function<void(bool)> hook;
  std::vector<hooked> children;
  void train(bool on) {
    calls += on ? '1' : '0';
    if (hook) hook(on);
    training = on;
  }
  void visit_members(auto&& visit) { visit.elements(children); }
};

struct linked {
  bool training = true;
  std::unique_ptr<linked> sole;
  std::shared_ptr<linked> shared;
  linked* raw = nullptr;
  void visit_members(auto&& visit) {
    visit("raw", raw);
    visit("sole", sole);
    visit("shared", shared);
  }
};

struct warnings_seen {
  std::string warnings;
  warnings_seen() {
    halfamp::set_warning_handler([this](std::string_view message) { warnings += message; });
  }
  ~warnings_seen() { halfamp::set_warning_handler(nullptr); }
};

}  // namespace

TEST_CASE("a frozen child stays frozen, through nested guards and an exception") {
  net model;
  model.blocks[0].fc.training = false;
  const auto leave = [&] {
    const module_mode_guard eval{model, false};
    {
      const module_mode_guard train{model.blocks, true};
      CHECK_EQ(modes_of(model), "001111");
    }
    CHECK_EQ(modes_of(model), "000000");
    throw std::logic_error("leave");
  };
  CHECK_THROWS_AS(leave(), std::logic_error);
  CHECK_EQ(modes_of(model), "111011");
}

TEST_CASE("a module under two names, or in a cycle, gets its own flag back") {
  linked root;
  root.sole = std::make_unique<linked>();
  root.shared = root.sole->shared = std::make_shared<linked>();
  root.shared->raw = &root;
  root.sole->training = false;
  {
    const module_mode_guard eval{root, false};
    CHECK_EQ(modes_of(root), "000");
  }
  CHECK_EQ(modes_of(root), "101");
}

TEST_CASE("train(bool) is called both ways, and no other train is") {
  struct trainer {
    bool training = true;
    int epochs = 0;
    void train(int count) { epochs += count + 1; }
  };
  holding<std::tuple<hooked, hooked, trainer>> model;
  auto& [live, frozen, other] = model.x;
  frozen.training = false;
  {
    const module_mode_guard eval{model, false};
    CHECK_EQ(modes_of(model), "0000");
  }
  CHECK_EQ(live.calls, "01");
  CHECK_EQ(frozen.calls, "00");
  CHECK_EQ(other.epochs, 0);
  CHECK_EQ(modes_of(model), "1101");
}

TEST_CASE("an exception halfway through entering restores what was entered") {
  hooked model;
  model.children.resize(3);
  model.children[1].hook = [](bool on) {
    if (!on) throw std::logic_error("no eval");
  };
  CHECK_THROWS_WITH(static_cast<void>(module_mode_guard(model, false)), "no eval");
  CHECK_EQ(modes_of(model), "1111");
  CHECK_EQ(model.children[0].calls, "01");
  CHECK_EQ(model.children[2].calls, "");
}

TEST_CASE_FIXTURE(warnings_seen, "an exception while leaving becomes a warning, and every flag is restored") {
  hooked model;
  model.children.resize(2);
  {
    const module_mode_guard eval{model, false};
    model.children[0].hook = [](bool) { throw std::logic_error("no way back"); };
  }
  CHECK_EQ(modes_of(model), "111");
  CHECK(warnings.ends_with("restoring its mode: no way back"));
}

TEST_CASE_FIXTURE(warnings_seen, "modules that undo each other end in a warning") {
  std::vector<hooked> rivals(2);
  {
    const module_mode_guard eval{rivals, false};
    rivals[0].hook = [&](bool) { rivals[1].training = false; };
    rivals[1].hook = [&](bool) { rivals[0].training = false; };
  }
  CHECK_NE(warnings.find("keep undoing each other"), std::string::npos);
}

TEST_CASE_FIXTURE(warnings_seen, "a guard that runs out of memory as it begins leaves every mode as it was") {
  const auto make = [] {
    holding<std::pair<net, hooked>> model;
    model.x.first.blocks[1].fc.training = false;
    model.x.second.hook = [](bool on) { const std::string scratch(on ? 0 : 100, ' '); };
    return model;
  };
  const int failures = fail_each_allocation(
      make, [](auto& model) { const module_mode_guard eval{model, false}; },
      [](const auto& model) { CHECK_EQ(modes_of(model), "11111101"); });
  CHECK_GT(failures, 5);
  CHECK_EQ(warnings, "");
}

TEST_CASE_FIXTURE(warnings_seen, "a guard ends with no memory, even if members moved, vanished or were replaced") {
  holding<std::tuple<net, linked, hooked>> model;
  auto& [layers, pointing, setter] = model.x;
  linked outside;
  pointing.raw = &outside;
  layers.blocks.resize(100);
  layers.blocks[70].fc.training = false;
  for (const char* key : {"a", "b", "c"}) layers.experts[key] = std::make_shared<block>();
  const auto removed = layers.experts["a"];
  net expected = layers;
  expected.experts = {{"b", std::make_shared<block>()}, {"c", std::make_shared<block>()}};

  std::optional<module_mode_guard> eval{std::in_place, model, false};
  layers.blocks = std::vector(layers.blocks);
  layers.experts.erase("a");
  layers.experts["c"] = std::make_shared<block>(*layers.experts["c"]);
  CHECK(succeeds_within(0, [&] { eval.reset(); }));
  CHECK_EQ(modes_of(model), '1' + modes_of(expected) + "111");
  CHECK_EQ(modes_of(removed), "11");
  CHECK_EQ(warnings, "");
}

TEST_CASE("with no memory, shared modules get their modes back although their parent cannot list them") {
  foreign root;
  root.registry = {{"live", std::make_shared<foreign>()}, {"frozen", std::make_shared<foreign>()}};
  root.registry[1].second->switch_to(false);
  bool warned = false;
  halfamp::set_warning_handler([&](std::string_view message) { warned = message.ends_with("bad_alloc"); });
  std::optional<module_mode_guard> eval{std::in_place, root, false};
  CHECK(succeeds_within(0, [&] { eval.reset(); }));
  halfamp::set_warning_handler(nullptr);
  CHECK_EQ(modes_of(root), "110");
  CHECK(warned);
}

TEST_CASE("train(bool) may rebuild its module's members") {
  hooked model;
  model.children.resize(2);
  model.children[1].training = false;
  model.hook = [&](bool) { model.children = std::vector<hooked>(2); };
  {
    const module_mode_guard eval{model, false};
    CHECK_EQ(modes_of(model), "000");
  }
  CHECK_EQ(modes_of(model), "110");
}

TEST_CASE("train(bool) may put a new shared module where the old one was") {
  struct rebuilding {
    bool training = true;
    linear slot;  // stands for an allocator that hands out the same address again
    std::shared_ptr<linear> child;
    void train(bool on) {
      training = on;
      child = {&(slot = {}), [](linear*) {}};
    }
    void visit_members(halfamp::member_visitor& visit) { visit("child", child); }
  } model;
  model.train(true);
  const module_mode_guard eval{model, false};
  CHECK_EQ(modes_of(model), "00");
}

TEST_CASE("a base that is seen to hide a module's members is refused") {
  const auto module = std::make_shared<behind_closed_base>();
  std::pair<std::shared_ptr<closed_base>, std::shared_ptr<behind_closed_base>> both{module, module};
  CHECK_REFUSED("give test::closed_base a virtual visit_members", module_mode_guard(both, false));
  CHECK(module->training);
}

TEST_CASE("a recursive setter does not undo a child that two parents share") {
  foreign root;
  const auto left = std::make_shared<foreign>(), right = std::make_shared<foreign>();
  const auto child = std::make_shared<foreign>();
  root.registry = {{"child", child}, {"left", left}, {"right", right}};
  left->registry = right->registry = {{"child", child}};
  right->switch_to(false);
  child->switch_to(true);
  REQUIRE_EQ(modes_of(root), "1110");
  {
    const module_mode_guard eval{root, false};
    CHECK_EQ(modes_of(root), "0000");
    CHECK_EQ(left->calls, 1);
  }
  CHECK_EQ(modes_of(root), "1110");
}

TEST_CASE("a module that moves or is replaced gets the flag of its path, and one at a new path is left alone") {
  net model;
  model.blocks[1].fc.training = false;
  model.experts["a"] = std::make_shared<block>();
  {
    const module_mode_guard eval{model, false};
    model.blocks.reserve(100);
    model.blocks.push_back(model.blocks[0]);
    model.experts["a"] = std::make_shared<block>(*model.experts["a"]);
  }
  CHECK_EQ(modes_of(model), "1111100011");
}

TEST_CASE("a shared module gets its own flag back, wherever it has gone") {
  net model;
  for (const char* key : {"a", "b", "dropped", "removed"}) model.experts[key] = std::make_shared<block>();
  const auto removed = model.experts["removed"];
  const std::weak_ptr dropped = model.experts["dropped"];
  model.experts["a"]->training = removed->fc.training = false;
  {
    const module_mode_guard eval{model, false};
    std::swap(model.experts["a"], model.experts["b"]);
    model.experts.erase("removed");
    model.experts.erase("dropped");
    CHECK(dropped.expired());
  }
  CHECK_EQ(modes_of(model.experts), "1101");
  CHECK_EQ(modes_of(removed), "10");
}

TEST_CASE("a pointer to a module that its owner has freed is not followed") {
  linked root;
  root.sole = std::make_unique<linked>();
  const auto survivor = root.sole->shared = std::make_shared<linked>();
  root.raw = survivor->raw = root.sole.get();
  {
    const module_mode_guard eval{root, false};
    root.sole.reset();
  }
  CHECK((root.training && survivor->training));
}

TEST_CASE("a module's owner decides its path, not a pointer to it") {
  linked outside;
  std::vector<linked> modules(2);
  modules[0].raw = &outside;
  modules[1].training = false;
  {
    const module_mode_guard eval{modules, false};
    modules[1].raw = std::exchange(modules[0].raw, &modules[1]);
  }
  CHECK_FALSE(modules[1].training);
}

TEST_CASE("a pointer to const is left alone, and a const member is refused") {
  const linear teacher;
  const std::vector<linear> teachers(1);
  holding<std::pair<const linear*, const std::vector<linear>*>> student{{&teacher, &teachers}};
  const module_mode_guard eval{student, false};
  CHECK_EQ(modes_of(student), "011");
  holding<const std::optional<linear>> stuck{linear{}};
  CHECK_REFUSED("the module \"x\", a test::linear, is const", module_mode_guard(stuck, false));
  CHECK(stuck.training);
}

TEST_CASE("a chain of 100,000 modules does not overflow the stack") {
  constexpr int length = 100'000;
  linked root;
  linked* last = &root;
  std::string path;
  for (int i = 1; i < length; ++i) {
    last = i % 2 ? (last->sole = std::make_unique<linked>()).get() : (last->shared = std::make_shared<linked>()).get();
    path += i % 2 ? ".sole" : ".shared";
  }
  {
    const module_mode_guard eval{root, false};
    CHECK_EQ(modes_of(root), std::string(length, '0'));
  }
  CHECK_EQ(modes_of(root), std::string(length, '1'));
  CHECK_EQ(&halfamp::get_by_path<linked>(root, path.substr(1)), last);
  CHECK_LT(refusal_of([&] { return &halfamp::get_by_path<linked>(root, path.substr(1) + ".x"); }).size(), 1000);

  // The chain's own destructors would recurse.
  for (std::shared_ptr<linked> rest = std::move(root.sole); rest;)
    rest = rest->sole ? std::shared_ptr<linked>{std::move(rest->sole)} : std::move(rest->shared);
}
