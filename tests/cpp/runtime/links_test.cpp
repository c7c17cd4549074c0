// The ways in which links and slots can go wrong.
#include <algorithm>
#include <bit>
#include <cmath>

#include "isa/listing.h"
#include "ops/linear/linear.h"
#include "ops/rms_norm.h"
#include "support/devices.h"
#include "support/rig.h"
#include "support/small_graphs.h"

namespace vdcores::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

std::vector<float> real_numbers(int count, uint64_t seed) {
  std::vector<float> values = whole_numbers(count, seed, 1000);
  for (float& value : values) value /= 997;
  return values;
}

class Links : public DeviceTest {
 protected:
  Graph new_graph(const std::string& schedule) const {
    return Graph(backend_->machine(), Schedule::parse(schedule));
  }

  /// Three copies of "x" to "y", each of which needs several tasks of the one before.
  Graph relay(const std::string& schedule, int rows, int cols) const {
    Graph graph = new_graph(schedule);
    const Value first = copy(graph, "first", bf16_input(graph, "x", rows, cols), {.col_blocks = 4});
    output(graph, "y",
           copy(graph, "third", copy(graph, "second", first, {.col_blocks = 3}), {.row_blocks = rows}));
    return graph;
  }
};

TEST_P(Links, ANanWithTheSentinelsBitsPassesAPolledLink) {
  constexpr int kCols = 64;
  Graph graph = new_graph("link=polled");
  const Value passed =
      sum(graph, "passed", graph.constant("x", {DType::kF32, 1, kCols}), {}, {.col_blocks = 2});
  output(graph, "as_f32", sum(graph, "f32", passed, {}));
  output(graph, "as_bf16", copy(graph, "bf16", passed));
  Rig rig(*backend_, graph);
  ASSERT_EQ(std::ranges::count(rig.program().tensors, Storage::kPolled, &Tensor::storage), 2);

  std::vector<float> x(kCols, 1);
  std::fill_n(x.begin(), kCols / 2, std::bit_cast<float>(kUnwritten));
  rig.write("x", x);
  rig.run();
  for (const char* name : {"as_f32", "as_bf16"})
    for (int col = 0; const float value : rig.read(name))
      EXPECT_TRUE(col++ < kCols / 2 ? std::isnan(value) : value == 1) << name << " has " << value;
}

TEST_P(Links, NoRunSeesWhatAnEarlierOneLeft) {
  for (const char* schedule : {"link=polled", "link=counter", "link=local sms=1"}) {
    Rig wide(*backend_, relay(schedule, 8, 96)), narrow(*backend_, relay(schedule, 1, 160));
    backend_->set_options({.poison = false});
    for (uint64_t seed = 0; Rig* rig : {&wide, &narrow, &wide, &wide, &narrow, &narrow, &narrow, &wide}) {
      const std::vector<float> x = whole_numbers(rig == &wide ? 8 * 96 : 160, ++seed);
      rig->write("x", x);
      rig->run();
      EXPECT_EQ(rig->read("y"), x) << schedule << ", run " << seed;
    }
  }
}

TEST_P(Links, QueuedRunsEachWaitForTheirOwnSignals) {
  constexpr int kCols = 96, kRuns = 3 * Backend::kMaxInFlight;
  for (const char* schedule : {"link=counter", "link=polled"}) {
    Graph graph = new_graph(schedule);
    const Value total = graph.state("total", {DType::kF32, 1, kCols});
    const Value added =
        sum(graph, "added", total, graph.constant("x", {DType::kF32, 1, kCols}), {.col_blocks = 4});
    graph.export_to(copy(graph, "kept", added, {.col_blocks = 1}), total);
    Rig rig(*backend_, graph);
    rig.write("x", std::vector<float>(kCols, 1));
    for (int run = 0; run < kRuns; ++run) {
      if (backend_->in_flight() == Backend::kMaxInFlight) backend_->wait();
      rig.launch();
    }
    EXPECT_THAT([&] { rig.launch(); }, refuses("in flight already"));
    while (backend_->in_flight() > 0) backend_->wait();
    EXPECT_EQ(rig.read("total"), std::vector<float>(kCols, kRuns)) << schedule;
  }
}

