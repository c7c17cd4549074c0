// The experts' products. Each task goes through the units that its core's table lists, with the inner loops
// of `linear`. Its held biases and row factors have `unit_tiles` tiles for each unit.
#pragma once

#include "ops/experts/gate.h"
#include "ops/experts/plan.h"
#include "ops/experts/tile_products.h"
#include "ops/linear/cpu_product.h"
#include "ops/linear/epilogue.h"
#include "ops/linear/wide_gpu.h"

namespace vdcores::experts {

struct ProductArgs {
  Gate gate;
  float eps, inverse_cols;
  int32_t list;
  WeightFormat format;
  uint8_t unit_tiles;
  bool is_gated;
  bool is_deterministic;

  VD_DEVICE Region region_of(const Unit& unit) const {
    const int tile_cols = is_gated ? kGateRun : kWeightGroup;
    return {{unit.first_row, unit.rows}, {unit.first_tile * tile_cols, unit.weights.count * tile_cols}};
  }
};

template <class Format>
constexpr auto kFormatDetail = formats::Tiling<Format>::kIsPlain ? "" : Format::kName;

/// The row factors from held tile `first` on.
VD_DEVICE Tile<bf16> factors_from(const Held<bf16>& factors, int first) {
  Tile<bf16> rest = factors;
  if (!factors) return rest;
  rest.data += first * formats::kTileUnitBytes;
  rest.rows -= first << factors.group_shift;
  return rest;
}

/// For blocks of up to eight rows. On the CPU it takes any.
template <int Rows, class Format = formats::Bf16>
struct NarrowExperts {
  static constexpr auto kName = "expert_linear";
  static constexpr int kVariant = Rows;
  static constexpr auto kDetail = kFormatDetail<Format>;
  using OnCpu = NarrowExperts<1>;
  using Args = ProductArgs;
  using Scratch = gpu::NarrowScratch<Rows>;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, LocalTable table, Streams<bf16, Core> weights,
                      Streams<bf16, Core> x, Held<bf16> gain, Held<bf16> bias, Held<bf16> factors, Sink y) {
    const Records<Unit> units = table.list<Unit>(args.list);
    const auto norm_of = [&](float squares) {
      return gain ? rms_factor(squares, args.inverse_cols, args.eps) : 1;
    };
    const auto biased = [&](Pair value, int held_row) {
      return bias ? value + load_pair(bias.values() + held_row) : value;
    };
    if constexpr (Core::kIsGpu) {
      TileProducts<Rows, Format> products(weights, x);
      Scratch& scratch = *core.template scratch<Scratch>();
      VD_NO_UNROLL
      for (int index = 0; index < units.size; ++index) {
        const Unit& unit = units[index];
        const int first_held = index * args.unit_tiles;
        products.multiply(unit.weights.count, gain, factors.data + first_held * formats::kTileUnitBytes,
                          scratch);
        ptx::sync_warp();
        // A lane has a pair from each half of its warp's tile.
        const int warp = Core::warp(), row = gpu::lane_index() / 4, pair = gpu::lane_index() % 4;
        if (warp < unit.weights.count && row < unit.rows) {
          const float norm = norm_of(scratch.squares[row][warp]);
          const int held_row = (first_held + warp) * kWeightGroup + 2 * pair, tile = unit.first_tile + warp;
          const Pair low = biased(scratch.sums[row][pair][warp] * norm, held_row),
                     high = biased(scratch.sums[row][pair + 4][warp] * norm, held_row + kGateRun);
          const Pair first = args.is_gated ? args.gate(low, high) : low;
          const int col = tile * (args.is_gated ? kGateRun : kWeightGroup) + 2 * pair;
          y.write([&](const Writer& to) {
            to.put_pair(unit.first_row + row, col, first);
            if (!args.is_gated) to.put_pair(unit.first_row + row, col + kGateRun, high);
          });
        }
        ptx::sync_warp();
      }
    } else {
      for (int index = 0; index < units.size; ++index) {
        Tile<bf16> block = x.next().whole();
        block.rows = units[index].rows;
        const cpu::Product sums(
            {weights.next().whole(), args.format, factors_from(factors, index * args.unit_tiles)}, block,
            gain, simd::fastest_kernels(),
            args.is_deterministic ? cpu::Product::Rows::kMany : cpu::Product::Rows::kAsGiven);
        y.fill(core, args.region_of(units[index]), [&](int row, int col) {
          const float norm = norm_of(gain ? sums.squares(row) : 0);
          const auto product = [&](int weight_row) {
            return biased(sums.pair(row, weight_row) * norm,
                          index * args.unit_tiles * kWeightGroup + weight_row);
          };
          return result_pair(product, args.is_gated, args.gate, col);
        });
      }
    }
  }
};

/// For blocks of more. It has the same ports, but x has been normed already.
template <int Rows, class Format = formats::Bf16>
struct WideExperts {
  static constexpr auto kName = "expert_product";
  static constexpr int kVariant = Rows;
  static constexpr auto kDetail = kFormatDetail<Format>;
  static constexpr bool kHasLargeTiles = true;
  using OnCpu = NarrowExperts<1>;
  using Args = ProductArgs;
  using Scratch = gpu::WideStaging;

