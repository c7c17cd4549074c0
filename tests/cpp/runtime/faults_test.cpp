// Waits that pass their deadline, and requests for too much memory.
#include "ops/attention/attention.h"
#include "ops/linear/linear.h"
#include "support/devices.h"
#include "support/engines.h"
#include "support/plain_model.h"
#include "support/rig.h"
#include "support/small_graphs.h"

namespace vdcores::testing {
namespace {

constexpr AttentionShape kShape{.heads = 2, .kv_heads = 2, .dim = 32};
constexpr int kSlice = 3 * kShape.dim;  // a query, a key and a value

/// A wide one that waits for the reader.
enum class Product : uint8_t {
  kNone,
  kPaired,  // on two cores
  kLong,    // on one, and its x begins with columns that do come
};

/// One token attends to itself, so the result is its value. What reads it polls, whatever the machine.
class AttentionThenCopy {
 public:
  explicit AttentionThenCopy(Backend& backend, Product product = Product::kNone)
      : plan_(kShape, AttentionMode::kDecode, 1, false, backend.machine().cores, layout_),
        rig_(backend, build(backend.machine(), product)) {}

  /// Returns the right result.
  std::vector<float> write_input(uint64_t seed) {
    const std::vector<float> qkv = whole_numbers(kShape.kv_heads * kSlice, seed, 2);
    rig_.write("qkv", qkv);
    std::vector<float> values;
    for (int col = 0; col < std::ssize(qkv); ++col)
      if (col % kSlice >= 2 * kShape.dim) values.push_back(qkv[col]);
    return values;
  }

  void launch(bool omits_a_piece) {
    StepTable table;
    table.reset(layout_);
    const std::vector<AttentionSequence> sequences = {
        {.rows = 1, .pages = table.append<int32_t>(std::vector{0})}};
    plan_.write(sequences, table);
    if (omits_a_piece) table.set(plan_.piece_list(1), ListHead{});
    rig_.launch(table.words());
  }

  const Program& program() const { return rig_.program(); }
  std::vector<float> result() const { return rig_.read("y"); }

 private:
  Graph build(const Machine& machine, Product product) const {
    Graph graph(machine, Schedule::parse("link=polled [reader] sms=1 [product] link=counter split=k sms=0-1 "
                                         "[long] split=k k_splits=1 sms=0"));
    const Value qkv = copy(graph, "in", bf16_input(graph, "qkv", 1, kShape.kv_heads * kSlice));
    const Value cache =
        graph.state("kv", {DType::kBf16, kPageRows, 2 * kShape.kv_heads * kShape.dim, kPageRows});
    const Value mixed = attention(graph, "mixed", qkv, plan_,
                                  {cache, graph.constant("rope", {DType::kF32, 1, kShape.dim / 2})});
    const Value y = copy(graph, "reader", mixed);
    output(graph, "y", y);
    if (product == Product::kPaired)
      output(graph, "z", linear(graph, "product", y, weight(graph, "w", 32, y.cols)));
    if (product == Product::kLong) {
      constexpr int kEarly = 1024, kCols = 8192;
      const Value given = bf16_input(graph, "given", 1, kCols), x = graph.result("x", 1, kCols);
      for (const Span cols : {Span{0, kEarly}, Span{kEarly + y.cols, kCols - kEarly - y.cols}})
        copy_on(graph, 1, "early", given.col_range(cols), x.col_range(cols));
      copy_on(graph, 1, "late", y.all(), x.col_range({kEarly, y.cols}));
      output(graph, "z", linear(graph, "long", x, weight(graph, "w", 128, kCols)));
    }
    return graph;
  }

  TableLayout layout_;
  AttentionPlan plan_;
  Rig rig_;
};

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
