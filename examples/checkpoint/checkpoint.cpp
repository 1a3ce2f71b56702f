// Stops the demo's training, saves it, and resumes it in another process with the same bits:
//
//     checkpoint --until 120 --save half.safetensors
//     checkpoint --resume half.safetensors --save end.safetensors
#include "trainer.hpp"

#include <halfamp/interop/safetensors.hpp>

#include <CLI/CLI.hpp>

#include <iostream>

constexpr int total_steps = 300;

int main(int argc, char** argv) try {
  CLI::App app{"Trains for 300 steps in float16, with checkpoints."};
  std::string from, to;
  int until = total_steps;
  app.add_option("--resume", from, "A checkpoint to go on from");
  app.add_option("--until", until, "The step to stop at")->check(CLI::Range(0, total_steps));
  app.add_option("--save", to, "Where to write a checkpoint at the end");
  CLI11_PARSE(app, argc, argv);

  const Task task = load_task();
  const halfamp::autocast_guard<halfamp::float16> scope;
  Trainer trainer{{.growth_interval = 50}};
  if (!from.empty()) halfamp::load_checkpoint(from, trainer.optimizer, trainer.scaler);
  Batches batches{task.train};
  for (auto step = trainer.scaler.state().steps; step < until; ++step)
    trainer.step(batches.at(static_cast<int>(step)), static_cast<double>(step) / total_steps);
  if (!to.empty()) halfamp::save_checkpoint(to, trainer.optimizer, trainer.scaler);

  const auto state = trainer.scaler.state();
  std::cout << task.name << ": " << state.steps << " steps, " << state.skipped_steps << " skipped, scale "
            << state.scale << ", accuracy " << 100 * accuracy(trainer.network, task.test) << "%\n";
} catch (const std::exception& problem) {
  std::cerr << "error: " << problem.what() << '\n';
  return 1;
}
