// Wide products on whole numbers, whose sums are exact in any order.
#include <algorithm>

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
    const std::vector<float> x = whole_numbers(rows * kCols, 1, 1), w = whole_numbers(kOutputs * kCols, 2, 1),
                             bias = whole_numbers(kOutputs, 3);
    std::vector<float> expected = whole_numbers(rows * kOutputs, 4);
    rig.write("x", x), rig.write("w", w), rig.write("bias", bias), rig.write("add", expected);
    for (int i = 0; i < rows * kOutputs; ++i) {
      expected[i] += bias[i % kOutputs];
      for (int k = 0; k < kCols; ++k)
        expected[i] += x[i / kOutputs * kCols + k] * w[i % kOutputs * kCols + k];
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

TEST_P(WideProducts, PartsOfK) {
  Rig rig(*backend_, biased_product(20, "cores=2,k_splits=2"));
  EXPECT_THAT(rig.program().nodes.back().handler, ::testing::StartsWith("finish_product"));
  expect_exact(rig, 20);
}

TEST_P(WideProducts, TheirInputIsCopiedInBlocksOfRows) {
  constexpr int kRows = 21, kLong = 1036;
  Graph graph(backend_->machine(), Schedule::parse("cores=2"));
  output(graph, "y", vdcores::copy(graph, "copy", bf16_input(graph, "x", kRows, kLong), DType::kBf16, kRows));
  Rig rig(*backend_, graph);
  EXPECT_EQ(rig.program().nodes.back().handler,
            backend_->machine().tensor_cores ? "copy_rows" : "gather_rows");
  rig.write("x", whole_numbers(kRows * kLong, 1));
  rig.run();
  EXPECT_EQ(rig.read("y"), whole_numbers(kRows * kLong, 1));
}

VD_TEST_ON_EVERY_DEVICE(WideProducts);

}  // namespace
}  // namespace vdcores::testing
