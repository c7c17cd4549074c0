#include "compiler/graph/step_format.h"
#include "ops/sequence/handlers.h"
#include "ops/sequence/sequence.h"
#include "support/devices.h"
#include "support/rig.h"

namespace vdcores::testing {
namespace {

using PreviousRows = DeviceTest;

TEST_P(PreviousRows, RejectedDraftsLeaveNoTrace) {
  constexpr int kRows = 4, kCols = 4, kMostDrafts = 3;
  StepFormat format{.kept_rows = kMostDrafts + 1};
  format.row_blocks = {format.layout.reserve(kRows), kRows};
  format.row_records = format.layout.reserve(kRows * kWordsOf<RowInSequence>);
  Graph graph(backend_->machine());
  const Value x = graph.argument("x", {DType::kF32, kRows, kCols});
  const Value blocks = graph.state("blocks", {DType::kF32, 2 * format.kept_rows, kCols});
  graph.export_to(previous_rows(graph, "previous", x, blocks, {format.row_records, format.row_blocks.begin}),
                  graph.argument("y", {DType::kF32, kRows, kCols}));
  Rig rig(*backend_, graph);

  // Accepted rows hold their position plus one, and rejected ones -1.
  for (int position = 0; const int accepted : {1, 4, 2, 1, 3, 1}) {
    std::vector<float> rows(size_t{kRows} * kCols, -1);
    for (int index = 0; index < accepted * kCols; ++index) {
      const int row = index / kCols;
      rows[index] = static_cast<float>(position + row + 1);
    }
    const AttentionSequence sequence{.rows = kRows, .position = position, .block = 1, .drafts = kMostDrafts};
    StepTable table;
    format.begin(table);
    format.write_rows({&sequence, 1}, table);
    rig.write("x", rows);
    rig.run(table.words());
    const std::vector<float> y = rig.read("y");
    for (int index = 0; index < accepted * kCols; ++index) EXPECT_EQ(y[index], rows[index] - 1) << position;
    position += accepted;
  }
}

VD_TEST_ON_EVERY_DEVICE(PreviousRows);

}  // namespace
}  // namespace vdcores::testing
