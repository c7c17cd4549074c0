// `linear` for up to eight rows, with all its options in one task.
#pragma once

#include "ops/linear/cpu_product.h"
#include "ops/linear/epilogue.h"
#include "ops/linear/narrow_gpu.h"

namespace vdcores {

template <int Rows>
struct NarrowLinear {
  static constexpr auto kName = "linear";
  static constexpr int kVariant = Rows;
  struct Args {
    float eps;
    float inverse_cols;
    bool gate;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<bf16, Core> weights, Stream<bf16, Core> x,
                      Held<bf16> gain, Held<bf16> bias, Held<float> add, Sink y) {
    using Product = std::conditional_t<Core::kIsGpu, gpu::NarrowProduct<Rows>, cpu::Product>;
    const Product product(core, weights, x, gain);
    y.fill(core, [&](int row, int col) {
      // RMS norm is one factor for each row, so it can follow the product instead of preceding it.
      const float scale = gain ? inverse_sqrt(product.squares(row) * args.inverse_cols + args.eps) : 1;
      const Pair value = bias_and_gate([&](int at) { return product.pair(row, at) * scale; },
                                       bias ? bias.values() : nullptr, args.gate, col);
      return add ? value + add.pair(row, col) : value;
    });
  }
};

}  // namespace vdcores
