// The handlers that take rows to their experts' blocks, and the results back.
#pragma once

#include "ops/experts/plan.h"
#include "runtime/cuda/control.h"

namespace vdcores::experts {

/// Copies each of the core's own rows to its places among the blocks.
struct SpreadRows {
  static constexpr auto kName = "spread_rows";
  struct Args {
    int chosen;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, LocalTable table, Stream<bf16, Core> x, Sink blocks) {
    const Sink::Open open(blocks);
    while (x.has_next()) {
      const Tile<bf16> tile = x.next();
      const int rows = lesser(tile.rows, table.words()[Plan::kLiveRows] - tile.first_row);
      core.each(rows, tile.cols / Octet::kSize, [&](int row, int octet) {
        const Octet values = tile.octet(row, octet * Octet::kSize);
        const int32_t* places = table.words() + Plan::kPlaces + (tile.first_row + row) * args.chosen;
        open.write([&](const Writer& to) {
          for (int rank = 0; rank < args.chosen; ++rank)
            to.put_octet(places[rank], tile.first_col + octet * Octet::kSize, values, Octet::kSize);
        });
      });
    }
  }
};

/// For each own row, the addend plus its experts' weighted results, in the order of their ranks. A chunk of
/// `results` has those of one row. The addend comes through one of two ports, or through neither.
struct MixExperts {
  static constexpr auto kName = "mix_experts";
  struct Args {
    int chosen, weights_at;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, LocalTable table, Stream<bf16, Core> results,
                      Stream<float, Core> add_rows, Held<float> add_row, Sink y) {
    for (int row = 0; row < y.rows(); ++row) {
      const Tile<float> addend = add_rows.has_next() ? add_rows.next() : Tile<float>(add_row);
      const int32_t* weights = table.words() + args.weights_at + row * args.chosen;
      Tile<bf16> chunk;
      if constexpr (Core::kIsGpu) chunk = results.next();
      const auto result = [&](int rank, int col) {
        if constexpr (Core::kIsGpu) {
          return chunk.octet(rank, col);
        } else {
          return results.whole(row * args.chosen + rank).octet(0, col);
        }
      };
      // A decoding step waits for the thread with most to do, so a short row is spread thinly.
      if (Core::kIsGpu && y.cols() <= 2 * gpu::kComputeThreads) {
        core.each(y.cols() / 2, [&](int pair) {
          Pair total = addend.rows > 0 ? addend.pair(0, 2 * pair) : Pair{};
          for (int rank = 0; rank < args.chosen; ++rank)
            total = total + chunk.pair(rank, 2 * pair) * bit_cast<float>(weights[rank]);
          y.put_pair(row, 2 * pair, total);
        });
        continue;
      }
      y.fill_by_octets(core, {{row, 1}, {0, y.cols()}}, [&](int /*row*/, int col) {
        Octet total = addend.rows > 0 ? addend.octet(0, col) : Octet{};
        for (int rank = 0; rank < args.chosen; ++rank)
          total = zip(total, result(rank, col),
                      [&](Pair sum, Pair value) { return sum + value * bit_cast<float>(weights[rank]); });
        return total;
      });
    }
  }
};

}  // namespace vdcores::experts
