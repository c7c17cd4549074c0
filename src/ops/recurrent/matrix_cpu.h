#pragma once

#include "isa/ports.h"
#include "ops/recurrent/shape.h"

namespace vdcores::delta {

#if VD_HOST
/// A head's matrix on the CPU, where a block has it with a row for each key column.
class CpuMatrix {
 public:
  explicit CpuMatrix(const Shape& shape) : shape_(shape) {}

  /// Calls `f(part, col, rows)` for every other column of the query, the key and the value.
  template <class Runs, class F>
  static void each_column_pair(Runs& inputs, F f) {
    for (int part = 0; part < kConvolved; ++part) {
      inputs.next_run();
      const Tile<bf16> rows = inputs.next();
      for (int col = 0; col < kDim; col += 2) f(part, col, rows);
    }
  }

  template <class Chunks>
  void load(Chunks& block) {
    for (int chunk = 0; chunk < shape_.matrix_chunks(); ++chunk)
      std::memcpy(matrix_[chunk * kChunkKeys], block.next().data, kChunkFloats * sizeof(float));
  }

  void store(const Writer& to, int block) const { to.put_run(block, 0, matrix_[0], shape_.matrix_floats()); }

  void step(StagedRow& row) {
    const auto factor_of = [&](int part) {
      float squares = 0;
      for (const float value : row.parts[part]) squares += value * value;
      return length_factor(squares, part, shape_);
    };
    const float decay = exponential(row.gates.log_decay), key_factor = factor_of(kKey),
                query_factor = factor_of(kQuery);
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
    for (int col = 0; col < kDim; ++col) row.out[col] = out[col] * query_factor;
  }

 private:
  const Shape& shape_;
  float matrix_[kDim][kDim];
};
#else
class CpuMatrix;
#endif

}  // namespace vdcores::delta
