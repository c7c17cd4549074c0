// The CPU's form of `GpuUp`.
#pragma once

#include "ops/linear/cpu_product.h"
#include "ops/linear/epilogue.h"
#include "ops/lora/records.h"

namespace vdcores::lora {

template <int Rows>
class CpuUp;

#if VD_HOST

template <int Rows>
class CpuUp {
  static constexpr int kUnitCols = kUnitBytes / sizeof(bf16);

 public:
  CpuUp(const PartMap& parts, Span cols, const Tile<float>& base) : parts_(parts), cols_(cols), base_(base) {}

  template <class Coefficients>
  void add(const Tile<bf16>& chunk, Span tiles, const Coefficients& coefficients) {
    for (int tile = 0; tile < tiles.size; ++tile)
      for (int row = 0; row < Rows; ++row) {
        if (!coefficients.uses(tiles.begin + tile, row)) continue;
        for (int col = 0; col < cols_.size; col += kUnitCols)
          add_unit(coefficients.of(tiles.begin + tile, parts_.part_of(cols_.begin + col), row),
                   chunk.at(tile * kRankTile, col), &sums_[row][col]);
      }
  }

  template <class Gated>
  void finish(bool gate, Gated gated, const Sink& y, int y_col) const {
    const Sink::Open open(y);
    for (int row = 0; row < base_.rows; ++row) {
      const auto product = [&](int at) { return base_.pair(row, at) + load_pair(&sums_[row][at]); };
      for (int col = 0; col < (gate ? cols_.size / 2 : cols_.size); col += 2) {
        const Pair values = result_pair(product, gate, gated, col);
        open.write([&](const Writer& to) { to.put_pair(row, y_col + col, values); });
      }
    }
  }

 private:
  static void add_unit(const bf16* coefficients, const bf16* factors, float* sums) {
    for (int rank = 0; rank < kRankTile; ++rank, factors += kUnitCols)
      for (int col = 0; col < kUnitCols; ++col) sums[col] += coefficients[rank] * factors[col];
  }

  PartMap parts_;
  Span cols_;
  Tile<float> base_;
  alignas(Pair) float sums_[Rows][kUpChunkCols] = {};
};

#endif

}  // namespace vdcores::lora
