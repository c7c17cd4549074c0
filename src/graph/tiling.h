#pragma once

namespace vdcores {

/// How a wide product is cut into tasks. A narrow one needs no such choice: each core takes an equal run of
/// the weight's rows.
struct WideTiling {
  int row_blocks = 0;  // of x
  int parts = 0;       // of k
  int height = 0;      // of a tile, in weight rows
  int tiles = 0;

  // A second operator finishes a product that cannot store its results as they are.
  bool is_finished_apart = false;
  int finish_rows = 0;  // of a task
  int finish_col_blocks = 0;
  int finish_chunk_tiles = 0;
};

}  // namespace vdcores
