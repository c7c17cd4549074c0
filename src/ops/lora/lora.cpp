#include "ops/lora/lora.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <utility>

#include "graph/side_cores.h"
#include "ops/linear/narrow_tasks.h"
#include "ops/lora/handlers.h"
#include "ops/rms_norm.h"

namespace vdcores {
namespace {

using namespace lora;

/// Row groups, which the `Run` at `run_offset` of each record of a list names.
template <class Record>
Gather listed_groups(int list, size_t run_offset) {
  return {.list = list,
          .record_words = kWordsOf<Record>,
          .run_word = static_cast<int>(run_offset / sizeof(int32_t)),
          .whole_groups = true};
}

/// One adapted projection. Its members add its operators, or lower them.
struct Projection {
  std::string name;
  Value x;
  Norm norm;
  bool gate;
  LoraPlan plan;
  LoraOperands adapters;

  Span y_cols(Span cols) const { return gate ? Span{cols.begin / 2, cols.size / 2} : cols; }

  /// Many tiles share a chunk, because a chunk costs a slot however small it is.
  static int up_chunk_shift(Span cols) {
    const unsigned tiles = kChunkBytes / (lesser(cols.size, kUpChunkCols) * kRankTile * int{sizeof(bf16)});
    return std::countr_zero(std::bit_floor(tiles));
  }

  UpArgs up_args(Span cols) const {
    return {.map = adapters.map,
            .first_col = cols.begin,
            .parts = static_cast<uint8_t>(plan.parts()),
            .gate = gate,
            .chunk_shift = static_cast<uint8_t>(up_chunk_shift(cols))};
  }

  Range up_matrices(int block, Span cols) const {
    Gather gather = listed_groups<Run>(plan.tile_list(block), 0);
    gather.indexed = true;
    return adapters.up.col_range(cols)
        .in_groups(kRankTile)
        .in_chunks(kRankTile << up_chunk_shift(cols), lesser(cols.size, kUpChunkCols))
        .gathered(gather);
  }

  Value add_narrow_down(Graph& graph) const {
    const Value reduced = graph.result(name + ".lora", 1, plan.factors() * kRankTile);
    with_narrow_variant(x.rows, [&]<int Rows>() {
      graph.add<NarrowLoraDown<Rows>>(name + ".lora", [*this, reduced](Tasks<NarrowLoraDown<Rows>>& tasks) {
        tasks.need_scratch(sizeof(gpu::NarrowScratch<Rows>));
        const auto add = [&](Span ranks, const Range& all_of_x, int /*part*/) {
          const int first = ranks.begin / kRankTile;
          const Range factors = adapters.down.row_range({plan.factor_group(first), ranks.size})
                                    .gathered({.indexed = true, .whole_groups = true});
          tasks.add({norm.eps, 1.0F / static_cast<float>(x.cols)},
                    Range::table(plan.factor_row(first), ranks.size / kRankTile), in_narrow_chunks(factors),
                    all_of_x, norm.gain.all(), reduced.col_range(ranks));
        };
        each_narrow_task(tasks, reduced.cols, narrow_x_chunks(tasks, x, Rows), narrow_task_tiles(tasks),
                         {{0, x.cols}}, add);
      });
    });
    return reduced;
  }

  // A core finishes the columns whose base product it made, in one task if it can hold them.
  template <class Handler>
  void add_narrow_up(Graph& graph, Value reduced, Value base, Value y) const {
    graph.add<Handler>(name, [*this, reduced, base, y](Tasks<Handler>& tasks) {
      constexpr int kMostTiles = 32;
      for (int share = 0; const Span mine : narrow_shares(base.cols, tasks.cores())) {
        tasks.begin_share(share++);
        for (int first = mine.begin; first < mine.end(); first += kMostTiles) {
          const Span cols = Span{first, kMostTiles}.clipped(mine.end()).scaled(kWeightGroup);
          tasks.add(up_args(cols), Range::table(plan.row_tiles(), kNarrowRows + 1), up_matrices(0, cols),
                    reduced.all().on(Flow::kSmall), base.col_range(cols), y.col_range(y_cols(cols)));
        }
      }
    });
  }

