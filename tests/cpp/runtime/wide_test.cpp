// Wide products on whole numbers, whose sums are exact in any order.
#include <algorithm>
#include <array>

#include "compiler/compiler.h"
#include "ops/copy.h"
#include "support/devices.h"
#include "support/rig.h"
#include "support/small_graphs.h"

namespace vdcores::testing {
namespace {

int paired_loads(const Program& program, int core) {
  return static_cast<int>(std::ranges::count_if(program.cores[core].flow(Flow::kSmall), &Load::is_paired));
}

class WideProducts : public DeviceTest {
 protected:
  static constexpr int kOutputs = 200, kCols = 336;

  /// y = x times the transpose of w, plus a bias and an addend.
  Graph biased_product(int rows, const std::string& schedule) const {
    Graph graph(backend_->machine(), Schedule::parse(schedule));
    // Uneven blocks leave the cores' rings at different slots.
    const Value x = copy(graph, "in", copy(graph, "uneven", bf16_input(graph, "x", rows, kCols)),
                         {.col_blocks = 3, .chunk_rows = 16, .chunk_cols = 56});
    const LinearOptions options{.bias = bf16_input(graph, "bias", 1, kOutputs),
                                .add = copy(graph, "addend", bf16_input(graph, "add", rows, kOutputs)),
                                .rounds_parts = true};
    output(graph, "y", linear(graph, "product", x, weight(graph, "w", kOutputs, kCols), options));
    return graph;
  }

  static void expect_exact(Rig& rig, int rows) {
    const std::vector<float> bias = whole_numbers(kOutputs, 3);
    rig.write("bias", bias);
    expect_exact(rig, rows, kCols, bias);
  }

