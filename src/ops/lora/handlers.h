// `lora_down` multiplies rows by their adapters' A. `lora_up` multiplies that by B, adds the base
// product and applies the gate.
#pragma once

#include "ops/lora/products_cpu.h"
#include "ops/lora/products_gpu.h"

namespace vdcores {
namespace lora {

template <class Core, int Rows>
using Down = std::conditional_t<Core::kIsGpu, GpuDown<Rows>, CpuDown<Rows>>;

struct UpArgs {
  PartMap map;
  int first_col;  // of the task within the product
  uint8_t parts;
  bool gate;
  // Of a narrow program.
  uint16_t slices;
  float eps;
  float inverse_cols;  // 0 without a norm
};

/// Goes along `cols` columns. `coefficients` has `rows(tile)`, a bit for each row that uses a tile, and
/// `of(tile, part, row)`, the 16 values by which the row multiplies it. `base_at(col)` is the base
/// product from that column on.
template <int Rows, class Core, class Coefficients, class BaseAt>
VD_DEVICE void multiply_up(const UpArgs& args, Stream<bf16, Core>& matrices, int tiles,
                           const Coefficients& coefficients, int cols, BaseAt base_at, const Sink& y) {
  using Up = std::conditional_t<Core::kIsGpu, GpuUp<Rows>, CpuUp<Rows>>;
  matrices.next_run();
  VD_NO_UNROLL
  for (int col = 0; col < cols; col += kUpChunkCols) {
    Up sums(args.map, {args.first_col + col, lesser(kUpChunkCols, cols - col)});
    VD_NO_UNROLL
    for (int tile = 0; tile < tiles;) {
      const Tile<bf16> chunk = matrices.next();
      sums.add(chunk, tile, coefficients);
      tile += chunk.rows / kRankTile;
    }
    sums.finish(base_at(col), args.gate, y, args.gate ? col / 2 : col);
  }
}

}  // namespace lora

/// One slice of k of one `RowFactor`, or zeros if the step has none for this task.
struct NarrowLoraDown {
  static constexpr auto kName = "lora_down";
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Records<lora::RowFactor> factor,
                      Stream<bf16, Core> matrix, Stream<bf16, Core> x, Held<bf16> gain, Sink partial) {
    if (factor.size == 0) return partial.fill(core, [](int /*row*/, int /*col*/) { return Pair{0, 0}; });
    matrix.next_run();
    const lora::Down<Core, 1> product(core, matrix, x, factor[0].row, gain ? gain.values() : nullptr);
    partial.fill(core, [&](int /*row*/, int col) {
      if (col < lora::kRankTile) return product.pair(0, col);
      return Pair{col == lora::kRankTile ? product.squares() : 0, 0};
    });
  }
};

/// Each of its tiles is used by one row.
struct NarrowLoraUp {
  static constexpr auto kName = "lora_up";
  using Args = lora::UpArgs;

  /// In scratch, one for each tile.
  struct Coefficients {
    bf16 values[lora::kMostParts][lora::kRankTile];
    int32_t rows;
  };
  struct Staged {
    const Coefficients* tiles;

    VD_DEVICE int rows(int tile) const { return tiles[tile].rows; }
    VD_DEVICE const bf16* of(int tile, int part, int /*row*/) const { return tiles[tile].values[part]; }
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<lora::TileUse> uses, Stream<bf16, Core> matrices,
                      Held<bf16> partials, Held<float> base, Sink y) {
    constexpr int kPairs = lora::kRankTile / 2;
    auto* staged = core.template scratch<Coefficients>();
    const int parts = args.parts, slices = args.slices;
    core.each(uses.size, parts * kPairs, [&](int tile, int pair) {
      const int part = pair / kPairs, rank = pair % kPairs * 2, rows = uses[tile].rows;
      const bf16* partial = partials.values() + (tile * parts + part) * slices * lora::kPartialCols;
      Pair sum{0, 0};
      float squares = 0;
      for (int slice = 0; slice < slices; ++slice, partial += lora::kPartialCols) {
        sum = sum + load_pair(partial + rank);
        squares += partial[lora::kRankTile];
      }
      if (args.inverse_cols > 0) sum = sum * inverse_sqrt(squares * args.inverse_cols + args.eps);
      store_pair(&staged[tile].values[part][rank], sum.first, sum.second);
      if (pair == 0) staged[tile].rows = rows;
    });
    core.sync();
    const auto base_at = [&](int col) {
      Tile<float> rest = base;
      rest.data = reinterpret_cast<const std::byte*>(base.at(0, col));
      return rest;
    };
    lora::multiply_up<kNarrowRows, Core>(args, matrices, uses.size, Staged{staged}, base.cols, base_at, y);
  }
};

/// Some `BlockFactor`s, each along all of k.
struct WideLoraDown {
  static constexpr auto kName = "lora_down_blocks";
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Records<lora::BlockFactor> factors,
                      Stream<bf16, Core> matrix, Stream<bf16, Core> x, Sink reduced) {
    VD_NO_UNROLL
    for (const lora::BlockFactor& factor : factors) {
      matrix.next_run();
      x.next_run();
      const lora::Down<Core, lora::kBlockRows> product(core, matrix, x, 0, nullptr);
      core.each(lora::kBlockRows * lora::kRankTile / 2, [&](int pair) {
        const int row = pair / (lora::kRankTile / 2), rank = pair % (lora::kRankTile / 2) * 2;
        if ((factor.rows >> row & 1) != 0)
          reduced.put_pair(factor.block.first * lora::kBlockRows + row, factor.col + rank,
                           product.pair(row, rank));
      });
      core.sync();
    }
  }
};

/// One block of rows. `reduced` has the ranks of each part, side by side.
struct WideLoraUp {
  static constexpr auto kName = "lora_up_block";
  using Args = lora::UpArgs;

  struct Coefficients {
    const lora::TileUse* uses;
    Tile<bf16> reduced;
    int part_cols;

    VD_DEVICE int rows(int tile) const { return uses[tile].rows; }
    VD_DEVICE const bf16* of(int tile, int part, int row) const {
      return reduced.at(row, part * part_cols + uses[tile].rank);
    }
  };

  template <class Core>
  VD_HANDLER void run(Core& /*core*/, const Args& args, Records<lora::TileUse> uses,
                      Stream<bf16, Core> matrices, Held<bf16> reduced, Stream<float, Core> base, Sink y) {
    const Coefficients coefficients{uses.data, reduced, reduced.cols / args.parts};
    lora::multiply_up<lora::kBlockRows, Core>(
        args, matrices, uses.size, coefficients, base.cols(), [&](int /*col*/) { return base.next(); }, y);
  }
};

}  // namespace vdcores
