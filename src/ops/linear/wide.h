// `linear` for more than eight rows: a product in two-dimensional tiles, and what follows it.
#pragma once

#include "ops/linear/cpu_product.h"
#include "ops/linear/epilogue.h"
#include "ops/linear/wide_gpu.h"

namespace vdcores {

/// Up to 128 weight rows times up to `Rows` rows of x.
template <int Rows>
struct WideProduct {
  static constexpr auto kName = "product";
  static constexpr int kVariant = Rows;
  static constexpr bool kHasLargeTiles = true;
  struct Args {
    bool gate;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<bf16, Core> weights, Stream<bf16, Core> x,
                      Sink y) {
    if constexpr (Core::kIsGpu) {
      gpu::multiply_wide<Rows>(weights, x, args.gate, y);
    } else {
      const cpu::Product product(core, weights, x);
      y.fill(core, [&](int row, int col) {
        if (col >= weights.rows()) return Pair{0, 0};  // the last tile's padding
        return bias_and_gate([&](int at) { return product.pair(row, at); }, nullptr, args.gate, col);
      });
    }
  }
};

/// Adds up the products of the parts of k, in order, and applies bias, gate and addend. A chunk has
/// `width` columns of each part, side by side.
struct FinishProduct {
  static constexpr auto kName = "finish_product";
  struct Args {
    int parts;
    int width;
    bool gate;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<float, Core> products, Stream<float, Core> add,
                      Held<bf16> bias, Sink y) {
    const int parts = args.parts, width = args.width, y_width = args.gate ? width / 2 : width;
    for (int chunk = 0; products.has_next(); ++chunk) {
      const Tile<float> tile = products.next(), addend = add.has_next() ? add.next() : Tile<float>{};
      const Span cols{chunk * y_width, lesser(y_width, y.cols() - chunk * y_width)};
      y.fill_by_octets(core, {{0, tile.rows}, cols}, [&](int row, int col) {
        const auto product = [&](int at) {
          Octet total = tile.octet(row, at);
          for (int part = 1; part < parts; ++part) total = total + tile.octet(row, part * width + at);
          return bias ? total + bias.octet(0, chunk * width + at) : total;
        };
        const int first = weight_row_of(col, args.gate);
        const Octet value = args.gate ? zip(product(first), product(first + kGateRun),
                                            [](Pair a, Pair b) { return gated(a, b); })
                                      : product(first);
        return addend.rows > 0 ? value + addend.octet(row, col) : value;
      });
    }
  }
};

}  // namespace vdcores
