// What follows a wide product that cannot store its results as they are.
#pragma once

#include "ops/linear/epilogue.h"
#include "ops/linear/finish_gpu.h"

namespace vdcores {

struct FinishArgs {
  int parts;
  int width;      // of a tile
  int row_shift;  // a task has up to `1 << row_shift` rows
  bool gate;
  int chunk_tiles = 1;
  bool is_plain = false;  // see `gpu::PlainFinish`
};

/// Adds up the products of the parts of k, in order, and applies bias, gate and addend. A chunk has all of
/// the task's rows and some tiles, each with its parts side by side.
///
/// With a `gain` it also begins the RMS norm of the product that comes next, which ends it: `gained` is y
/// times the gain, and `squares` begins with the sum of the squares of each row of y.
template <class Part, bool Gelu = false>
struct FinishProduct {
  static constexpr auto kName = Gelu ? "finish_product_gelu" : "finish_product";
  static constexpr int kVariant = 8 * sizeof(Part);
  static constexpr int kSums = 256;  // as many as there are threads, so that none shares one
  using Args = FinishArgs;
  union Scratch {
    float squares[kSums];
    gpu::PlainFinish::Scratch plain;
  };

  /// Reads two parts at a time, so that a warp waits half as often.
  VD_DEVICE static Octet sum_of_parts(Tile<Part> tile, int row, int col, int parts, int width) {
    const int part_bytes = width * int{sizeof(Part)} << tile.group_shift;
    Octet total = tile.octet(row, col);
    int left = parts - 1;
    VD_NO_UNROLL
    for (; left >= 2; left -= 2) {
      tile.data += part_bytes;
      const Octet next = tile.octet(row, col);
      tile.data += part_bytes;
      total = total + next + tile.octet(row, col);
    }
    tile.data += part_bytes;
    return left > 0 ? total + tile.octet(row, col) : total;
  }

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Stream<Part, Core> products, Stream<float, Core> add,
                      Held<bf16> bias, Held<bf16> gain, Sink y, Sink gained, Sink squares) {
    if constexpr (Core::kIsGpu) add.release_without_fences();
    if constexpr (Core::kIsGpu && std::is_same_v<Part, bf16>)
      if (args.is_plain)
        if (const gpu::PlainFinish plain(y, gained, gain); plain.takes_outputs()) [[likely]]
          return plain.run(args.parts, args.width, args.chunk_tiles, products, add, squares,
                           core.template scratch<Scratch>()->plain);
    const int parts = args.parts, width = args.width, shift = args.row_shift;
    const float tiles_per_col = quotient(1, static_cast<float>(width));
    const Sink::Open open_y(y), open_gained(gained);
    float* sums = core.template scratch<Scratch>()->squares;
    if (gain) core.each(kSums, [&](int index) { sums[index] = 0; });
    for (int first = 0; products.has_next();) {
      const Tile<float> addend = add.has_next() ? add.next() : Tile<float>{};
      const int tile_cols = args.chunk_tiles * width;
      const int y_first = args.gate ? first / 2 : first;
      const int cols = lesser(args.gate ? tile_cols / 2 : tile_cols, y.cols() - y_first);
      const Tile<Part> tile = products.next();  // last, since this is what the task waits for
      // Neighbouring threads take neighbouring rows, which is how grouped tensors lie.
      core.each(ceil_div(cols, Octet::kSize) << shift, [&](int item) {
        const int row = item & ((1 << shift) - 1), col = (item >> shift) * Octet::kSize;
        if (row >= tile.rows) return;
        const auto product = [&](int at) {
          const int from =
              at + static_cast<int>(static_cast<float>(at + 1) * tiles_per_col) * width * (parts - 1);
          const Octet total = sum_of_parts(tile, row, from, parts, width);
          return bias ? total + bias.octet(0, first + at) : total;
        };
        const int at = weight_row_of(col, args.gate);
        Octet value = product(at);
        if (args.gate) value = zip(value, product(at + kGateRun), Gating<Gelu>{});
        if (addend.rows > 0) value = value + addend.octet(row, col);
        open_y.write([&](const Writer& to) { to.put_octet(row, y_first + col, value, cols - col); });
        if (!gain) return;
        sums[item & (kSums - 1)] += sum_of_squares(value);
        value = zip(value, gain.octet(0, y_first + col), [](Pair a, Pair b) { return a * b; });
        open_gained.write([&](const Writer& to) { to.put_octet(row, y_first + col, value, Octet::kSize); });
      });
      first += tile_cols;
    }
    if (!gain) return;
    core.sync();
    core.each_team(squares.rows(), [&](auto& team, int row) {
      float sum = 0;
      team.each(kSums >> shift, [&](int index) { sum += sums[(index << shift) + row]; });
      sum = team.sum(sum);
      if (team.leads()) squares.put_pair(row, 0, {sum, 0});
    });
  }
};

}  // namespace vdcores