  Value add_wide_down(Graph& graph) const {
    const Value reduced =
        graph.result(name + ".lora", plan.blocks() * kBlockRows, plan.parts() * plan.depth() * kRankTile);
    graph.add<WideLoraDown>(name + ".lora", [*this, reduced](Tasks<WideLoraDown>& tasks) {
      tasks.need_scratch(sizeof(GpuDown::Scratch));
      for (int index = 0; index < plan.factor_lists(); ++index) {
        const int list = plan.factor_list(index);
        tasks.add({}, Range::table(list),
                  adapters.down.all()
                      .in_groups(kRankTile)
                      .in_chunks(kRankTile, kDownChunkCols)
                      .gathered(listed_groups<BlockFactor>(list, offsetof(BlockFactor, matrix))),
                  x.all()
                      .in_groups(kBlockRows)
                      .in_chunks(kBlockRows, kDownChunkCols)
                      .gathered(listed_groups<BlockFactor>(list, offsetof(BlockFactor, block))),
                  reduced.all().covering(Coverage::kSparse));
      }
    });
    return reduced;
  }

  template <class Handler>
  void add_wide_up(Graph& graph, Value reduced, Value base, Value y) const {
    graph.add<Handler>(name, [*this, reduced, base, y](Tasks<Handler>& tasks) {
      const int chunks = ceil_div(base.cols, kUpChunkCols);
      const int col_blocks = std::clamp(tasks.cores() / plan.blocks(), 1, chunks);
      for (int block = 0; block < plan.blocks(); ++block)
        for (int col_block = 0; col_block < col_blocks; ++col_block) {
          const Span whole = Span{block, 1}.scaled(kBlockRows), rows = whole.clipped(base.rows);
          const Span cols =
              Span{0, chunks}.part(col_block, col_blocks).scaled(kUpChunkCols).clipped(base.cols);
          tasks.add(up_args(cols), Range::table(plan.use_list(block)), up_matrices(block, cols),
                    reduced.row_range(whole),
                    base.at(rows, cols).in_groups(kBlockRows).in_chunks(kBlockRows, kUpChunkCols),
                    y.at(rows, y_cols(cols)));
        }
    });
  }
};

}  // namespace

Value adapted_linear(Graph& graph, const std::string& name, Value x, Value weight, LinearOptions options,
                     const LoraPlan& plan, const LoraOperands& adapters) {
  const auto [period, second, third] = adapters.map;
  require(x.rows == plan.rows() && adapters.down.cols == x.cols && adapters.up.cols == weight.rows &&
              !(options.gate && options.add),
          "{}: the adapters' plan or pools do not suit the product", name);
  require(plan.parts() <= kMostParts && weight.rows % kWeightGroup == 0 && (period | second | third) % 8 == 0,
          "{}: adapters need a multiple of {} outputs, from at most {} parts in runs of a multiple of 8",
          name, kWeightGroup, kMostParts);
  // A wide product normalizes first. The base product reads that too, unless it must give the bits that it
  // gives in a step without adapters.
  Projection projection{name, x, options.norm, std::exchange(options.gate, false), plan, adapters};
  if (!plan.is_narrow() && options.norm.gain) {
    const Norm norm = std::exchange(projection.norm, {});
    projection.x = rms_norm(graph, name + ".norm", x, norm.gain, norm.eps);
    if (!graph.schedule().deterministic) x = projection.x, options.norm = {};
  }
  const bool gelu = std::exchange(options.gelu, false);
  const size_t first_node = graph.nodes().size();
  const Value reduced =
      plan.is_narrow() ? projection.add_narrow_down(graph) : projection.add_wide_down(graph);
  // Bias and addend commute with the adapters' term, so the base product keeps them.
  options.keeps_k_whole = true;
  const Value base = linear(graph, name + ".base", x, weight, options);
  const Value y = graph.result(name, x.rows, projection.y_cols({0, base.cols}).size);
  if (plan.is_narrow()) {
    gelu ? projection.add_narrow_up<NarrowLoraUp<true>>(graph, reduced, base, y)
         : projection.add_narrow_up<NarrowLoraUp<>>(graph, reduced, base, y);
    graph.join_phase(first_node);
    if (const int cores = graph.machine().cores; cores >= kFewestDividedCores) {
      const int apart = side_cores(plan.factors(), 1, weight.rows / kWeightGroup, cores);
      const int down = static_cast<int>(first_node), nodes = static_cast<int>(graph.nodes().size());
      graph.confine({down, 1}, {cores - apart, apart});
      graph.confine({down + 1, nodes - down - 1}, {0, cores - apart});
    }
  } else {
    gelu ? projection.add_wide_up<WideLoraUp<true>>(graph, reduced, base, y)
         : projection.add_wide_up<WideLoraUp<>>(graph, reduced, base, y);
  }
  return y;
}

}  // namespace vdcores
