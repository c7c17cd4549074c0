// The experts' products. Each task goes through the units that its core's table lists, and x has been normed.
// Its held biases and row factors have `unit_tiles` tiles for each unit.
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
  int32_t list, weights_at;
  WeightFormat format;
  uint8_t unit_tiles;
  uint8_t summed;  // the chosen experts, if the task also adds up their results
  bool is_gated;
  bool is_deterministic;

  /// Of the task's result. Four or eight experts are summed.
  VD_DEVICE int first_summed_tile(int unit) const { return summed == kUnitTiles ? unit : 2 * unit; }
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
///
/// A lone row's down products may be `summed`, with their weights and the addend, so that no further hop
/// mixes them. A core then has some tiles of the result, and a unit has one or two of those for each expert.
/// That is no handler of its own, since this one's instructions have just been fetched for the gates.
template <int Rows, class Format = formats::Bf16>
struct NarrowExperts {
  static constexpr auto kName = "expert_linear";
  static constexpr int kVariant = Rows;
  static constexpr auto kDetail = kFormatDetail<Format>;
  using OnCpu = NarrowExperts<1>;
  using Args = ProductArgs;
  /// Units take turns, so that none waits until the last one's sums have been read.
  struct Scratch {
    alignas(Pair) float weighted[2][kUnitTiles][kWeightGroup];
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, LocalTable table, Streams<bf16, Core> weights,
                      Streams<bf16, Core> x, Held<float> add, LaterHeld<bf16, Core> bias,
                      LaterHeld<bf16, Core> factors, Sink y) {
    const Records<Unit> units = table.list<Unit>(args.list);
    Terms terms{add, {}, {}, table.words() + args.weights_at};
    const auto await_terms = [&] { terms.bias = bias.open(), terms.factors = factors.open(); };
    // Their loads queue behind the first weights of all cores, which for several rows takes microseconds.
    if (Rows == 1 || units.size == 0) await_terms();
    if constexpr (Core::kIsGpu) {
      TileProducts<Rows, Format> products(weights, x, Rows == 1 ? args.summed : 0);
      VD_NO_UNROLL
      for (int index = 0; index < units.size; ++index) {
        const TileSums<Format> sums = products.multiply(units[index].weights.count);
        if (Rows > 1) await_terms();
        finish(core, args, units[index], index, sums, terms, y);
      }
    } else {
      for (int index = 0; index < units.size; ++index) {
        const auto tiles = weights.next(), rows = x.next();
        args.summed > 0
            ? sum_on_cpu(args, units[index], index, tiles, rows.whole(), terms, y)
            : multiply_on_cpu(core, args, units[index], index, tiles.whole(), rows.whole(), terms, y);
      }
    }
  }

 private:
  struct Terms {
    const Held<float>& add;
    Held<bf16> bias, factors;
    const int32_t* weights;  // of a lone row's experts

    VD_DEVICE float weight_of(int rank) const { return bit_cast<float>(weights[rank]); }
    VD_DEVICE Pair addend(int col) const { return add ? add.pair(0, col) : Pair{0, 0}; }
    VD_DEVICE Pair biased(Pair value, int held_row) const {
      return bias ? value + load_pair(bias.values() + held_row) : value;
    }
  };