  /// A unit's part of the output.
  struct Part {
    const Sink& all;
    Region region;

    VD_DEVICE int rows() const { return region.rows.size; }
    VD_DEVICE int cols() const { return region.cols.size; }
    template <class Put>
    VD_DEVICE void write(Put put) const {
      all.write([&](const Writer& writer) { put(writer.moved_to(region.rows.begin, region.cols.begin)); });
    }
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, LocalTable table, Streams<bf16, Core> weights,
                      Streams<bf16, Core> x, Held<bf16> /*gain*/, Held<bf16> bias, Held<bf16> factors,
                      Sink y) {
    if constexpr (Core::kIsGpu) {
      constexpr int kTiles = gpu::kWideTileRows / kWeightGroup;
      VD_NO_UNROLL
      for (int index = 0; index < table.list<Unit>(args.list).size; ++index) {
        auto tiles = weights.next(), rows = x.next();
        gpu::WideSums<Rows> sums(tiles, rows, Format{});
        if constexpr (Format::kHasRowFactor) sums.scale_weight_rows(factors_from(factors, index * kTiles));
        if (bias) sums.add_to_weight_rows(bias.values() + index * gpu::kWideTileRows);
        if (args.is_gated) sums.gate(args.gate);
        sums.store(*core.template scratch<Scratch>(), args.is_gated,
                   Part{y, args.region_of(table.list<Unit>(args.list)[index])});
      }
    }
  }
};

/// A lone row's down products, their weighted sum and the addend, so that no further hop mixes them. A core
/// has some tiles of the result. Each expert's tile meets the rows of all, since the other products cost
/// nothing.
template <int Chosen, class Format = formats::Bf16>
struct SummedExperts {
  static constexpr auto kName = "expert_sum";
  static constexpr int kVariant = Chosen;
  static constexpr auto kDetail = kFormatDetail<Format>;
  using OnCpu = SummedExperts<Chosen>;
  struct Args {
    int32_t list, weights_at;
    WeightFormat format;
  };
  using Scratch = gpu::NarrowScratch<Chosen>;

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, LocalTable table, Streams<bf16, Core> weights,
                      Streams<bf16, Core> x, Held<float> add, Held<bf16> bias, Held<bf16> factors, Sink y) {
    constexpr int kUnitCols = kUnitTiles / Chosen * kWeightGroup;
    const Records<Unit> units = table.list<Unit>(args.list);
    const auto weight_of = [&](int rank) { return bit_cast<float>(table.words()[args.weights_at + rank]); };
    const auto terms_of = [&](int col) {
      Pair total = add ? add.pair(0, col) : Pair{0, 0};
      const bf16* biases = bias.values() + col / kWeightGroup * Chosen * kWeightGroup + col % kWeightGroup;
      VD_NO_UNROLL
      for (int rank = 0; bias && rank < Chosen; ++rank)
        total = total + load_pair(biases + rank * kWeightGroup) * weight_of(rank);
      return total;
    };
    if constexpr (Core::kIsGpu) {
      TileProducts<Chosen, Format> products(weights, x);
      VD_NO_UNROLL
      for (int index = 0; index < units.size; ++index) {
        Scratch& scratch = *core.template scratch<Scratch>();
        if (index > 0) core.sync();
        const int pair = ptx::thread_index(), col = index * kUnitCols + 2 * pair;
        const bool has_pair = 2 * pair < kUnitCols && col < y.cols();
        Pair total = has_pair ? terms_of(col) : Pair{};
        const Target aim = y.aim(0, col);
        products.multiply(units[index].weights.count, {},
                          factors.data + index * kUnitTiles * formats::kTileUnitBytes, scratch);
        core.sync();
        if (!has_pair) continue;
        VD_UNROLL
        for (int rank = 0; rank < Chosen; ++rank)
          total = total + scratch.sums[rank][pair % 8][pair / 8 * Chosen + rank] * weight_of(rank);
        y.put_pair(aim, 0, col, total);
      }
    } else {
      for (int index = 0, col = 0; index < units.size; ++index) {
        const auto tiles = weights.next(), rows = x.next();
        for (int first = 0; first < units[index].weights.count; first += Chosen, col += kWeightGroup) {
          Pair totals[kWeightGroup / 2] = {};
          for (int rank = 0; rank < Chosen; ++rank) {
            const cpu::Product sums({tiles.whole(first + rank), args.format,
                                     factors_from(factors, index * kUnitTiles + first + rank)},
                                    rows.whole().row(rank), {});
            for (int pair = 0; pair < kWeightGroup / 2; ++pair)
              totals[pair] = totals[pair] + sums.pair(0, 2 * pair) * weight_of(rank);
          }
          for (int pair = 0; pair < kWeightGroup / 2; ++pair)
            y.put_pair(0, col + 2 * pair, terms_of(col + 2 * pair) + totals[pair]);
        }
      }
    }
  }
};

}  // namespace vdcores::experts
