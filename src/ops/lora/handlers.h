// `lora_down` multiplies rows by their adapters' A. `lora_up` multiplies that by B, adds the base
// product and applies the gate.
#pragma once

#include "ops/linear/narrow_gpu.h"
#include "ops/lora/products_cpu.h"
#include "ops/lora/products_gpu.h"

namespace vdcores {
namespace lora {

struct UpArgs {
  PartMap map;
  int first_col;  // of the task within the product
  uint8_t parts;
  bool gate;
  uint8_t chunk_shift;  // a chunk has `1 << chunk_shift` tiles
};

/// Goes along `cols` columns of so many `tiles`. `coefficients()` has `uses(tile, row)`, and
/// `of(tile, part, row)`, the 16 values by which the row multiplies the tile; it is called as late as can be.
/// `base_at(col)` is the base product from that column on.
template <int Rows, class Core, bool Gelu, class Coefficients, class BaseAt>
VD_DEVICE void multiply_up(const UpArgs& args, Stream<bf16, Core>& matrices, int tiles,
                           Coefficients coefficients, int cols, BaseAt base_at, const Sink& y) {
  using Up = std::conditional_t<Core::kIsGpu, GpuUp<Rows>, CpuUp<Rows>>;
  const int chunk_tiles = 1 << args.chunk_shift;
  matrices.next_run(((tiles + chunk_tiles - 1) >> args.chunk_shift) * ceil_div(cols, kUpChunkCols));
  if constexpr (Core::kIsGpu) matrices.release_without_fences();
  VD_NO_UNROLL
  for (int col = 0; col < cols; col += kUpChunkCols) {
    Up sums(args.map, {args.first_col + col, lesser(kUpChunkCols, cols - col)}, base_at(col));
    VD_NO_UNROLL
    for (int tile = 0; tile < tiles;) {
      const Tile<bf16> chunk = matrices.next();
      const int count = Core::kIsGpu ? lesser(chunk_tiles, tiles - tile) : chunk.rows / kRankTile;
      sums.add(chunk, {tile, count}, coefficients());
      tile += count;
    }
    sums.finish(args.gate, Gating<Gelu>{}, y, args.gate ? col / 2 : col);
  }
}

}  // namespace lora

/// A narrow product whose weight tiles are factors, and which keeps one row of each.
template <int Rows>
struct NarrowLoraDown {
  static constexpr auto kName = "lora_down";
  static constexpr int kVariant = Rows;
  struct Args {
    float eps;
    float inverse_cols;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<int32_t> rows, Stream<bf16, Core> factors,
                      Stream<bf16, Core> x, Held<bf16> gain, Sink reduced) {
    const auto normed = [&](const auto& product, int row, int col) {
      const float norm = rms_factor(product.squares(row), args.inverse_cols, args.eps);
      return product.pair(row, col) * (gain ? norm : 1);
    };
    if constexpr (Core::kIsGpu) {
      const int col = 2 * ptx::thread_index();
      const bool has_pair = col < reduced.cols();
      const int row = has_pair ? rows[col / lora::kRankTile] : 0;
      const Target aim = reduced.aim(0, col);
      const gpu::NarrowProduct<Rows> product(core, factors, x, gain);
      if (has_pair) reduced.put_pair(aim, 0, col, normed(product, row, col));
    } else {
      for (int factor = 0; factor < rows.size; ++factor) {
        const cpu::Product product({factors.whole(factor)}, x.whole().row(rows[factor]), gain);
        for (int rank = 0; rank < lora::kRankTile; rank += 2)
          reduced.put_pair(0, factor * lora::kRankTile + rank, normed(product, 0, rank));
      }
    }
  }
};

/// Each of its tiles is used by one row. `reduced` is a single chunk, so that the task can begin without it.
template <bool Gelu = false>
struct NarrowLoraUp {
  static constexpr auto kName = Gelu ? "lora_up_gelu" : "lora_up";
  using Args = lora::UpArgs;

  template <class TilesOf>
  struct Coefficients {
    TilesOf tiles_of;
    const bf16* reduced;
    int parts;

    VD_DEVICE bool uses(int tile, int row) const {
      const Span tiles = tiles_of(row);
      return static_cast<unsigned>(tile - tiles.begin) < static_cast<unsigned>(tiles.size);
    }
    VD_DEVICE const bf16* of(int tile, int part, int /*row*/) const {
      return reduced + part * lora::kRankTile + tile * (parts * lora::kRankTile);
    }
  };

  template <class Core>
  VD_HANDLER void run(Core& /*core*/, const Args& args, Records<Span> tiles_by_row,
                      Stream<bf16, Core> matrices, PlainStream<Core, Flow::kSmall> reduced, Held<float> base,
                      Sink y) {
    // A lane of the GPU has one row, and asks for its tiles first: the table is seldom in L1.
    Span mine;
    if constexpr (Core::kIsGpu) mine = tiles_by_row[lora::GpuUp<kNarrowRows>::first_row()];
    const auto tiles_of = [&](int row) { return Core::kIsGpu ? mine : tiles_by_row[row]; };
    const bf16* values = nullptr;
    const auto coefficients = [&] {
      if (reduced.has_next()) values = reinterpret_cast<const bf16*>(reduced.next().data);
      return Coefficients<decltype(tiles_of)>{tiles_of, values, args.parts};
    };
    const auto base_at = [&](int col) {
      return Tile<float>{reinterpret_cast<const std::byte*>(base.values() + col), base.rows, base.cols - col,
                         base.pitch};
    };
    lora::multiply_up<kNarrowRows, Core, Gelu>(args, matrices, tiles_by_row[kNarrowRows].size, coefficients,
                                               base.cols, base_at, y);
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
      const std::conditional_t<Core::kIsGpu, lora::GpuDown, cpu::Product> product(core, matrix, x);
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
template <bool Gelu = false>
struct WideLoraUp {
  static constexpr auto kName = Gelu ? "lora_up_block_gelu" : "lora_up_block";
  using Args = lora::UpArgs;

  struct Coefficients {
    const lora::TileUse* tiles;
    Tile<bf16> reduced;
    int part_cols;

    VD_DEVICE bool uses(int tile, int row) const { return (tiles[tile].rows >> row & 1) != 0; }
    VD_DEVICE const bf16* of(int tile, int part, int row) const {
      return reduced.at(row, part * part_cols + tiles[tile].rank);
    }
  };

  template <class Core>
  VD_HANDLER void run(Core& /*core*/, const Args& args, Records<lora::TileUse> uses,
                      Stream<bf16, Core> matrices, Held<bf16> reduced, Stream<float, Core> base, Sink y) {
    const auto coefficients = [&] { return Coefficients{uses.data, reduced, reduced.cols / args.parts}; };
    lora::multiply_up<lora::kBlockRows, Core, Gelu>(
        args, matrices, uses.size, coefficients, base.cols(), [&](int /*col*/) { return base.next(); }, y);
  }
};

}  // namespace vdcores