TEST(Counters, AreComparedRightlyAcrossTheirWrap) {
  const code::Load load{.arrivals = 132};
  for (const uint32_t epoch :
       {1U, UINT32_MAX / 264 + 1, UINT32_MAX / 132, UINT32_MAX / 132 + 1, UINT32_MAX, 0U}) {
    const Frame frame{.epoch = epoch};
    EXPECT_FALSE(has_reached((epoch - 1) * 132, counter_target(frame, load))) << epoch;
    EXPECT_FALSE(has_reached(epoch * 132 - 1, counter_target(frame, load))) << epoch;
    EXPECT_TRUE(has_reached(epoch * 132, counter_target(frame, load))) << epoch;
  }
}

TEST_P(Links, AHeldRangeOutlastsTheLapsOfARing) {
  constexpr int kRows = 24, kCols = 64;
  Graph graph = new_graph("sms=0 bulk_slots=2 small_slots=1");
  output(
      graph, "y",
      rms_norm(graph, "norm", bf16_input(graph, "x", kRows, kCols), bf16_input(graph, "gain", 1, kCols), 0));
  Rig rig(*backend_, graph);
  const std::vector<float> gain = whole_numbers(kCols, 1);
  rig.write("gain", gain);
  rig.write("x", std::vector<float>(size_t{kRows} * kCols, 4));
  rig.run();
  for (int index = 0; const float value : rig.read("y")) EXPECT_NEAR(value, gain[index++ % kCols], 1e-5);
}

TEST_P(Links, TheSameInputGivesTheSameBitsOnEveryRun) {
  constexpr int kDepth = 1536, kCols = 80;
  for (const int rows : {1, 16}) {
    Graph graph = new_graph(rows > 1 ? "narrow_rows=16 k_splits=3" : "");
    const Value x =
        copy(graph, "in", bf16_input(graph, "x", rows, kDepth), {.col_blocks = 3, .chunk_cols = 512});
    output(graph, "y", linear(graph, "product", x, weight(graph, "w", kCols, kDepth)));
    Rig rig(*backend_, graph);
    rig.write("x", real_numbers(rows * kDepth, 1));
    rig.write("w", real_numbers(kCols * kDepth, 2));
    rig.run();
    const std::vector<float> first = rig.read("y");
    ASSERT_EQ(std::ranges::count(first, 0.F), 0);
    for (int run = 0; run < 5; ++run) {
      rig.run();
      EXPECT_EQ(rig.read("y"), first) << rows << " rows";
    }
  }
}

TEST_P(Links, FusionChangesTheListingAndNotTheResult) {
  constexpr int kRows = 6, kCols = 128;
  const auto run = [&](const char* schedule) {
    Graph graph = new_graph(schedule);
    const Value gain = bf16_input(graph, "gain", 1, kCols);
    Value x = bf16_input(graph, "x", kRows, kCols);
    for (const char* name : {"a", "b", "c"}) x = rms_norm(graph, name, x, gain, 1e-5F);
    output(graph, "y", x);
    Rig rig(*backend_, graph);
    rig.write("x", real_numbers(kRows * kCols, 1));
    rig.write("gain", real_numbers(kCols, 2));
    rig.run();
    return std::pair{listing(rig.program()), rig.read("y")};
  };
  const auto [fused_listing, fused] = run("");
  const auto [plain_listing, plain] = run("local_links=0");
  EXPECT_THAT(fused_listing, ::testing::AllOf(HasSubstr("local"), HasSubstr("arena 0, polled 0")));
  EXPECT_THAT(plain_listing, Not(HasSubstr("local")));
  EXPECT_NE(fused.front(), 0);
  EXPECT_EQ(fused, plain);
}

VD_TEST_ON_EVERY_DEVICE(Links);

}  // namespace
}  // namespace vdcores::testing
