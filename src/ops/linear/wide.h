// `linear` for more than eight rows: a product in two-dimensional tiles.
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
  using OnCpu = WideProduct<256>;
  using OnHost = WideProduct<Rows, Format>;
  using Args = WideArgs;
  struct Scratch {
    gpu::GateExchange exchange;
    float norms[Rows];
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<bf16, Core> weights, Stream<bf16, Core> x,
                      Held<float> squares, Held<bf16> factors, Sink y) {
    Scratch& scratch = *core.template scratch<Scratch>();
    core.each(squares.rows, [&](int row) {
      float sum = 0;
      for (int col = 0; col < squares.cols; col += 2) sum += squares(row, col);
      scratch.norms[row] = rms_factor(sum, args.inverse_cols, args.eps);
    });
    const bool is_normed = squares.rows > 0;
    if constexpr (Core::kIsGpu) {
      gpu::WideSums<Rows> sums(weights, x, Format{});
      if constexpr (Format::kHasRowFactor) sums.scale_weight_rows(factors);
      if (is_normed) core.sync(), sums.scale(scratch.norms);
      if (args.gate) sums.gate(scratch.exchange, Gating<Gelu>{args.gelu});
      sums.store(args.gate, y);
    } else {
      const cpu::Product product({weights.whole(), args.format, factors}, x.whole(), {},
                                 simd::fastest_kernels(), cpu::Product::Rows::kMany);
      y.fill(core, [&](int row, int col) {
        if (col >= product.cols()) return Pair{0, 0};  // the last tile's padding
        const float norm = is_normed ? scratch.norms[row] : 1;
        return result_pair([&](int at) { return product.pair(row, at) * norm; }, args.gate,
                           Gating<Gelu>{args.gelu}, col);
      });
    }
  }
};

}  // namespace vdcores
