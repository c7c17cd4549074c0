// `linear` for up to 16 rows, with all its options in one task.
#pragma once

#include "ops/linear/cpu_product.h"
#include "ops/linear/epilogue.h"
#include "ops/linear/narrow_gpu.h"
#include "ops/linear/ordered_gpu.h"

namespace vdcores {

struct NarrowArgs {
  float eps;
  float inverse_cols;
  bool gate;
  WeightFormat format;
  bool gelu;
  // Of an ordered product: whether its parts are rounded to bf16, and their length.
  bool rounds = false;
  int part_cols = 0;
};

/// How a GPU's warps share a narrow product.
enum class Narrow : uint8_t {
  kPlain,
  kStacked,  // each takes two tiles at once, in fewer bits than bf16
  kOrdered,  // so that the results are those of a wide product
};

template <int Rows, class Format = formats::Bf16, bool Gelu = false, Narrow Kind = Narrow::kPlain>
struct NarrowLinear {
  static constexpr bool kIsOrdered = Kind == Narrow::kOrdered;
  static constexpr int kStack = Kind == Narrow::kStacked ? 2 : 1;
  static constexpr int kMostTiles = kIsOrdered ? gpu::kComputeWarps : kStack * gpu::kNarrowTiles;
  static constexpr auto kName = kIsOrdered   ? (Gelu ? "linear_ordered_gelu" : "linear_ordered")
                                : kStack > 1 ? (Gelu ? "linear_stacked_gelu" : "linear_stacked")
                                             : (Gelu ? "linear_gelu" : "linear");
  static constexpr int kVariant = Rows;
  static constexpr auto kDetail = formats::Tiling<Format>::kIsPlain ? "" : Format::kName;
  using OnCpu = NarrowLinear<1, formats::Bf16, false, kIsOrdered ? Kind : Narrow::kPlain>;
  using OnHost = NarrowLinear<Rows, Format, false, Kind>;
  static constexpr bool kHoldsWholeChunks = kIsOrdered && gpu::OrderedProduct<Rows, Format>::kHolds;
  using Args = NarrowArgs;

  /// Turns products into one pair of results.
  class Finish {
   public:
    /// Without a pair to finish, nothing is read.
    VD_DEVICE Finish(const Args& args, const Held<bf16>& gain, const Held<bf16>& bias, const Held<float>& add,
                     int row, int col, bool has_pair = true)
        : args_(args), is_normed_(gain), weight_row_(weight_row_of(col, args.gate)) {
      if (!has_pair) return;
      if (bias) bias_ = load_pair(bias.values() + weight_row_);
      if (bias && args.gate) up_bias_ = load_pair(bias.values() + weight_row_ + kGateRun);
      if (add) addend_ = add.pair(row, col);
    }

    template <class Product>
    VD_DEVICE Pair operator()(const Product& product, int row) const {
      // RMS norm is one factor for each row, so it can follow the product instead of preceding it.
      const float norm = rms_factor(product.squares(row), args_.inverse_cols, args_.eps),
                  scale = is_normed_ ? norm : 1;
      const auto scaled = [&](int weight_row) {
        if constexpr (kIsOrdered) {
          return product.pair(row, weight_row, scale);
        } else {
          return product.pair(row, weight_row) * scale;
        }
      };
      const Pair value = scaled(weight_row_) + bias_;
      // Elsewhere a pair is so cheap that reading a second is quicker than a branch.
      if (kIsOrdered && !args_.gate) return value + addend_;
      const Pair up = scaled(weight_row_ + (args_.gate ? kGateRun : 0)) + up_bias_;
      return (args_.gate ? Gating<Gelu>{args_.gelu}(value, up) : value) + addend_;
    }

   private:
    const Args& args_;  // not a copy, since registers are scarce
    bool is_normed_;
    int weight_row_;
    Pair bias_{}, up_bias_{}, addend_{};
  };

