// A narrow product in the order of ordered.h. A part is one chain of MMAs, which give the bits that `wgmma`
// does. So a warp takes a tile and a part, and goes through them alone.
#pragma once

#include "ops/linear/narrow_sums.h"
#include "ops/linear/ordered.h"

namespace vdcores::gpu {

/// A task has up to this many chains, and up to a tile for each warp.
constexpr int kMostChains = 2 * kComputeWarps;

template <int Rows, class Format = formats::Bf16>
class OrderedProduct : public OrderedSums {
  using Weights = WarpWeights<8, Format>;
  static constexpr int kEights = greater(Rows / 8, 1);
  static constexpr int kPadding = 4;  // against bank conflicts
  using Sums = float[kEights][4];

 public:
  /// Whether a whole chunk waits for x in registers, while its slot is refilled. That takes those of deep
  /// polls, which only a lone row can spare.
  static constexpr bool kHolds = Weights::kAreHeld && Rows == 1;

  VD_SHARED static int scratch_bytes(int tiles, int parts, int cols) {
    return (parts * (tiles * kWeightGroup + kPadding) + ceil_div(cols, kOrderedCols)) * Rows *
           int{sizeof(float)};
  }

  VD_DEVICE OrderedProduct(Core& core, Core::Stream<bf16>& weights, Core::Stream<bf16>& x,
                           const Held<bf16>& gain, const Tile<bf16>& factors, int part_cols,
                           bool rounds_parts)
      : cols_(x.cols()), lane_(lane_index()) {
    const int tiles = ceil_div(weights.rows(), formats::Tiling<Format>::kStoredRows);
    rows = Rows, pitch = tiles * kWeightGroup + kPadding, rounds = rounds_parts;
    parts = ceil_div(cols_, part_cols), chunks = gain ? ceil_div(cols_, kOrderedCols) : 0;
    sums = core.scratch<float>(), chunk_squares = sums + parts * Rows * pitch;

    WalkedColumns<Rows> x_columns(x);
    const bf16* gains = gain ? gain.values() : nullptr;
    auto dealt = weights.deal_freely();
    VD_NO_UNROLL
    for (int chain = Core::uniform_warp(), passed = 0; chain < parts * tiles; chain += kComputeWarps) {
      const int part = chain / tiles, tile = chain - part * tiles;
      const int end = lesser(cols_, (part + 1) * part_cols);
      int squares_in = gain ? tile : -1;  // chunks; the tiles take turns
      Sums mine = {};
      VD_NO_UNROLL
      for (int col = part * part_cols; col < end; col += kOrderedCols) {
        const int chunk = static_cast<int>(static_cast<unsigned>(col) / kOrderedCols);
        dealt.skip(chunk * tiles + tile - passed);
        passed = chunk * tiles + tile;
        // A warp that waits for a slot must not keep x from the one that holds that slot, so x mostly comes
        // first.
        const bool is_held = kHolds && col + kOrderedCols <= cols_;
        if (!is_held || (parts > 1 && passed >= weights.slots())) x_columns.from(col);
        const bf16* x_now = nullptr;
        if (is_held) {
          const bf16* landed = dealt.front();
          Weights halves[] = {{landed, 0, kOrderedCols}, {landed, kWarpCols, kOrderedCols}};
          VD_UNROLL
          for (Weights& half : halves) half.template load<true>(lane_);
          dealt.release(kComputeWarps);
          x_now = x_columns.from(col);
          gains != nullptr ? add_held(mine, halves, x_now, true, gains, col)
                           : add_held(mine, halves, x_now, false, gains, col);
        } else {
          x_now = x_columns.from(col);
          add_chunk(mine, dealt.front(), x_now, gains, col);
          dealt.release(kComputeWarps);
        }
        if (squares_in-- != 0) continue;
        store_chunk_squares(x_now, Rows, cols_ - col, chunk_squares + chunk * Rows);
        squares_in = tiles - 1;
      }
      store(mine, sums + (part * Rows * pitch + tile * kWeightGroup),
            factors.data + tile * formats::kTileUnitBytes);
    }
    x.make_way();
    core.sync();
  }

