// The cases that every executor shares, and graphs.
#include "checkpoint/resume_cases.hpp"

#include "support/graph.cuh"

TEST_CASE("a graph that was captured before a load replays from the loaded state") {
  const test::folder folder;
  test::trainer straight, resumed;
  straight.run_until(2);
  straight.save(folder.file);
  const auto step = [](test::trainer& run) {
    run.optimizer.step(run.scaler.check(run.optimizer.gradients()));
    run.scaler.update();
  };
  const test::captured_graph graph{[&] {
    CHECK_REFUSED("save_checkpoint was called while the stream is captured",
                  halfamp::save_checkpoint(folder.file, resumed.optimizer));
    CHECK_REFUSED("load_checkpoint was called while the stream is captured",
                  halfamp::load_checkpoint(folder.file, resumed.optimizer));
    step(resumed);
  }};
  resumed.load(folder.file);
  for (test::trainer* run : {&straight, &resumed}) {
    run->matrix.backward(2, 64);
    run->bias.backward(2, 64);
    run->table.backward(2, 64);
  }
  step(straight);
  graph.replay();
  CHECK_SAME_STATE(resumed.state(), straight.state());
}
