// Calls that two files of one program both make, of which one is built with unusual flags and without OpenMP.
#pragma once

#include <halfamp/core/executor.hpp>
#include <halfamp/cpu/executor.hpp>
#include <halfamp/module/mode_guard.hpp>
#include <halfamp/module/path.hpp>
#include <halfamp/scope/global_policy.hpp>

#include <vector>

struct leaf {
  bool training = true;
  void (*hook)() = nullptr;
  void train(bool on) {
    if (on && hook != nullptr) hook();
    training = on;
  }
};

struct other {
  int number = 0;
};

struct pair_of_members {
  bool training = true;
  leaf first;
  other second;
  void visit_members(auto&& visit) {
    visit("first", first);
    visit("second", second);
  }
};

/// Its result is what `ask` returns on the threads that run it.
struct ask_threads {
  using signatures = halfamp::detail::one_of<halfamp::detail::only_reads<float>>;

  struct partial {
    int answer = 0;
    void merge(const partial& next) { answer = next.answer; }
  };

  int (*ask)();

  template <class Run>
  HALFAMP_DETAIL_INLINE void operator()(const Run&, partial& total) const {
    total.answer = ask();
  }
};

inline int ask_in_a_pass(const halfamp::cpu_executor& exec, int (*ask)()) {
  std::vector<float> tensor(4 * halfamp::detail::chunk_elements);
  const halfamp::detail::row<1> row{{tensor.data()}, tensor.size()};
  int answer = 0;
  halfamp::detail::engine_of(exec).reduce(halfamp::detail::only(row), halfamp::detail::ready<ask_threads>{{ask}},
                                          [&](const ask_threads::partial& total) { answer = total.answer; });
  return answer;
}

// These are in the bare file.

int ask_in_bare_file(int threads, int (*ask)());

/// A weight of 1 after one step of AdamW, with a rate of 0.1 and a gradient of 1.
float train_in_bare_file(halfamp::instruction_set set);

/// Returns whether `path` names a leaf, and whether it names an `other`.
std::pair<bool, bool> look_up_in_bare_file(pair_of_members& tree, std::string_view path);
