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
    const auto term = [&](const float* at) {
      const Pair sum = load_pair(at);
      const Pair scaled{unfused_product(sum.first, scale), unfused_product(sum.second, scale)};
      return rounds ? unpack_pair(pack_pair(scaled.first, scaled.second)) : scaled;
    };
    const float* first = sums + (row * pitch + col);
    Pair total = term(first);
    in_fours(first + rows * pitch, rows * pitch, parts - 1, [&](const float* at, bool counts) {
      const Pair next = total + term(at);
      total = counts ? next : total;
    });
    return total;
  }

  /// The sum of the squares of a row of x, if there was a gain.
  VD_DEVICE float squares(int row) const {
    float total = 0;
    in_fours(chunk_squares + row, rows, chunks,
             [&](const float* at, bool counts) { total += counts ? *at : 0; });
    return total;
  }

 private:
  /// Calls `f(at, counts)` for `count` places, and to fill up the last four. Those are then read together.
  template <class F>
  VD_DEVICE static void in_fours(const float* first, int apart, int count, F f) {
    VD_NO_UNROLL
    for (; count > 0; count -= 4, first += 4 * apart) {
      VD_UNROLL
      for (int i = 0; i < 4; ++i) f(first + (i < count ? i * apart : 0), i < count);
    }
  }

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

/// The diagonal of x times x holds the sums of squares: in one MMA's upper rows, and another's lower. Lane
/// `4 * row + row / 2` gets a row's. `mine` is where row `lane % 8` begins, and its units are `pitch` apart.
template <bool Whole>
VD_DEVICE float squares_of_eight(const bf16* mine, int pitch, int cols) {
  constexpr int kLoadCols = 4 * Octet::kSize, kChains = 2;
  const int lane = lane_index(), last_unit = cols / Octet::kSize - 1;
  float upper[kChains][4] = {}, lower[kChains][4] = {};
  VD_UNROLL
  for (int load = 0; load < kOrderedCols / kLoadCols; ++load) {
    if (!Whole && load * kLoadCols >= cols) break;
    const int unit = 4 * load + lane / 8;
    ptx::Quad b = ptx::load_matrices(mine + (Whole ? unit : lesser(unit, last_unit)) * pitch);
    if (!Whole && (load + 1) * kLoadCols > cols) b.z = b.w = 0;
    ptx::multiply_add(upper[load % kChains], b, b.x, b.z);
    ptx::multiply_add(lower[load % kChains], b, b.y, b.w);
  }
  const auto total = [&](int i) { return (upper[0][i] + lower[0][2 + i]) + (upper[1][i] + lower[1][2 + i]); };
  return lane / 4 % 2 == 0 ? total(0) : total(1);
}

/// A warp writes the sum for each row of a chunk, which is one group of `rows` and has `cols` columns or
/// more.
VD_DEVICE void store_chunk_squares(const bf16* x, int rows, int cols, float* to) {
  const int lane = lane_index(), pitch = rows * Octet::kSize;
  VD_NO_UNROLL
  for (int first = 0; first < rows; first += 8) {
    const bf16* mine = x + ((first + lane % 8) & (rows - 1)) * Octet::kSize;
    const float sum = cols >= kOrderedCols ? squares_of_eight<true>(mine, pitch, cols)
                                           : squares_of_eight<false>(mine, pitch, cols);
    if (lane % 4 == lane / 8 && lane / 4 < rows) to[first + lane / 4] = sum;
  }
}

}  // namespace gpu

/// Writes x times the gain, and the sum of each row's squares, as `WideProduct` takes them. A chunk is one
/// group of rows.
struct BeginNorm {
  static constexpr auto kName = "begin_norm";
  static constexpr int kMostRows = 32;  // in a task
  struct Args {};

  VD_SHARED static int scratch_bytes(int cols) {
    return kMostRows * ceil_div(cols, kOrderedCols) * int{sizeof(float)};
  }

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Stream<bf16, Core> x, Held<bf16> gain, Sink gained,
                      Sink squares) {
    const OrderedSums sums{.chunk_squares = core.template scratch<float>(),
                           .rows = kMostRows,
                           .chunks = ceil_div(gain.cols, kOrderedCols)};
    const Sink::Open open(gained);
    while (x.has_next()) {
      const Tile<bf16> tile = x.next();
      const int shift = tile.group_shift;
      // Neighbouring threads take neighbouring rows, which is how grouped tensors lie.
      core.each(tile.cols / Octet::kSize << shift, [&](int item) {
        const int row = item & ((1 << shift) - 1), col = (item >> shift) * Octet::kSize;
        if (row >= tile.rows) return;
        const Octet values = zip(tile.octet(row, col), gain.octet(0, tile.first_col + col),
                                 [](Pair a, Pair b) { return a * b; });
        open.write([&](const Writer& to) {
          to.put_octet(tile.first_row + row, tile.first_col + col, values, Octet::kSize);
        });
      });
      core.each_team(ceil_div(tile.cols, kOrderedCols), [&](auto& /*team*/, int chunk) {
        const int first = chunk * kOrderedCols;
        float* to = sums.chunk_squares + (tile.first_col + first) / kOrderedCols * kMostRows + tile.first_row;
        if constexpr (Core::kIsGpu) {
          gpu::store_chunk_squares(tile.at(0, first), 1 << shift, tile.cols - first, to);
        } else {
          for (int row = 0; row < tile.rows; ++row) to[row] = cpu::chunk_squares(tile, row, first);
        }
      });
    }
    core.sync();
    core.each(squares.rows(), [&](int row) { squares.put_pair(row, 0, {sums.squares(row), 0}); });
  }
};

}  // namespace vdcores
