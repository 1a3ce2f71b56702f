// cpu OPERATION MODEL DTYPE [avx2]: times check, unscale, accumulate, the whole step or an unchecked one beside the
// bare loops, and counts the memory that halfamp takes. steady.hpp and sizes.hpp have the others.
#include "bare_loops.hpp"
#include "sizes.hpp"
#include "steady.hpp"

#include <malloc.h>

namespace {

struct host {
  halfamp::cpu_executor exec;

  /// A tensor to an allocation, aligned to 64 bytes as PyTorch's are.
  template <class T>
  static std::vector<std::shared_ptr<T>> tensors(const std::vector<std::size_t>& sizes, float deviation = 1) {
    const std::vector<T> noise = bench::noise<T>(deviation);
    std::vector<std::shared_ptr<T>> made;
    for (const std::size_t size : sizes) {
      T* data = static_cast<T*>(std::aligned_alloc(64, (size * sizeof(T) + 63) / 64 * 64));
      made.emplace_back(data, std::free);
      for (std::size_t i = 0; i < size; i += noise.size())
        std::copy_n(noise.data(), std::min(noise.size(), size - i), data + i);
    }
    return made;
  }

  static constexpr int calls = 1;
  static void wait() {}

  static double bytes_in_use() {
    const auto heap = mallinfo2();
    return static_cast<double>(heap.uordblks + heap.hblkhd);
  }

  static auto limits(const auto& weights, const auto& gradients, const std::vector<std::size_t>& sizes,
                     std::vector<halfamp::state_array> state) {
    std::erase_if(state, [](const auto& array) { return array.format == halfamp::state_format::block_scales; });
    std::vector<bench::bare_tensor> bare;
    bare.reserve(sizes.size());
    for (std::size_t i = 0; i < sizes.size(); ++i)
      bare.push_back({sizes[i],
                      2,
                      gradients[i].get(),
                      weights[i].get(),
                      {state[3 * i].data, state[3 * i + 1].data, state[3 * i + 2].data},
                      size_of(state[0].format)});
    std::array<std::vector<std::function<void()>>, 2> groups;
    for (int variant = 0; variant < bench::read_variants; ++variant)
      groups[0].emplace_back([=] { bare_read(bare, variant); });
    for (int variant = 0; variant < bench::update_variants; ++variant)
      groups[1].emplace_back([=] { bare_update(bare, variant); });
    return groups;
  }
};

template <class T>
bench::figures measure(const halfamp::cpu_executor& exec, const std::string& operation,
                       const std::vector<std::size_t>& sizes) {
  const bool checks = operation == "check" || operation == "step", unscales = operation == "unscale";
  const bool steps = operation == "step" || operation == "unchecked", accumulates = operation == "accumulate";
  const std::vector<std::size_t> none;
  const auto gradients = host::tensors<T>(sizes), weights = host::tensors<T>(steps ? sizes : none);
  const auto sums = host::tensors<float>(accumulates ? sizes : none);
  std::size_t count = 0;

  // Unscaling again and again must not wear the values down, so the scale is 1. The pass does the same work.
  const double heap_before = host::bytes_in_use();
  halfamp::loss_scaler scaler{exec, halfamp::scale_rule::fixed(1)};
  halfamp::adamw optimizer{exec};
  halfamp::tensor_list list, sum_list;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (steps) optimizer.add(weights[i].get(), gradients[i].get(), sizes[i]);
    if (!steps) list.add(gradients[i].get(), sizes[i]);
    if (accumulates) sum_list.add(sums[i].get(), sizes[i]);
    count += sizes[i];
  }
  const auto once = [&] {
    if (accumulates) return halfamp::accumulate(exec, sum_list, list);
    if (steps && !checks) return optimizer.step();
    const auto verdict = steps      ? scaler.check(optimizer.gradients(), {.max_norm = 1})
                         : unscales ? scaler.unscale(list, {.allow_float16 = true})
                                    : scaler.check(list);
    if (steps) optimizer.step(verdict);
    scaler.update();
    if (!verdict.get().finite) std::abort();
  };
  once();
  const double memory = host::bytes_in_use() - heap_before;

  std::vector<bench::bare_tensor> bare;
  const auto views = optimizer.state_views();
  for (auto view = views.begin(); bare.size() < sizes.size();) {
    const std::size_t i = bare.size();
    bench::bare_tensor& tensor = bare.emplace_back(bench::bare_tensor{sizes[i], sizeof(T), gradients[i].get()});
    if (accumulates) tensor.state[0] = sums[i].get();
    if (!steps) continue;
    (sizeof(T) == 4 ? tensor.state[0] : tensor.low_weights) = weights[i].get();
    for (void*& array : tensor.state)
      if (array == nullptr) array = view++->data;
  }

  // Short calls are timed in batches.
  const std::size_t calls = 1 + 1000000 / (count + 1000);
  std::vector<std::function<void()>> rivals;
  const auto enter = [&](auto call) {
    rivals.emplace_back([=] {
      for (std::size_t i = 0; i < calls; ++i) call();
    });
  };
  enter(once);
  for (int variant = 0; variant < bench::read_variants && checks; ++variant)
    enter([&, variant] { bare_read(bare, variant); });
  for (int variant = 0; variant < bench::update_variants && (steps || accumulates); ++variant)
    enter([&, variant] { steps ? bare_update(bare, variant) : bare_accumulate(bare, variant); });
  auto seconds = bench::median_seconds(rivals, count > 500000000 ? 3 : steps && count > 50000000 ? 7 : 15);
  for (double& time : seconds) time /= static_cast<double>(calls);

  bench::figures figures{{"halfamp", seconds[0]}, {"memory", memory}, {"threads", exec.threads()}};
  const auto reads = seconds.begin() + 1, updates = reads + (checks ? bench::read_variants : 0);
  if (reads != updates) figures["limit"] += *std::min_element(reads, updates);
  if (updates != seconds.end()) figures["limit"] += *std::min_element(updates, seconds.end());
  return figures;
}

}  // namespace

int main(int argc, char** argv) {
  const host machine{argc > 4 ? halfamp::cpu_executor{0, halfamp::instruction_set::avx2} : halfamp::cpu_executor{}};
  return bench::run(argc, argv, [&]<class T>(T, const auto& operation, const auto& sizes) {
    if (std::string_view{operation} == "sizes") return bench::time_sizes(machine, sizes);
    const auto steady = bench::time_steady<T>(machine, operation, sizes);
    return steady ? *steady : measure<T>(machine.exec, operation, sizes);
  });
}
