#pragma once

#include "isa/ports.h"
#include "ops/recurrent/shape.h"

namespace vdcores::delta {

#if VD_HOST
/// A head's matrix on the CPU, where a block has it with a row for each key column.
class CpuMatrix {
 public:
  explicit CpuMatrix(const Shape& shape) : shape_(shape) {}

  /// Calls `first(row, col)` for every eighth column of each row, and then `second(row, col, sum)` with the
  /// sum of what the first returned for that row.
  template <class First, class Second>
  static void each_octet(int rows, int /*turn*/, First first, Second second) {
    for (int row = 0; row < rows; ++row) {
      float sum = 0;
      for (int col = 0; col < kDim; col += Octet::kSize) sum += first(row, col);
      for (int col = 0; col < kDim; col += Octet::kSize) second(row, col, sum);
    }
  }

  template <class Chunks>
  void load(Chunks& block) {
    for (int chunk = 0; chunk < shape_.matrix_chunks(); ++chunk)
      std::memcpy(matrix_[chunk * kChunkKeys], block.next().data, kChunkFloats * sizeof(float));
  }

  void store(const Writer& to, int block) const { to.put_run(block, 0, matrix_[0], shape_.matrix_floats()); }

  void step(StagedRow& row) {
    const float decay = exponential(row.gates.log_decay), key_factor = row.factors[kKey];
    float change[kDim] = {}, out[kDim] = {};
    for (int i = 0; i < shape_.key_dim; ++i) {
      const float key = row.parts[kKey][i];
      for (int col = 0; col < kDim; ++col) change[col] += key * matrix_[i][col];
    }
    for (int col = 0; col < kDim; ++col)
      change[col] = (row.parts[kValue][col] - decay * key_factor * change[col]) * row.gates.beta * key_factor;
    for (int i = 0; i < shape_.key_dim; ++i) {
      const float key = row.parts[kKey][i], query = row.parts[kQuery][i];
      for (int col = 0; col < kDim; ++col) {
        matrix_[i][col] = decay * matrix_[i][col] + key * change[col];
        out[col] += query * matrix_[i][col];
      }
    }
    for (int col = 0; col < kDim; ++col) row.out[col] = out[col] * row.factors[kQuery];
  }

 private:
  const Shape& shape_;
  float matrix_[kDim][kDim];
};
#else
class CpuMatrix;
#endif

}  // namespace vdcores::delta
