#pragma once

namespace vdcores {

/// How a wide product is cut into tasks. A narrow one needs no such choice: each core takes an equal run of
/// the weight's rows.
struct WideTiling {
  int block_rows = 0;  // of x
  int row_blocks = 0;
  int parts = 0;   // of k
  int height = 0;  // of a tile, in weight rows
  int tiles = 0;
  bool adds_in_tiles = false;  // each tile's task takes its addend

  // A second operator finishes a product that cannot store its results as they are.
  bool is_finished_apart = false;
  int finish_rows = 0;  // of a task
  int finish_col_blocks = 0;
  int finish_chunk_tiles = 0;

  /// Of the squares with which the product can begin an RMS norm of its results; 0 if it cannot.
  int square_cols() const { return adds_in_tiles ? 1 : is_finished_apart ? 2 * finish_col_blocks : 0; }
};

}  // namespace vdcores
