// `linear` for up to 32 rows, with all its options in one task.
#pragma once

#include "ops/linear/cpu_product.h"
#include "ops/linear/epilogue.h"
#include "ops/linear/narrow_gpu.h"

namespace vdcores {

struct NarrowArgs {
  float eps;
  float inverse_cols;
  bool gate;
  WeightFormat format;
  bool gelu;
};

template <int Rows, class Format = formats::Bf16, bool Gelu = false>
struct NarrowLinear {
  static constexpr auto kName = Gelu ? "linear_gelu" : "linear";
  static constexpr int kVariant = Rows;
  static constexpr auto kDetail = formats::Tiling<Format>::kIsPlain ? "" : Format::kName;
  using OnCpu = NarrowLinear<1>;
  using OnHost = NarrowLinear<Rows, Format>;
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
      const Pair first = product.pair(row, weight_row_),
                 up = product.pair(row, weight_row_ + (args_.gate ? kGateRun : 0));
      // RMS norm is one factor for each row, so it can follow the product instead of preceding it.
      const float norm = rms_factor(product.squares(row), args_.inverse_cols, args_.eps),
                  scale = is_normed_ ? norm : 1;
      const Pair value = first * scale + bias_;
      return (args_.gate ? Gating<Gelu>{args_.gelu}(value, up * scale + up_bias_) : value) + addend_;
    }

   private:
    const Args& args_;  // not a copy, since registers are scarce
    bool is_normed_;
    int weight_row_;
    Pair bias_{}, up_bias_{}, addend_{};
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<bf16, Core> weights, Stream<bf16, Core> x,
                      Held<bf16> gain, Held<bf16> bias, Held<float> add, Held<bf16> factors, Sink y) {
    if constexpr (Core::kIsGpu) {
      // With up to eight rows, a thread has at most one pair. Threads go in the order in which the next
      // product's x lies, so that a warp stores whole lines.
      const auto multiply = [&] { return gpu::NarrowProduct<Rows, Format>(core, weights, x, gain, factors); };
      const auto finish_after = [&](auto await_product) {
        const auto thread = static_cast<unsigned>(ptx::thread_index());
        const int row = thread / 4 % Rows, col = thread / (4 * Rows) * 8 + thread % 4 * 2,
                  cols = row < y.rows() ? y.cols() : 0;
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
        if constexpr (Rows > kNarrowRows) {
          VD_NO_UNROLL
          for (int at = col + kRoundCols; at < cols; at += kRoundCols)
            put(Finish(args, gain, bias, add, row, at), y.aim(row, at), at);
        }
      };
      // With registers to spare, it prepares all that it can before it waits for x.
      if constexpr (ptx::kWarpgroupsPassRegisters) {
        finish_after(multiply);
      } else {
        finish_after([product = multiply()] { return product; });
      }
    } else {
      const cpu::Product product({weights.whole(), args.format, factors}, x.whole(), gain);
      y.fill(core, [&](int row, int col) { return Finish(args, gain, bias, add, row, col)(product, row); });
    }
  }
};

}  // namespace vdcores