  VD_DEVICE static void finish(gpu::Core& core, const Args& args, const Unit& unit, int index,
                               const TileSums<Format>& sums, const Terms& terms, const Sink& y) {
    const int warp = gpu::Core::warp(), lane = gpu::lane_index();
    const int held_tile = index * args.unit_tiles + lesser(warp, unit.weights.count - 1);
    // Two lanes trade, so that each has neighbouring weight rows for one row of x.
    const bool is_odd = lane / 4 % 2 != 0;
    const auto pair_of = [&](int half) {
      Pair mine = sums.totals(half);
      if constexpr (Format::kHasRowFactor)
        mine = mine * formats::row_factor(terms.factors.data + held_tile * formats::kTileUnitBytes,
                                          lane / 4 + half * kGateRun);
      const float theirs = gpu::shuffle_xor(is_odd ? mine.first : mine.second, 4);
      return terms.biased(is_odd ? Pair{theirs, mine.second} : Pair{mine.first, theirs},
                          held_tile * kWeightGroup + half * kGateRun + lane / 8 * 2);
    };
    Pair low = pair_of(0);
    const Pair high = pair_of(1);
    int row = lane % 4 * 2 + (is_odd ? 1 : 0), col = lane / 8 * 2;
    bool has_low = warp < unit.weights.count && row < unit.rows, has_high = !args.is_gated;

    if (Rows == 1 && args.summed > 0) {
      auto& weighted = core.scratch<Scratch>()->weighted[index % 2];
      if (row == 0) {
        const float weight = terms.weight_of(warp & (args.summed - 1));
        *reinterpret_cast<Pair*>(&weighted[warp][col]) = low * weight;
        *reinterpret_cast<Pair*>(&weighted[warp][col + kGateRun]) = high * weight;
      }
      core.sync();
      const int pair = ptx::thread_index(), first = pair / (kWeightGroup / 2) * args.summed;
      row = 0, col = args.first_summed_tile(index) * kWeightGroup + 2 * pair;
      has_low = first < unit.weights.count, has_high = false;
      if (has_low) {
        low = terms.addend(col);
        VD_UNROLL
        for (int rank = 0; rank < kUnitTiles; ++rank)
          if (rank < args.summed) low = low + load_pair(&weighted[first + rank][2 * pair % kWeightGroup]);
      }
    } else {
      row += unit.first_row, col += (unit.first_tile + warp) * (args.is_gated ? kGateRun : kWeightGroup);
      if (args.is_gated) low = args.gate(low, high);
    }
    if (!has_low) return;
    y.write([&](const Writer& to) {
      to.put_pair(row, col, low);
      if (has_high) to.put_pair(row, col + kGateRun, high);
    });
  }

#if VD_HOST
  template <class Core>
  static void multiply_on_cpu(Core& core, const Args& args, const Unit& unit, int index,
                              const Tile<bf16>& tiles, Tile<bf16> x, const Terms& terms, const Sink& y) {
    const int first_held = index * args.unit_tiles;
    x.rows = unit.rows;
    const cpu::Product sums({tiles, args.format, factors_from(terms.factors, first_held)}, x, {},
                            simd::fastest_kernels(),
                            args.is_deterministic ? cpu::Product::Rows::kMany : cpu::Product::Rows::kAsGiven);
    y.fill(core, args.region_of(unit), [&](int row, int col) {
      const auto product = [&](int weight_row) {
        return terms.biased(sums.pair(row, weight_row), first_held * kWeightGroup + weight_row);
      };
      return result_pair(product, args.is_gated, args.gate, col);
    });
  }

  template <class Tiles>
  static void sum_on_cpu(const Args& args, const Unit& unit, int index, const Tiles& tiles,
                         const Tile<bf16>& x, const Terms& terms, const Sink& y) {
    constexpr int kPairs = kWeightGroup / 2;
    for (int first = 0; first < unit.weights.count; first += args.summed) {
      const int col = (args.first_summed_tile(index) + first / args.summed) * kWeightGroup;
      Pair totals[kPairs] = {};
      for (int rank = 0; rank < args.summed; ++rank) {
        const int held_tile = index * args.unit_tiles + first + rank;
        const cpu::Product sums(
            {tiles.whole(first + rank), args.format, factors_from(terms.factors, held_tile)}, x.row(rank),
            {});
        for (int pair = 0; pair < kPairs; ++pair)
          totals[pair] =
              totals[pair] + terms.biased(sums.pair(0, 2 * pair), held_tile * kWeightGroup + 2 * pair) *
                                 terms.weight_of(rank);
      }
      for (int pair = 0; pair < kPairs; ++pair)
        y.put_pair(0, col + 2 * pair, terms.addend(col + 2 * pair) + totals[pair]);
    }
  }
#endif
};

/// For blocks of more. It has the same ports.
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
                      Streams<bf16, Core> x, Held<float> /*add*/, Held<bf16> bias, Held<bf16> factors,
                      Sink y) {
    if constexpr (Core::kIsGpu) {
      constexpr int kTiles = gpu::kWideTileRows / kWeightGroup;
      VD_NO_UNROLL
      for (int index = 0; index < table.list<Unit>(args.list).size; ++index) {
        auto tiles = weights.next(), rows = x.next();
        gpu::WideSums<Rows> sums(tiles, rows, *core.template scratch<Scratch>(), Format{});
        if constexpr (Format::kHasRowFactor) sums.scale_weight_rows(factors_from(factors, index * kTiles));
        if (bias) sums.add_to_weight_rows(bias.values() + index * gpu::kWideTileRows);
        if (args.is_gated) sums.gate(args.gate);
        sums.store(*core.template scratch<Scratch>(), args.is_gated,
                   Part{y, args.region_of(table.list<Unit>(args.list)[index])});
      }
    }
  }
};

}  // namespace vdcores::experts
