// The order of sums in a deterministic product, which is the same for any number of rows:
//
//   1. x is multiplied by the norm's gain, and rounded.
//   2. k is cut into parts by the weight's shape alone. Each is summed as a wide product does it.
//   3. Each part is scaled by the norm's factor, and perhaps rounded. Then they are added in turn.
//
// A narrow product does all that in one task. A wide one has `BeginNorm` before it, and `FinishProduct`
// after.
#pragma once

#include "ops/linear/cpu_product.h"
#include "ops/linear/linear.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores {

/// Parts are multiples of a chunk of this many columns. A row's squares are summed for each chunk first.
constexpr int kOrderedCols = 512;

/// What a narrow product has left of its parts.
struct OrderedSums {
  float* sums;           // [part][row][pitch]
  float* chunk_squares;  // [chunk][row]
  int rows, pitch, parts, chunks;
  bool rounds;

  /// Row `row` of x times weight rows `col` and `col + 1`, and times `scale`.
  VD_DEVICE Pair pair(int row, int col, float scale) const {
    Pair total{0, 0};
    for (int part = 0; part < parts; ++part) {
      const Pair sum = load_pair(sums + ((part * rows + row) * pitch + col));
      const Pair scaled{unfused_product(sum.first, scale), unfused_product(sum.second, scale)};
      total = total + (rounds ? unpack_pair(pack_pair(scaled.first, scaled.second)) : scaled);
    }
    return total;
  }

  /// The sum of the squares of a row of x, if there was a gain.
  VD_DEVICE float squares(int row) const {
    float total = 0;
    for (int chunk = 0; chunk < chunks; ++chunk) total += chunk_squares[chunk * rows + row];
    return total;
  }

 private:
  /// Fused with a sum, it would round differently.
  VD_DEVICE static float unfused_product(float a, float b) {
#if VD_HOST
    const volatile float product = a * b;
    return product;
#else
    return __fmul_rn(a, b);
#endif
  }
};

namespace cpu {

/// Of the chunk of a row that begins at column `first`.
float chunk_squares(const Tile<bf16>& x, int row, int first);

/// The results last until this thread's next such product.
OrderedSums multiply_in_order(const Product::Weights& weights, const Tile<bf16>& x, const Tile<bf16>& gain,
                              int part_cols, bool rounds);

}  // namespace cpu

namespace gpu {

template <int Rows, int Apart>
VD_DEVICE float squares_of_octets(const bf16* row, int first, int cols) {
  if constexpr (Apart * Octet::kSize == kOrderedCols) {
    return first * Octet::kSize < cols ? sum_of_squares(load_octet(row + first * Octet::kSize * Rows)) : 0;
  } else {
    return squares_of_octets<Rows, 2 * Apart>(row, first, cols) +
           squares_of_octets<Rows, 2 * Apart>(row, first + Apart, cols);
  }
}

/// Of row `lane % Rows` of a chunk, which has `cols` columns unless it is whole. The upper half of the octets
/// is added to the lower until one is left, so `Rows` changes no bit.
template <int Rows>
VD_DEVICE float chunk_squares(const bf16* x, int cols) {
  const int lane = lane_index();
  float sum =
      squares_of_octets<Rows, ptx::kWarpSize / Rows>(x + lane % Rows * Octet::kSize, lane / Rows, cols);
  VD_UNROLL
  for (int mask = ptx::kWarpSize / 2; mask >= Rows; mask /= 2) sum += shuffle_xor(sum, mask);
  return sum;
}

}  // namespace gpu

/// Writes x times the gain, and the sum of each row's squares, as `WideProduct` takes them.
struct BeginNorm {
  static constexpr auto kName = "begin_norm";
  struct Args {};

  VD_SHARED static int scratch_bytes(int cols) {
    return 2 * ceil_div(cols, kOrderedCols) * int{sizeof(float)};
  }

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Stream<bf16, Core> x, Held<bf16> gain, Sink gained,
                      Sink squares) {
    const int chunks = ceil_div(gain.cols, kOrderedCols);
    while (x.has_next()) {
      const Tile<bf16> row = x.next();
      float* sums = core.template scratch<float>() + row.first_row % 2 * chunks;  // the last are still read
      core.each_team(chunks, [&](auto& team, int chunk) {
        const int first = chunk * kOrderedCols;
        if constexpr (Core::kIsGpu) {
          const float sum = gpu::chunk_squares<1>(row.at(0, first), row.cols - first);
          if (team.leads()) sums[chunk] = sum;
        } else {
          sums[chunk] = cpu::chunk_squares(row, 0, first);
        }
      });
      gained.fill_by_octets(core, row.region(), [&](int /*row*/, int col) {
        return zip(row.octet(0, col), gain.octet(0, col), [](Pair a, Pair b) { return a * b; });
      });
      core.sync();
      const OrderedSums of_row{.chunk_squares = sums, .rows = 1, .chunks = chunks};
      if (core.leads()) squares.put_pair(row.first_row, 0, {of_row.squares(0), 0});
    }
  }
};

}  // namespace vdcores