 private:
  VD_DEVICE void add_held(Sums& chain, Weights (&halves)[2], const bf16* x, bool is_normed, const bf16* gains,
                          int col) const {
    VD_UNROLL
    for (int first = 0; first < kOrderedCols; first += formats::kBlockCols)
      add_block<true>(chain, halves[first / kWarpCols], first % kWarpCols / formats::kBlockCols, x, is_normed,
                      gains, col, first);
  }

  VD_DEVICE void add_chunk(Sums& chain, const bf16* chunk, const bf16* x, const bf16* gains, int col) const {
    const int cols = cols_ - col;
    if (kHolds || cols < kOrderedCols) [[unlikely]] {
      VD_NO_UNROLL
      for (int first = 0; first < cols; first += formats::kBlockCols)
        load_and_add<false>(chain, chunk, x, gains != nullptr, gains, col, first);
      return;
    }
    const auto add_all = [&](bool is_normed) {
      VD_UNROLL
      for (int first = 0; first < kOrderedCols; first += formats::kBlockCols)
        load_and_add<true>(chain, chunk, x, is_normed, gains, col, first);
    };
    gains != nullptr ? add_all(true) : add_all(false);
  }

  template <bool Whole>
  VD_DEVICE void load_and_add(Sums& chain, const bf16* chunk, const bf16* x, bool is_normed,
                              const bf16* gains, int col, int first) const {
    Weights weights(chunk, first, cols_ - col);
    weights.template load<Whole>(lane_, {0, 1});
    add_block<Whole>(chain, weights, 0, x, is_normed, gains, col, first);
  }

  /// A loaded `block` of the weights, which lies from column `first` of the chunk that begins at `col`.
  template <bool Whole>
  VD_DEVICE void add_block(Sums& chain, Weights& weights, int block, const bf16* x, bool is_normed,
                           const bf16* gains, int col, int first) const {
    constexpr int kUnits = formats::kBlockCols / kUnitCols;
    const int lane = lane_, cols = cols_ - col, own_col = lane / 8 * kUnitCols;
    const bf16* my_gains = gains + opaque(col + own_col);
    const bf16* my_x = x + opaque(own_col * Rows + lane % lesser(Rows, 8) * kUnitCols);
    weights.template unpack_rounded<Whole>(lane, block);
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 4) {
      const int at = first + unit * kUnitCols;
      if (!Whole && at >= cols) break;
      const int kept = Whole ? at : lesser(at, cols - kUnitCols - own_col);
      const ptx::Quad gain = is_normed ? ptx::load_matrices(my_gains + kept) : ptx::Quad{};
      VD_UNROLL
      for (int eight = 0; eight < kEights; ++eight) {
        ptx::Quad b = ptx::load_matrices(my_x + (kept * Rows + 8 * eight * kUnitCols));
        if (is_normed) b = times(b, gain);
        ptx::multiply_add(chain[eight], weights.operand(0, block * kUnits + unit), b.x, b.y);
        if (Whole || at + 2 * kUnitCols < cols)
          ptx::multiply_add(chain[eight], weights.operand(0, block * kUnits + unit + 2), b.z, b.w);
      }
    }
  }

  VD_DEVICE void store(const Sums& mine, float* to, const std::byte* factors) const {
    VD_UNROLL
    for (int i = 0; i < 4 * kEights; ++i) {
      const int row = i / 4 * 8 + lane_ % 4 * 2 + i % 2, weight_row = i % 4 / 2 * 8 + lane_ / 4;
      const float factor = Format::kHasRowFactor ? formats::row_factor(factors, weight_row) : 1;
      if (row < Rows) to[row * pitch + weight_row] = mine[i / 4][i % 4] * factor;
    }
  }

  int cols_, lane_;
};

}  // namespace vdcores::gpu
