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
/// The columns in a chunk of a task's weights, which then has the bulk slots that they need.
int narrow_chunk_cols(TaskList& tasks, int weight_rows, const Range& x, WeightFormat format);

/// Every core gets an equal run of tiles, and takes a few at a time along all of k. A task costs about 2 us
/// however little it does, so there are as few as the tiles allow; starting on the early half of x in a task
/// of its own gained nothing. Calls `add(weight_rows, all_of_x)` for each task.
template <int Rows, class Add>
void each_narrow_task(TaskList& tasks, int weight_rows, Value x, Add add) {
  const Range all_of_x = narrow_x_chunks(tasks, x, Rows);
  tasks.need_scratch(sizeof(typename gpu::NarrowProduct<Rows>::Scratch));

  const int at_once = narrow_task_tiles(tasks);
  for (int share = 0; const Span mine : narrow_shares(weight_rows, tasks.cores())) {
    tasks.begin_share(share++);
    for (int first = mine.begin; first < mine.end(); first += at_once)
      add(Span{first, at_once}.clipped(mine.end()).scaled(kWeightGroup).clipped(weight_rows), all_of_x);
  }
}

}  // namespace vdcores
