// Waits that pass their deadline, and requests for too much memory.
#include "support/devices.h"
#include "support/engines.h"
#include "support/plain_model.h"
#include "support/rig.h"
#include "support/small_graphs.h"
#include "support/stalling_program.h"

namespace vdcores::testing {
namespace {

class Faults : public DeviceTest {
 protected:
  Graph plain_copy() const {
    Graph graph(backend_->machine());
    output(graph, "y", copy(graph, "copy", bf16_input(graph, "x", 1, 8)));
    return graph;
  }
};

TEST_P(Faults, AWaitPastItsDeadlineStopsTheRunAndTheNextIsRight) {
  AttentionThenCopy program(*backend_);
  Rig queued(*backend_, plain_copy());
  const std::vector<float> ones(8, 1), zeros(8);
  queued.write("x", ones);

  // Faults come in both of the polled arenas, and twice in a row.
  for (uint64_t seed = 0; const int good_runs : {1, 2, 0, 2}) {
    backend_->set_options({.deadline = std::chrono::milliseconds(20), .poison = true});
    queued.write("y", zeros);
    program.launch(true);
    queued.launch();
    program.launch(false);
    EXPECT_THAT(
        [&] { backend_->wait(); },
        ::testing::ThrowsMessage<DeviceError>(::testing::ContainsRegex(
            "^core 1 passed its deadline: its small flow waited for polled data to load 'mixed', in task "
            ". .gather_rows 'reader'.$")));
    EXPECT_EQ(backend_->in_flight(), 0);
    EXPECT_EQ(queued.read("y"), zeros);

    backend_->set_options({.poison = true});
    for (int run = 0; run < good_runs; ++run) {
      const std::vector<float> expected = program.write_input(++seed);
      program.launch(false);
      backend_->wait();
      EXPECT_EQ(program.result(), expected);
    }
  }
  queued.run();
  EXPECT_EQ(queued.read("y"), ones);
}

TEST_P(Faults, PartnersLeaveTogetherAfterAFault) {
  backend_ = open(GetParam(), small_gpu(4));
  if (!backend_->machine().pairs_cores()) GTEST_SKIP() << "this machine pairs no loads";
  AttentionThenCopy program(*backend_, Product::kPaired);
  ASSERT_TRUE(std::ranges::any_of(program.program().cores[0].flow(Flow::kSmall), &Load::is_paired));
  backend_->set_options({.deadline = std::chrono::milliseconds(20)});
  program.launch(true);
  program.launch(false);
  EXPECT_THROW(backend_->wait(), DeviceError);

  backend_->set_options({.poison = true});
  const std::vector<float> expected = program.write_input(1);
  program.launch(false);
  backend_->wait();
  EXPECT_EQ(program.result(), expected);
}

// After a fault, warps release slots whose copies are still on their way.
TEST_P(Faults, AWideProductStopsWhileItsWeightsStream) {
  if (!backend_->is_gpu()) GTEST_SKIP() << "only a GPU has copies in flight";
  AttentionThenCopy program(*backend_, Product::kLong);
  backend_->set_options({.deadline = std::chrono::milliseconds(20)});
  for (int run = 0; run < 4; ++run) {
    program.launch(true);
    EXPECT_THAT([&] { backend_->wait(); },
                ::testing::ThrowsMessage<DeviceError>(::testing::HasSubstr("passed its deadline")));
  }

  backend_->set_options({.poison = true});
  const std::vector<float> expected = program.write_input(1);
  program.launch(false);
  backend_->wait();
  EXPECT_EQ(program.result(), expected);
}

TEST_P(Faults, AnArenaThatDoesNotFitIsRefusedBeforeTheLaunch) {
  Graph graph(backend_->machine());
  const Value huge = graph.result("huge", 1 << 28, 1 << 28);
  copy_on(graph, 0, "writer", {}, huge.all());
  copy_on(graph, 1, "reader", huge.at({0, 1}, {0, 8}), {});
  Rig rig(*backend_, graph);
  EXPECT_THAT([&] { rig.launch(); }, refuses("too little memory"));
  EXPECT_EQ(backend_->in_flight(), 0);

  Rig next(*backend_, plain_copy());
  next.write("x", whole_numbers(8, 1));
  next.run();
  EXPECT_EQ(next.read("y"), whole_numbers(8, 1));
}

TEST_P(Faults, APoolThatDoesNotFitIsRefused) {
  EXPECT_THAT([&] { engine_on(std::move(backend_), tiny_model({}), {.kv_cache_tokens = int64_t{1} << 40}); },
              refuses("too little memory: kv_cache_tokens"));
}

TEST_P(Faults, MisuseIsRefused) {
  EXPECT_THAT([&] { backend_->wait(); }, refuses("no run is in flight"));
  if (!backend_->is_gpu()) return;
  Machine larger = backend_->machine();
  ++larger.cores;
  EXPECT_THAT([&] { Rig(*backend_, Graph(larger)); }, refuses("does not fit"));
}

VD_TEST_ON_EVERY_DEVICE(Faults);

}  // namespace
}  // namespace vdcores::testing
