// A wide product on tensor cores. Each warp takes a group of 16 weight rows through its registers, and so has
// a gate's rows and their partners. The tensor cores read x where it lies.
#pragma once

#include "ops/linear/wide_loops.h"

namespace vdcores::gpu {

constexpr int kWideTileRows = kComputeWarps * kWeightGroup;

/// An addend comes in this many chunks, each one group of rows.
constexpr int kAddendChunks = 4;

/// The factor of each row's RMS norm, from the even columns of `squares`. All threads share in that.
template <int Rows>
VD_DEVICE void find_norms(const Tile<float>& squares, float inverse_cols, float eps, float (&norms)[Rows]) {
  constexpr unsigned kLanes = kComputeThreads / Rows, kAtOnce = 4;
  const unsigned thread = ptx::thread_index(), row = thread / kLanes, cols = squares.cols;
  const float* mine =
      reinterpret_cast<const float*>(squares.data) + 4 * lesser<unsigned>(row, squares.rows - 1);
  float sum = 0;
  VD_NO_UNROLL
  for (unsigned first = 0; first < cols; first += 2 * kAtOnce * kLanes) {
    VD_UNROLL
    for (unsigned i = 0; i < kAtOnce; ++i)
      if (const unsigned col = first + 2 * (i * kLanes + thread % kLanes); col < cols)
        sum += mine[col / 4 * 4 * Rows + col % 4];
  }
  sum = combine_lanes<1, kLanes>(sum, Plus{});
  if (thread % kLanes == 0) norms[row] = rms_factor(sum, inverse_cols, eps);
  Core::sync();
}

/// A thread's `sums_[block][2 * eight + t]` is for row `8 * block + 2 * (lane % 4) + t` of x, and row
/// `8 * eight + lane / 4` of its warp's group of weights.
template <int Rows>
class WideSums {
 public:
  /// Does the whole product.
  template <class Format>
  VD_DEVICE WideSums(Core::Stream<bf16>& weights, Core::Stream<bf16>& x, WideStaging& staging,
                     Format /*format*/) {
    WideLoops<Rows, Format>(weights, x).run(sums_, staging);
  }

  /// `factors` has the last units of each tile.
  VD_DEVICE void scale_weight_rows(const Tile<bf16>& factors) {
    const int tile = lesser(Core::warp(), (factors.rows - 1) >> factors.group_shift);
    VD_UNROLL
    for (int eight = 0; eight < 2; ++eight) {
      const float factor =
          formats::row_factor(factors.data + tile * formats::kTileUnitBytes, 8 * eight + lane_index() / 4);
      VD_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) sums_[i / 2][2 * eight + i % 2] *= factor;
    }
    ptx::warpgroup_fence(sums_);  // or the products are put off, and both forms of the sums kept
  }

  VD_DEVICE void add_to_weight_rows(const bf16* bias, int count = kWideTileRows) {
    combine_with_weight_rows(bias, count, Plus{});
  }