  static void expect_exact(Rig& rig, int rows, int cols, const std::vector<float>& bias) {
    const std::vector<float> x = whole_numbers(rows * cols, 1, 1), w = whole_numbers(kOutputs * cols, 2, 1);
    std::vector<float> expected = whole_numbers(rows * kOutputs, 4);
    rig.write("x", x), rig.write("w", w), rig.write("add", expected);
    for (int i = 0; i < rows * kOutputs; ++i) {
      expected[i] += bias[i % kOutputs];
      for (int k = 0; k < cols; ++k) expected[i] += x[i / kOutputs * cols + k] * w[i % kOutputs * cols + k];
    }
    rig.run();
    EXPECT_EQ(rig.read("y"), expected);
  }
};

TEST_P(WideProducts, NeighboursShareXAndTilesAdd) {
  if (backend_->machine().architecture != 90) GTEST_SKIP() << "this machine pairs no loads";
  for (const auto& [rows, schedule] : {std::pair{70, "cores=2,split=rows,tile=48"},
                                       {131, "cores=2,split=rows,small_slots=1,run_ahead=0"},
                                       {128, "cores=4,split=rows,small_slots=2 [product] link=polled"}}) {
    SCOPED_TRACE(schedule);
    Rig rig(*backend_, biased_product(rows, schedule));
    EXPECT_THAT(rig.program().nodes.back().handler, ::testing::StartsWith("product_add"));
    EXPECT_EQ(paired_loads(rig.program(), 0) > 0, !std::string_view(schedule).ends_with("polled"));
    expect_exact(rig, rows);
  }
}

// The second has a pair of warps with one tile, and pairs with none.
TEST_P(WideProducts, WithoutWgmmaWarpsWorkInPairs) {
  for (const auto& [rows, schedule] : {std::pair{131, "cores=2,bulk_copies=0,split=rows"},
                                       {70, "cores=2,bulk_copies=0,k_splits=2,tile=48"}}) {
    SCOPED_TRACE(schedule);
    Rig rig(*backend_, biased_product(rows, schedule));
    expect_exact(rig, rows);
  }
}

TEST_P(WideProducts, PartsOfK) {
  Rig rig(*backend_, biased_product(20, "cores=2,k_splits=2"));
  EXPECT_THAT(rig.program().nodes.back().handler, ::testing::StartsWith("finish_product"));
  expect_exact(rig, 20);
}

// In the last two, a pass over whole tiles leaves some threads idle.
TEST_P(WideProducts, ManyPartsWithOnlyAnAddend) {
  constexpr int kRows = 21, kLong = 2064;
  for (const char* schedule :
       {"cores=1,k_splits=2", "cores=2,k_splits=3,tile=48", "cores=2,k_splits=8,tile=80"}) {
    SCOPED_TRACE(schedule);
    Graph graph(backend_->machine(), Schedule::parse(schedule));
    graph.mark_as_tuned();
    const Value x =
        copy(graph, "in", bf16_input(graph, "x", kRows, kLong), {.chunk_rows = 7, .chunk_cols = 1024});
    const LinearOptions options{.add = copy(graph, "addend", bf16_input(graph, "add", kRows, kOutputs)),
                                .rounds_parts = true};
    output(graph, "y", linear(graph, "product", x, weight(graph, "w", kOutputs, kLong), options));
    Rig rig(*backend_, graph);
    expect_exact(rig, kRows, kLong, std::vector<float>(kOutputs));
  }
}

TEST_P(WideProducts, AHighTileMakesOneOfSixteenRows) {
  const auto handler = [&](int rows, const char* schedule) {
    Graph graph(backend_->machine(), Schedule::parse(schedule));
    output(graph, "y",
           linear(graph, "product", copy(graph, "in", bf16_input(graph, "x", rows, 64)),
                  weight(graph, "w", 256, 64)));
    return compile(graph).nodes.back().handler;
  };
  if (!backend_->machine().tensor_cores) GTEST_SKIP() << "sixteen rows are always wide here";
  EXPECT_EQ(handler(16, "tile=128"), "product<16>");
  EXPECT_THAT(
      (std::array{handler(16, "tile=64"), handler(8, "tile=128"), handler(16, "tile=128,narrow_rows=16")}),
      ::testing::Each(::testing::StartsWith("linear")));
}

TEST(WideTiling, FollowsTheCardAndTheShape) {
  const auto cut = [](const char* card, const ProductShape& shape) {
    const WideTiling tiling = wide_tiling(Machine::named(card), {}, shape).value();
    return std::tuple{tiling.block_rows, tiling.height, tiling.parts};
  };
  EXPECT_EQ(cut("h100", {128, 4096, 28672}), std::tuple(128, 112, 1));
  EXPECT_EQ(cut("h100", {256, 4096, 28672}), std::tuple(256, 128, 1));
  EXPECT_EQ(cut("h100", {256, 4096, 6144}), std::tuple(256, 96, 2));
  EXPECT_EQ(cut("h100", {32, 2048, 3072}), std::tuple(32, 96, 4));
  EXPECT_EQ(cut("a100", {2048, 4096, 4096}), std::tuple(256, 128, 1));
  EXPECT_EQ(cut("rtx-4090", {2048, 4096, 4096}), std::tuple(128, 128, 1));
}

TEST_P(WideProducts, TheirInputIsCopiedInBlocksOfRows) {
  constexpr int kRows = 21, kLong = 1324;
  Graph graph(backend_->machine(), Schedule::parse("cores=2"));
  const Value y = vdcores::copy(graph, "copy", bf16_input(graph, "x", kRows, kLong), DType::kBf16, kRows);
  output(graph, "y", y);
  graph.export_to(y, graph.argument("grouped", {DType::kBf16, kRows, kLong, 16}));
  Rig rig(*backend_, graph);
  EXPECT_EQ(rig.program().nodes.back().handler,
            backend_->machine().tensor_cores ? "copy_rows" : "gather_rows");
  rig.write("x", whole_numbers(kRows * kLong, 1));
  rig.run();
  for (const char* name : {"y", "grouped"})
    EXPECT_EQ(rig.read(name), whole_numbers(kRows * kLong, 1)) << name;
}

VD_TEST_ON_EVERY_DEVICE(WideProducts);

}  // namespace
}  // namespace vdcores::testing
