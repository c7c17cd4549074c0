// `linear` for many rows: a product in two-dimensional tiles.
#pragma once

#include "ops/linear/cpu_product.h"
#include "ops/linear/epilogue.h"
#include "ops/linear/wide_gpu.h"

namespace vdcores {

struct WideArgs {
  bool gate;
  WeightFormat format;
  float eps;
  float inverse_cols;
  bool gelu;
};

/// Up to 128 weight rows times up to `Rows` rows of x. If there are `squares`, x has been multiplied by an
/// RMS norm's gain, and the even columns of a row of them add up to the sum of its squares before that.
template <int Rows, class Format = formats::Bf16, bool Gelu = false>
struct WideProduct {
  static constexpr auto kName = Gelu ? "product_gelu" : "product";
  static constexpr int kVariant = Rows;
  static constexpr bool kHasLargeTiles = true;
  static constexpr auto kDetail = formats::Tiling<Format>::kIsPlain ? "" : Format::kName;
  using OnCpu = WideProduct<kWidestTile>;
  using OnHost = WideProduct<Rows, Format>;
  using Args = WideArgs;
  struct Scratch {
    gpu::WideStaging staging;
    float norms[Rows];
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<bf16, Core> weights, PairedStream<bf16, Core> x,
                      LaterHeld<float, Core> squares, Held<bf16> factors, Held<bf16> bias, Sink y) {
    Scratch& scratch = *core.template scratch<Scratch>();
    if constexpr (Core::kIsGpu) {
      gpu::WideSums<Rows> sums(weights, x, scratch.staging, Format{});
      if constexpr (Format::kHasRowFactor) sums.scale_weight_rows(factors);
      if (const Held<float> parts = squares.open()) {
        gpu::find_norms(parts, args.inverse_cols, args.eps, scratch.norms);
        sums.scale(scratch.norms, y.rows());
      }
      if (bias) sums.add_to_weight_rows(bias.values(), bias.cols);
      if (args.gate) sums.gate(Gating<Gelu>{args.gelu}, y.rows());
      sums.store(scratch.staging, args.gate, y);
    } else {
      const Held<float> parts = squares.open();
      core.each(parts.rows, [&](int row) {
        float sum = 0;
        for (int col = 0; col < parts.cols; col += 2) sum += parts(row, col);
        scratch.norms[row] = rms_factor(sum, args.inverse_cols, args.eps);
      });
      const cpu::Product product({weights.whole(), args.format, factors}, x.whole(), {},
                                 simd::fastest_kernels(), cpu::Product::Rows::kMany);
      y.fill(core, [&](int row, int col) {
        if (col >= product.cols()) return Pair{0, 0};  // the last tile's padding
        const float norm = parts ? scratch.norms[row] : 1;
        const auto biased = [&](int at) {
          const Pair sums = product.pair(row, at) * norm;
          return bias ? sums + bias.pair(0, at) : sums;
        };
        return result_pair(biased, args.gate, Gating<Gelu>{args.gelu}, col);
      });
    }
  }
};

/// A tile that has all of k, with its addend. With a `gain` it also begins the next product's RMS norm, as
/// `FinishProduct` does. The CPU leaves all that to that operator, and runs this only in a GPU's program.
template <int Rows, class Format = formats::Bf16>
struct AddingProduct {
  static constexpr auto kName = "product_add";
  static constexpr int kVariant = Rows;
  static constexpr bool kHasLargeTiles = true;
  static constexpr auto kDetail = formats::Tiling<Format>::kIsPlain ? "" : Format::kName;
  using OnCpu = AddingProduct<kWidestTile>;
  struct Args {
    WeightFormat format;
  };
  union Scratch {
    gpu::WideStaging staging;
    float squares[gpu::kComputeWarps][Rows];
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<bf16, Core> weights, PairedStream<bf16, Core> x,
                      LaterStream<float, Core> add, Held<bf16> factors, Held<bf16> bias, Held<bf16> gain,
                      Sink y, Sink gained, Sink squares) {
    if constexpr (Core::kIsGpu) {
      Scratch& scratch = *core.template scratch<Scratch>();
      gpu::WideSums<Rows> sums(weights, x, scratch.staging, Format{});
      if constexpr (Format::kHasRowFactor) sums.scale_weight_rows(factors);
      if (bias) sums.add_to_weight_rows(bias.values(), bias.cols);
      auto addend = add.open();
      addend.release_without_fences();
      sums.add(addend);
      // A loop, so that there is one copy of the stores.
      VD_NO_UNROLL
      for (bool is_gained = false;; is_gained = true) {
        sums.store(scratch.staging, false, is_gained ? Sink(gained) : Sink(y));
        if (is_gained || !gain) return;
        core.sync();
        sums.sum_squares(scratch.squares, y.cols());
        core.sync();
        core.each(y.rows(), [&](int row) {
          float sum = 0;
          for (const auto& of_warp : scratch.squares) sum += of_warp[row];
          squares.put_pair(row, 0, {sum, 0});
        });
        core.sync();
        sums.combine_with_weight_rows(gain.values(), gain.cols, [](float sum, float by) { return sum * by; });
      }
    } else {
      const cpu::Product product({weights.whole(), args.format, factors}, x.whole(), {},
                                 simd::fastest_kernels(), cpu::Product::Rows::kMany);
      const Tile<float> addend = add.open().whole();
      const auto result = [&](int row, int col) {
        const Pair sums = product.pair(row, col);
        return (bias ? sums + bias.pair(0, col) : sums) + addend.pair(row, col);
      };
      y.fill(core, result);
      if (!gain) return;
      gained.fill(core, [&](int row, int col) { return result(row, col) * gain.pair(0, col); });
      squares.fill(core, [&](int row, int /*col*/) {
        Pair sum{0, 0};
        for (int col = 0; col < y.cols(); col += 2) sum = sum + result(row, col) * result(row, col);
        return Pair{sum.first + sum.second, 0};
      });
    }
  }
};

}  // namespace vdcores
