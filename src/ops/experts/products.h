// The experts' products. Each task goes through the units that its core's table lists, with the inner loops
// of `linear`. Its held biases and row factors have `unit_tiles` tiles for each unit.
#pragma once

#include "ops/experts/gate.h"
#include "ops/experts/plan.h"
#include "ops/linear/cpu_product.h"
#include "ops/linear/epilogue.h"
#include "ops/linear/narrow_gpu.h"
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

/// Stores the results of the task's unit `index`, from a product that has `pair` and `squares`.
template <class Core, class Sums>
VD_DEVICE void finish_unit(Core& core, const ProductArgs& args, const Unit& unit, int index, const Sums& sums,
                           bool is_normed, const Held<bf16>& bias, const Sink& y) {
  y.fill(core, args.region_of(unit), [&](int row, int col) {
    const float norm = is_normed ? rms_factor(sums.squares(row), args.inverse_cols, args.eps) : 1;
    const auto product = [&](int weight_row) {
      const Pair value = sums.pair(row, weight_row) * norm;
      return bias ? value + load_pair(bias.values() + index * args.unit_tiles * kWeightGroup + weight_row)
                  : value;
    };
    return result_pair(product, args.is_gated, args.gate, col);
  });
}

/// For blocks of up to eight rows. On the CPU it takes any.
template <int Rows, class Format = formats::Bf16>
struct NarrowExperts {
  static constexpr auto kName = "expert_linear";
  static constexpr int kVariant = Rows;
  static constexpr auto kDetail = kFormatDetail<Format>;
  using OnCpu = NarrowExperts<1>;
  using Args = ProductArgs;
  using Scratch = gpu::NarrowScratch<Rows>[2];

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, LocalTable table, Streams<bf16, Core> weights,
                      Streams<bf16, Core> x, Held<bf16> gain, Held<bf16> bias, Held<bf16> factors, Sink y) {
    const auto units = [&] { return table.list<Unit>(args.list); };  // read anew, since registers are scarce
    VD_NO_UNROLL
    for (int index = 0; index < units().size; ++index) {
      const auto sums = [&] {
        auto tiles = weights.next(), rows = x.next();
        const Tile<bf16> own_factors = factors_from(factors, index * args.unit_tiles);
        if constexpr (Core::kIsGpu) {
          return gpu::NarrowProduct<Rows, Format>(core, tiles, rows, gain, own_factors, index % 2);
        } else {
          Tile<bf16> block = rows.whole();
          block.rows = units()[index].rows;
          return cpu::Product(
              {tiles.whole(), args.format, own_factors}, block, gain, simd::fastest_kernels(),
              args.is_deterministic ? cpu::Product::Rows::kMany : cpu::Product::Rows::kAsGiven);
        }
      }();
      finish_unit(core, args, units()[index], index, sums, static_cast<bool>(gain), bias, y);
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
/// has some tiles of the result. It multiplies one tile of each of four experts by all four of their rows,
/// and keeps the diagonal: the other twelve products cost nothing.
template <class Format = formats::Bf16>
struct SummedExperts {
  static constexpr auto kName = "expert_sum";
  static constexpr int kVariant = kSummedAtOnce;
  static constexpr auto kDetail = kFormatDetail<Format>;
  using OnCpu = SummedExperts<>;
  struct Args {
    int32_t list, weights_at, chosen, first_tile;
    WeightFormat format;
  };
  struct Scratch {
    gpu::NarrowScratch<kSummedAtOnce> products[2];
    Pair totals[kWeightGroup / 2];
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, LocalTable table, Streams<bf16, Core> weights,
                      Streams<bf16, Core> x, Held<float> add, Held<bf16> bias, Held<bf16> factors, Sink y) {
    const auto units = [&] { return table.list<Unit>(args.list); };  // read anew, since registers are scarce
    Pair* totals = core.template scratch<Scratch>()->totals;
    VD_NO_UNROLL
    for (int index = 0; index < units().size; ++index) {
      const int first_held = index * kSummedAtOnce;
      // `product(expert, col)` is for `Count` of the unit's experts, from `first` on.
      const auto add_experts = [&]<int Count>(int first, auto product) {
        core.each(kWeightGroup / 2, [&](int pair) {
          const Unit& unit = units()[index];
          const int col = (unit.first_tile - args.first_tile) * kWeightGroup + 2 * pair,
                    rank = unit.first_row;
          Pair total = rank + first > 0 ? totals[pair] : add ? add.pair(0, col) : Pair{0, 0};
          VD_UNROLL
          for (int expert = first; expert < first + Count; ++expert) {
            Pair value = product(expert, 2 * pair);
            if (bias)
              value = value + load_pair(bias.values() + (first_held + expert) * kWeightGroup + 2 * pair);
            total = total + value * bit_cast<float>(table.words()[args.weights_at + rank + expert]);
          }
          totals[pair] = total;
          if (rank + first + Count == args.chosen) y.put_pair(0, col, total);
        });
      };

      auto tiles = weights.next(), rows = x.next();
      if constexpr (Core::kIsGpu) {
        const gpu::NarrowProduct<kSummedAtOnce, Format> sums(core, tiles, rows, {},
                                                             factors_from(factors, first_held), index % 2);
        add_experts.template operator()<kSummedAtOnce>(
            0, [&](int expert, int col) { return sums.pair(expert, expert * kWeightGroup + col); });
      } else {
        for (int expert = 0; expert < kSummedAtOnce; ++expert) {
          const cpu::Product sums(
              {tiles.whole(expert), args.format, factors_from(factors, first_held + expert)},
              rows.whole().row(expert), {});
          add_experts.template operator()<1>(expert,
                                             [&](int /*expert*/, int col) { return sums.pair(0, col); });
        }
      }
    }
  }
};

}  // namespace vdcores::experts
