#pragma once

#include "isa/ports.h"
#include "ops/simd/kernels.h"

namespace vdcores::cpu {

/// x times the transpose of some weight rows, with SIMD. The results last until this thread's next product.
class Product {
 public:
  struct Weights {
    Tile<bf16> tiles;
    WeightFormat format = WeightFormat::kBf16;
    Tile<bf16> factors;  // the last units of each, if the format has any
  };

  /// With `kMany`, even a few rows are summed as many are, so that their bits do not depend on their number.
  enum class Rows : uint8_t { kAsGiven, kMany };

  /// Multiplies x by `gain` first, unless that is empty.
  Product(const Weights& weights, const Tile<bf16>& x, const Tile<bf16>& gain,
          const simd::Kernels& kernels = simd::fastest_kernels(), Rows rows = Rows::kAsGiven);

  template <class Core, class Chunks>
  Product(Core& /*core*/, Chunks& weights, Chunks& x, const Tile<bf16>& gain = {})
      : Product({weights.whole()}, x.whole(), gain) {}

  /// The weight rows, to the end of their last tile.
  int cols() const { return pitch_; }
  /// Row `row` of x times weight rows `col` and `col + 1`.
  Pair pair(int row, int col) const { return load_pair(sums_ + (row * pitch_ + col)); }
  /// The sum of the squares of a row of x, if there was a gain.
  float squares(int row) const { return squares_[row]; }

 private:
  const float* sums_;
  const float* squares_;
  int pitch_;
};

}  // namespace vdcores::cpu