  /// Applies `f(sum, value)`, with `values` for the first `count` weight rows and zero for the others.
  template <class F>
  VD_DEVICE void combine_with_weight_rows(const bf16* values, int count, F f) {
    VD_UNROLL
    for (int eight = 0; eight < 2; ++eight) {
      const int col = Core::warp() * kWeightGroup + 8 * eight + lane_index() / 4;
      const float value = col < count ? float{values[col]} : 0;
      VD_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) {
        float& sum = sums_[i / 2][2 * eight + i % 2];
        sum = f(sum, value);
      }
    }
    ptx::warpgroup_fence(sums_);
  }

  /// Its chunks are `kWideTileRows` wide.
  VD_DEVICE void add(Core::Stream<float>& addend) {
    constexpr int kChunkBlocks = kBlocks / kAddendChunks, kUnitFloats = 4,
                  kColumnFloats = 8 * kChunkBlocks * kUnitFloats;
    const int lane = lane_index(), col = Core::warp() * kWeightGroup + lane / 4;
    const int mine = col / kUnitFloats * kColumnFloats + col % kUnitFloats + lane % 4 * 2 * kUnitFloats;
    VD_UNROLL
    for (int chunk = 0; chunk < kAddendChunks; ++chunk) {
      if (addend.empty()) break;
      const float* terms = addend.front() + mine;
      VD_UNROLL
      for (int i = 0; i < 4 * kChunkBlocks; ++i)
        sums_[chunk * kChunkBlocks + i / 4][i % 4] +=
            terms[(i / 4 * 8 + i % 2) * kUnitFloats + i % 4 / 2 * 2 * kColumnFloats];
      addend.pop();
    }
    addend.close();
  }

  /// For each row of x, the sum of the squares of those of this warp's results that are below `cols`.
  VD_DEVICE void sum_squares(float (&by_warp)[kComputeWarps][Rows], int cols) const {
    const int lane = lane_index(), warp = Core::warp(), col = warp * kWeightGroup + lane / 4;
    VD_UNROLL
    for (int block = 0; block < kBlocks; block += 4) {
      float rows[8];
      VD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float upper = col < cols ? sums_[block + i / 2][i % 2] : 0,
                    lower = col + 8 < cols ? sums_[block + i / 2][2 + i % 2] : 0;
        rows[i] = upper * upper + lower * lower;
      }
      // Eight lanes have parts of the same eight rows. In each round a lane hands half of its rows on.
      VD_UNROLL
      for (int half = 4; half > 0; half /= 2) {
        const bool keeps_last = (lane & 4 * half) != 0;
        VD_UNROLL
        for (int i = 0; i < half; ++i) {
          const float first = rows[i], last = rows[half + i];
          rows[i] = (keeps_last ? last : first) + shuffle_xor(keeps_last ? first : last, 4 * half);
        }
      }
      by_warp[warp][8 * (block + lane / 8) + lane % 4 * 2 + lane / 4 % 2] = rows[0];
    }
  }

  /// Multiplies the first `rows` rows of x by a factor each.
  VD_DEVICE void scale(const float* factors, int rows) {
    const float* mine = factors + lane_index() % 4 * 2;
    each_block<1>(rows, [&](int block) {
      const Pair factor = load_pair(mine + 8 * block);
      VD_UNROLL
      for (int i = 0; i < 4; ++i) sums_[block][i] *= i % 2 == 0 ? factor.first : factor.second;
    });
  }

  /// Halves the columns. An even block keeps its own results, and then those of the next block.
  template <class Gate>
  VD_DEVICE void gate(Gate gated, int rows = Rows) {
    each_block<2>(rows, [&](int block) {
      float (&even)[4] = sums_[block], (&odd)[4] = sums_[block + 1];
      even[0] = gated(even[0], even[2]), even[1] = gated(even[1], even[3]);
      even[2] = gated(odd[0], odd[2]), even[3] = gated(odd[1], odd[3]);
    });
  }

  template <class Output>
  VD_DEVICE void store(WideStaging& staging, bool is_gated, const Output& y) {
    y.write([&](const Writer& writer) {
      // What follows from the sums is made inside the loop over the stores, or it is hoisted and spilled.
      ptx::warpgroup_fence(sums_);
      if (!writer.takes_units(y.cols())) return store_pairs(is_gated, writer, y.rows(), y.cols());
      if (writer.is_bf16()) return store_octets(staging, is_gated, writer, y.rows(), y.cols());
      store_fours(staging, is_gated, writer, y.rows(), y.cols());
    });
  }

 private:
  static constexpr int kBlocks = Rows / 8;

  /// Every `Step`th block, as far as `rows` reach. The branches keep the assembler from starting on all
  /// blocks at once, for which it has too few registers.
  template <int Step, class F>
  VD_DEVICE static void each_block(int rows, F f) {
    constexpr int kBlocksAtOnce = 8;
    VD_UNROLL
    for (int block = 0; block < kBlocks; block += Step) {
      if (block > 0 && block % kBlocksAtOnce == 0 && 8 * block >= rows) break;
      f(block);
    }
  }

  /// For every `Step`th block, `turn(block)` leaves each lane a unit in `turned`. It is stored, if it is in
  /// the lane's first `rows` rows, while the next one is turned.
  template <int First, int Step, class Turn>
  VD_DEVICE static void store_units(const ptx::Quad* turned, const UnitWriter& to, int rows, Turn turn) {
    ptx::Quad unit{};
    VD_UNROLL
    for (int block = First; block < kBlocks + Step; block += Step) {
      const ptx::Quad before = unit;
      if (block < kBlocks) ptx::sync_warp(), turn(block), ptx::sync_warp(), unit = turned[lane_index()];
      if (const int row = 8 * (block - Step); row >= 0 && row < rows) to.put(row, 0, before);
    }
  }

  /// Four matrices of 8 by 8 at a time: two blocks' columns, or under a gate four blocks.
  VD_DEVICE void store_octets(WideStaging& staging, bool is_gated, const Writer& writer, int rows, int cols) {
    const int lane = lane_index(), warp = Core::warp();
    const int col = is_gated ? warp * kGateRun : warp * kWeightGroup + lane / 8 % 2 * 8;
    const int first_row = is_gated ? lane : lane / 16 * 8 + lane % 8,
              left = col < cols ? rows - first_row : 0;
    const UnitWriter to = writer.units_from(first_row, col);
    ptx::Quad* turned = staging.rows[warp];
    const auto turn = [&](const float (&a)[4], const float (&b)[4]) {
      ptx::store_matrices_transposed(turned, {pack_pair(a[0], a[1]), pack_pair(a[2], a[3]),
                                              pack_pair(b[0], b[1]), pack_pair(b[2], b[3])});
    };
    if (is_gated) {
      store_units<0, 4>(turned, to, left,
                        [&](int block) { turn(sums_[block], sums_[(block + 2) % kBlocks]); });
    } else {
      store_units<0, 2>(turned, to, left, [&](int block) { turn(sums_[block], sums_[block + 1]); });
    }
  }

  /// In fp32, a block at a time. Odd units have neighbouring rows swapped, which keeps lanes in different
  /// banks.
  VD_DEVICE void store_fours(WideStaging& staging, bool is_gated, const Writer& writer, int rows, int cols) {
    const int lane = lane_index(), warp = Core::warp(), unit = lane / 8;
    const int col = is_gated ? warp * kGateRun + unit % 2 * 4 : warp * kWeightGroup + unit * 4;
    const int first_row = (lane % 8 ^ unit % 2) + (is_gated ? unit / 2 * 8 : 0),
              left = col < cols ? rows - first_row : 0;
    const UnitWriter to = writer.units_from(first_row, col);
    ptx::Quad* turned = staging.rows[warp];
    const auto turn = [&](int block) {
      VD_UNROLL
      for (int i = 0; i < 4; ++i) {
        ptx::Quad* four = turned + (i / 2 * 16 + lane / 16 * 8 + lane % 4 * 2 + (i % 2 ^ lane / 16));
        reinterpret_cast<uint32_t*>(four)[lane / 4 % 4] = bit_cast<uint32_t>(sums_[block][i]);
      }
    };
    store_units<0, 2>(turned, to, left, turn);
    if (!is_gated) store_units<1, 2>(turned, to, left, turn);
  }

  /// Neighbouring weight rows lie in lanes four apart, which trade one value so that each has a pair.
  VD_DEVICE void store_pairs(bool is_gated, const Writer& writer, int rows, int cols) {
    ptx::warpgroup_fence(sums_);
    const int lane = lane_index(), is_odd = lane / 4 % 2, first_row = lane % 4 * 2 + is_odd;
    const int first_col = Core::warp() * (is_gated ? kGateRun : kWeightGroup) + lane / 8 * 2;
    // Unrolled, these stores and their branches would double the time that a kernel takes to compile.
    VD_NO_UNROLL
    for (int block = 0; 8 * block < rows; block += is_gated ? 2 : 1) {
      float four[4] = {};
      VD_UNROLL
      for (int i = 0; i < 4 * kBlocks; ++i) four[i % 4] = i / 4 == block ? sums_[i / 4][i % 4] : four[i % 4];
      VD_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float even_row = four[2 * half], odd_row = four[2 * half + 1];
        const float traded = shuffle_xor(is_odd != 0 ? even_row : odd_row, 4);
        const int row = first_row + 8 * (is_gated ? block + half : block),
                  col = first_col + (is_gated ? 0 : 8 * half);
        if (row < rows && col < cols)
          writer.put_pair(row, col, is_odd != 0 ? Pair{traded, odd_row} : Pair{even_row, traded});
      }
    }
  }

  float sums_[kBlocks][4] = {};
};

}  // namespace vdcores::gpu
