// How a narrow product is cut into tasks.
#pragma once

#include "ops/linear/narrow_gpu.h"
#include "ops/linear/operands.h"

namespace vdcores {

template <class Add>
void with_narrow_variant(int rows, Add add) {
  with_variant<1, 2, 4, kNarrowRows>(rows, add);
}

inline Range in_narrow_chunks(const Range& weights) {
  return weights.in_groups(kWeightGroup).in_chunks(kWeightGroup, gpu::kNarrowChunkCols);
}

/// All of x, for a product of up to `rows` rows.
Range narrow_x_chunks(const TaskList& tasks, Value x, int rows);
/// The most tiles in a task.
int narrow_task_tiles(const TaskList& tasks);

/// Every core gets an equal run of tiles, and takes `at_once` of them along all of x. A task costs about 2 us
/// however little it does, so there are as few as the tiles allow; starting on the early half of x in a task
/// of its own gained nothing. With several `parts` of k, neighbouring cores take the same tiles.
/// Calls `add(weight_rows, part_of_x, part)` for each task.
template <class Add>
void each_narrow_task(TaskList& tasks, int weight_rows, Range x, int at_once, const std::vector<Span>& parts,
                      Add add) {
  const int count = static_cast<int>(parts.size());
  for (int share = 0; const Span mine : narrow_shares(weight_rows, greater(1, tasks.cores() / count)))
    for (int part = 0; part < count; ++part) {
      tasks.begin_share(share++ % tasks.cores());
      x.region.cols = parts[part];
      for (int first = mine.begin; first < mine.end(); first += at_once)
        add(Span{first, at_once}.clipped(mine.end()).scaled(kWeightGroup).clipped(weight_rows), x, part);
    }
}

}  // namespace vdcores
