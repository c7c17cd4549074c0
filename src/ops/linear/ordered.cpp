#include "ops/linear/ordered.h"

#include <bit>

#include "ops/linear/operands.h"
#include "ops/simd/staging.h"

namespace vdcores {

float cpu::chunk_squares(const Tile<bf16>& x, int row, int first) {
  float sum = 0;
  for (int col = first; col < lesser(first + kOrderedCols, x.cols); col += Octet::kSize)
    sum += sum_of_squares(x.octet(row, col));
  return sum;
}

OrderedSums cpu::multiply_in_order(const Product::Weights& weights, const Tile<bf16>& x,
                                   const Tile<bf16>& gain, int part_cols, bool rounds) {
  const int pitch = ceil_div(weights.tiles.rows, 1 << weights.tiles.group_shift) * kWeightGroup;
  const int parts = ceil_div(x.cols, part_cols), chunks = gain.rows > 0 ? ceil_div(x.cols, kOrderedCols) : 0;
  thread_local simd::Workspace workspace;
  auto* const sums = workspace.get<float>(size_t{1} * x.rows * (parts * pitch + chunks));
  float* to = sums;
  for (int first = 0; first < x.cols; first += part_cols) {
    const auto part_of = [&](Tile<bf16> tile) {
      if (tile.rows > 0) tile.data = reinterpret_cast<const std::byte*>(tile.at(0, first));
      tile.cols = lesser(part_cols, x.cols - first);
      return tile;
    };
    Product::Weights some = weights;
    some.tiles.data += first / formats::kBlockCols * FormatInfo::of(weights.format).block_bytes;
    const Product part(some, part_of(x), part_of(gain), simd::fastest_kernels(), Product::Rows::kMany);
    for (int row = 0; row < x.rows; ++row)
      for (int col = 0; col < pitch; col += 2, to += 2) *reinterpret_cast<Pair*>(to) = part.pair(row, col);
  }
  for (int index = 0; index < chunks * x.rows; ++index)
    to[index] = chunk_squares(x, index % x.rows, index / x.rows * kOrderedCols);
  return {sums, to, x.rows, pitch, parts, chunks, rounds};
}

// Enough parts that tiles of 128 weight rows go round the cores. Those are all the machine's, since a
// product's own depend on what runs beside it, and so on the rows.
int ordered_part_cols(const Machine& machine, const Schedule& schedule, int k, int weight_rows) {
  constexpr int kMostParts = gpu::kComputeWarps, kTileRows = gpu::kComputeWarps * kWeightGroup;
  const int fitting = machine.cores / ceil_div(weight_rows, kTileRows);
  // Lower tiles go round too, and leave fewer sums to add up. So one part does for two, and four for eight,
  // unless a lone row would wait for a long chain of MMAs.
  constexpr int kLongCols = 4096;
  const int fewer = fitting <= 2                              ? 1
                    : fitting <= kMostParts && k <= kLongCols ? lesser(fitting, kMostParts / 2)
                                                              : fitting;
  const int enough = greater(fewer, schedule.split == Split::kK ? 2 : 1);
  const int wanted = schedule.split == Split::kRows ? 1 : schedule.k_splits > 0 ? schedule.k_splits : enough;
  return round_up(ceil_div(k, lesser(wanted, kMostParts)), kOrderedCols);
}

BegunNorm begin_norm(Graph& graph, const std::string& name, Value x, Value gain) {
  const BegunNorm norm{graph.result(name, x.rows, x.cols), graph.result(name + ".squares", x.rows, 2)};
  // A task has few stores, so a user's values are not asked for in yet another form.
  const int largest_group = graph.is_tuned() ? 8 : 1;
  graph.add<BeginNorm>(name, [=](Tasks<BeginNorm>& tasks) {
    tasks.need_scratch(BeginNorm::scratch_bytes(x.cols));
    const int fair_rows = lesser(BeginNorm::kMostRows, ceil_div(x.rows, tasks.cores()));
    const int group =
        lesser(largest_group, static_cast<int>(std::bit_ceil(static_cast<unsigned>(fair_rows))));
    const int task_rows = round_up(fair_rows, group);
    const int chunk_cols = lesser(x.cols, kChunkBytes / int{sizeof(bf16)} / group);
    for (int first = 0; first < x.rows; first += task_rows) {
      const Span rows = Span{first, task_rows}.clipped(x.rows);
      tasks.add({}, x.row_range(rows).in_groups(group).in_chunks(group, chunk_cols), gain.all(),
                norm.gained.row_range(rows), norm.squares.row_range(rows));
    }
  });
  return norm;
}

}  // namespace vdcores
