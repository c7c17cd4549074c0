// The handlers that take rows to their experts' blocks, and the results back.
#pragma once

#include "ops/copy.h"
#include "ops/experts/plan.h"
#include "runtime/cuda/control.h"

namespace vdcores::experts {

/// Turns the core's row of sources into a table that loads can follow: a `ListHead`, a `Run` for each sheaf,
/// and the sources.
struct ListSources {
  static constexpr auto kName = "list_sources";
  struct Args {};

  VD_SHARED static constexpr int words(int sheaves) {
    return kWordsOf<ListHead> + sheaves * (kWordsOf<Run> + kSheafRows);
  }

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Held<int32_t> sources, LocalTableSink table) {
    const int sheaves = sources.cols / kSheafRows, first = words(sheaves) - sources.cols;
    int32_t* to = table.words();
    if (core.leads()) *reinterpret_cast<ListHead*>(to) = {kWordsOf<ListHead>, sheaves};
    core.each(sources.cols, [&](int place) { to[first + place] = sources.values()[place]; });
    core.each(sheaves, [&](int sheaf) {
      int rows = 0;
      for (int row = 0; row < kSheafRows; ++row)
        rows += sources.values()[sheaf * kSheafRows + row] >= 0 ? 1 : 0;
      reinterpret_cast<Run*>(to + kWordsOf<ListHead>)[sheaf] = {first + sheaf * kSheafRows, rows, 0};
    });
  }
};

/// Copies rows to the core's sheaves. A block interleaves its rows, so only neighbours together fill a
/// sector.
struct GatherSheaves {
  static constexpr auto kName = "gather_sheaves";
  struct Args {
    int core, cores;
  };

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, LocalTable table, Streams<bf16, Core> x, Sink blocks) {
    const Sink::Open open(blocks);
    for (int sheaf = 0; sheaf < table.list<Run>(0).size; ++sheaf) {
      const int first_row = (sheaf * args.cores + args.core) * kSheafRows;
      for (auto rows = x.next(); rows.has_next();) copy_by_octets(core, rows.next(), open, first_row);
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