  // Until they are opened, the bias and the addend take no registers.
  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, PlainStream<Core, Flow::kBulk> weights,
                      PlainStream<Core, Flow::kSmall> x, Held<bf16> gain, LaterHeld<bf16, Core> later_bias,
                      LaterHeld<float, Core> later_add, Held<bf16> factors, Sink y) {
    if constexpr (Core::kIsGpu) {
      const auto multiply = [&] {
        if constexpr (kIsOrdered) {
          return gpu::OrderedProduct<Rows, Format>(core, weights, x, gain, factors, args.part_cols,
                                                   args.rounds);
        } else {
          return gpu::NarrowProduct<Rows, Format, kStack>(core, weights, x, gain, factors);
        }
      };
      // With up to eight rows and four tiles, a thread has at most one pair. Threads go in the order in which
      // the next product's x lies, so that a warp stores whole lines.
      const auto finish_after = [&](auto await_product) {
        const auto thread = static_cast<unsigned>(ptx::thread_index());
        const int row = thread / 4 % Rows, col = thread / (4 * Rows) * 8 + thread % 4 * 2,
                  cols = row < y.rows() ? y.cols() : 0;
        const Held<bf16> bias = later_bias.open();
        const Held<float> add = later_add.open();
        const Finish finish(args, gain, bias, add, row, col, col < cols);
        const Target aim = y.aim(row, col);
        const auto product = await_product();
        const auto put = [&](const Finish& with, const Target& to, int at) {
          if (at + 1 < cols) [[likely]] {
            y.put_pair(to, row, at, with(product, row));
          } else if (at < cols) [[unlikely]] {
            y.write([&](const Writer& writer) { writer.put_one(row, at, with(product, row).first); });
          }
        };
        put(finish, aim, col);
        constexpr int kRoundCols = 2 * gpu::kComputeThreads / Rows;
        if constexpr (kRoundCols < kMostTiles * kWeightGroup) {
          VD_NO_UNROLL
          for (int at = col + kRoundCols; at < cols; at += kRoundCols)
            put(Finish(args, gain, bias, add, row, at), y.aim(row, at), at);
        }
      };
      // With registers to spare, it prepares all that it can before it waits for x.
      if constexpr (ptx::kWarpgroupsPassRegisters && Kind != Narrow::kStacked) {
        finish_after(multiply);
      } else {
        finish_after([product = multiply()] { return product; });
      }
    } else {
      const cpu::Product::Weights all{weights.whole(), args.format, factors};
      const auto product = [&] {
        if constexpr (kIsOrdered) {
          return cpu::multiply_in_order(all, x.whole(), gain, args.part_cols, args.rounds);
        } else {
          return cpu::Product(all, x.whole(), gain);
        }
      }();
      const Held<bf16> bias = later_bias.open();
      const Held<float> add = later_add.open();
      y.fill(core, [&](int row, int col) { return Finish(args, gain, bias, add, row, col)(product, row); });
    }
  }
};

template <int Rows, class Format, bool Gelu = false>
using StackedLinear = NarrowLinear<Rows, Format, Gelu, Narrow::kStacked>;
template <int Rows, class Format = formats::Bf16, bool Gelu = false>
using OrderedLinear = NarrowLinear<Rows, Format, Gelu, Narrow::kOrdered>;

/// Ends a narrow product that was cut along k. The parts' rows follow one another. The addend comes last, as
/// in a wide product.
template <int Rows>
struct SumParts {
  static constexpr auto kName = "sum_parts";
  static constexpr int kVariant = Rows;
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Held<float> parts, Held<float> add, Sink y) {
    core.each(Rows * y.cols() / 2, [&](unsigned item) {
      const int row = item / 4 % Rows, col = item / (4 * Rows) * 8 + item % 4 * 2;
      const Pair addend = add ? add.pair(row, col) : Pair{};
      Pair sum{};
      for (int at = row; at < parts.rows; at += Rows) sum = sum + parts.pair(at, col);
      y.put_pair(row, col, sum + addend);
    });
  }
};

}  // namespace vdcores
