#include "ops/linear/wide.h"

#include <algorithm>
#include <bit>

#include "ops/linear/finish.h"
#include "ops/linear/operands.h"
#include "ops/reduce.h"
#include "ops/rms_norm.h"

namespace vdcores {
namespace {

template <class Handler>
void lower_finish(Tasks<Handler>& tasks, const LinearOperands& operands, const WideTiling& tiling,
                  Value products, Value next_gain, const WideResults& results, bool groups_addend) {
  const auto& [x, weight, y, options] = operands;
  const int rows = tiling.finish_rows, width = tiling.height, chunk_cols = tiling.finish_chunk_tiles * width;
  const int group = tasks.machine().tensor_cores ? rows : 1;
  const bool is_plain = group == gpu::PlainFinish::kRows && !options.gate && !options.bias &&
                        (groups_addend || !options.add) && y.cols % Octet::kSize == 0;
  const FinishArgs args{tiling.parts,
                        width,
                        std::countr_zero(static_cast<unsigned>(rows)),
                        options.gate,
                        tiling.finish_chunk_tiles,
                        is_plain};
  tasks.need_scratch(sizeof(typename Handler::Scratch));
  for (int row = 0; row < y.rows; row += rows)
    for (int block = 0; block < tiling.finish_col_blocks; ++block) {
      const Span some = Span{row, rows}.clipped(y.rows),
                 mine = Span{0, tiling.tiles}.part(block, tiling.finish_col_blocks);
      const Span weight_rows = mine.scaled(width).clipped(weight.rows), cols = operands.y_cols(weight_rows);
      const Range parts = products.at(some, mine.scaled(args.parts * width));
      tasks.add(args, parts.in_groups(group).in_chunks(rows, args.parts * chunk_cols),
                options.add.at(some, cols)
                    .in_groups(groups_addend ? group : 1)
                    .in_chunks(rows, operands.y_cols({0, chunk_cols}).size),
                options.bias.col_range(weight_rows), next_gain.col_range(cols), y.at(some, cols),
                results.gained.at(some, cols), results.squares.at(some, {2 * block, 2}));
    }
}

/// The share of task `index` of `count`. Each `together` in a row go to neighbouring cores.
int share_of(int index, int count, int together, int cores) {
  if (count >= cores || together == 1) return index % cores;
  return (ceil_div((index / together + 1) * (cores / together), ceil_div(count, together)) - 1) * together +
         index % together;
}

/// What one task multiplies.
struct ProductTile {
  int index, part;
  Span rows, weight_rows;
  Range weights, x;
};

// Tasks that run at the same time share their weights, which so come from memory once. Neighbours share x.
template <class Add>
void each_product_tile(TaskList& tasks, const LinearOperands& operands, const WideTiling& tiling,
                       int block_rows, Add add) {
  const auto& [x, weight, y, options] = operands;
  const int k_step = options.format == WeightFormat::kBf16 ? gpu::kWideChunkCols : formats::kBlockCols;
  const int chunk_cols = wide_chunk_cols(options.format, block_rows) * (gpu::kWideTileRows / tiling.height);
  const Span k_steps{0, ceil_div(x.cols, k_step)};
  const auto k_of = [&](int part) {
    if (!tasks.schedule().deterministic) return k_steps.part(part, tiling.parts).scaled(k_step);
    return Span{part, 1}.scaled(ordered_part_cols(tasks.machine(), tasks.schedule(), x.cols, weight.rows));
  };
  const int together = tasks.machine().pairs_cores() && tasks.cores() % 2 == 0 ? 2 : 1;
  const int count = tiling.tiles * tiling.parts * tiling.row_blocks;
  for (int first = 0, added = 0; first < tiling.tiles; first += together)
    for (int part = 0; part < tiling.parts; ++part)
      for (int block = 0; block < tiling.row_blocks; ++block)
        for (int tile = first; tile < lesser(first + together, tiling.tiles); ++tile) {
          const Span k = k_of(part).clipped(x.cols);
          const Span rows = Span{block, 1}.scaled(block_rows).clipped(x.rows);
          const Span weight_rows = Span{tile, 1}.scaled(tiling.height).clipped(weight.rows);
          tasks.begin_share(share_of(added++, count, together, tasks.cores()));
          add({tile, part, rows, weight_rows,
               operands.weights(weight_rows, k, tiling.height, chunk_cols).on(Flow::kBulk),
               wide_x_chunks(tasks.machine(), x.at(rows, k), block_rows)});
        }
}

template <int Rows>
void add_product(Graph& graph, const std::string& name, const LinearOperands& operands, Value squares,
                 const WideTiling& tiling) {
  std::string variant;
  formats::with_format(operands.options.format, [&]<class Format>() {
    variant = operands.options.gelu ? handler_name<WideProduct<Rows, Format, true>>()
                                    : handler_name<WideProduct<Rows, Format>>();
  });
  const auto lower = [=](Tasks<WideProduct<Rows>>& tasks) {
    const LinearOptions& options = operands.options;
    const WideArgs args{options.gate, options.format, options.norm.eps,
                        1.0F / static_cast<float>(operands.x.cols), options.gelu};
    tasks.need_scratch(sizeof(typename WideProduct<Rows>::Scratch));
    each_product_tile(tasks, operands, tiling, Rows, [&](const ProductTile& tile) {
      const Span cols = operands.y_cols(Span{tile.index * tiling.parts + tile.part, 1}.scaled(tiling.height));
      tasks.add(args, tile.weights, tile.x,
                squares.row_range(tile.rows).in_groups(x_group(tasks.machine(), Rows)),
                operands.row_factors(tile.weight_rows), options.bias.col_range(tile.weight_rows),
                operands.y.at(tile.rows, cols.clipped(operands.y.cols)));
    });
  };
  graph.add<WideProduct<Rows>>(name, lower, variant);
}

/// `results` has a pair of squares for each tile.
template <int Rows>
void add_adding_product(Graph& graph, const std::string& name, const LinearOperands& operands,
                        Value next_gain, const WideTiling& tiling, const WideResults& results) {
  constexpr int kChunkRows = Rows / gpu::kAddendChunks;
  std::string variant;
  formats::with_format(operands.options.format,
                       [&]<class Format>() { variant = handler_name<AddingProduct<Rows, Format>>(); });
  const auto lower = [=](Tasks<AddingProduct<Rows>>& tasks) {
    const LinearOptions& options = operands.options;
    tasks.need_scratch(sizeof(typename AddingProduct<Rows>::Scratch));
    each_product_tile(tasks, operands, tiling, Rows, [&](const ProductTile& tile) {
      const Span rows = tile.rows, cols = tile.weight_rows;
      tasks.add({options.format}, tile.weights, tile.x,
                options.add.at(rows, cols).in_groups(kChunkRows).in_chunks(kChunkRows, gpu::kWideTileRows),
                operands.row_factors(cols), options.bias.col_range(cols), next_gain.col_range(cols),
                results.y.at(rows, cols), results.gained.at(rows, cols),
                results.squares.at(rows, {2 * tile.index, 2}));
    });
  };
  graph.add<AddingProduct<Rows>>(name, lower, variant);
}

WideTiling cut_into_tiles(const Machine& machine, const Schedule& schedule, const ProductShape& shape) {
  constexpr int kMostParts = 8, kShortestPart = 256;
  const int cores = schedule.cores_on(machine), block_tiles = ceil_div(shape.weight_rows, gpu::kWideTileRows);
  const int most_rows = schedule.tile_rows > 0
                            ? static_cast<int>(std::bit_ceil(greater<unsigned>(16, schedule.tile_rows)))
                            : widest_tile(machine);
  WideTiling tiling{.block_rows = lesser(shape.rows, most_rows),
                    .row_blocks = ceil_div(shape.rows, most_rows)};
  // Too few tiles to go round are cut along k as well. Of a tiling, only those cuts change a sum's bits.
  int parts =
      std::clamp(cores / (block_tiles * tiling.row_blocks), schedule.split == Split::kK ? 2 : 1, kMostParts);
  // Short parts that are unequal cost more than lower tiles do.
  while (parts > kMostParts / 2 && shape.k % (parts * formats::kBlockCols) != 0) --parts;
  if (schedule.k_splits > 0) parts = schedule.k_splits;
  tiling.parts = schedule.split == Split::kRows ? 1 : std::clamp(parts, 1, ceil_div(shape.k, kShortestPart));
  if (schedule.deterministic)
    tiling.parts = ceil_div(shape.k, ordered_part_cols(machine, schedule, shape.k, shape.weight_rows));

  // Lower tiles fill the last wave. The widest are bound by the tensor cores, for which a low tile is as much
  // work as a full one, so over several waves those stay full.
  const int tasks_of_tile = tiling.parts * tiling.row_blocks;
  const int places = greater(1, round_up(block_tiles * tasks_of_tile, cores) / tasks_of_tile);
  const bool stays_full =
      machine.tensor_cores && tiling.block_rows > kWidestTile / 2 && block_tiles * tasks_of_tile > cores;
  const int tile = schedule.tile > 0 ? schedule.tile
                   : stays_full      ? gpu::kWideTileRows
                                     : ceil_div(shape.weight_rows, places);
  tiling.height = lesser(gpu::kWideTileRows, round_up(tile, kWeightGroup));
  tiling.tiles = ceil_div(shape.weight_rows, tiling.height);
  return tiling;
}

void cut_finish(WideTiling& tiling, int cores, const ProductShape& shape) {
  constexpr int kMostFinishRows = gpu::PlainFinish::kRows, kMostHeldCols = 4096;
  const int tile_bytes = tiling.parts * tiling.height * (shape.rounds_parts ? 2 : 4);
  tiling.finish_rows = static_cast<int>(
      std::bit_floor(static_cast<unsigned>(std::clamp(kChunkBytes / tile_bytes, 1, kMostFinishRows))));
  tiling.finish_chunk_tiles =
      greater(1, kChunkBytes / tiling.finish_rows / greater(tile_bytes, tiling.height * 4));
  tiling.finish_col_blocks = lesser(tiling.tiles, greater(cores / ceil_div(shape.rows, tiling.finish_rows),
                                                          ceil_div(shape.weight_rows, kMostHeldCols)));
}

}  // namespace

// A card with little shared memory would have one slot for the widest tile's x, and wait for every chunk.
int widest_tile(const Machine& machine) {
  constexpr int kWidestTileBytes = 128 << 10;
  return machine.shared_bytes < kWidestTileBytes ? kWidestTile / 2 : kWidestTile;
}

Range wide_x_chunks(const Machine& machine, const Range& x, int rows) {
  return x.in_groups(x_group(machine, rows)).in_chunks(rows, gpu::wide_x_cols(rows));
}

// A chunk is a copy for each tile, and where memory bounds the product, issuing those must not.
int wide_chunk_cols(WeightFormat format, int rows) {
  const FormatInfo info = FormatInfo::of(format);
  if (info.is_plain() || (info.words == 3 && rows > 64)) return gpu::kWideChunkCols;
  return info.words == 1 ? 2 * formats::kBlockCols : formats::kBlockCols;
}

int narrow_rows(const Machine& machine, const Schedule& schedule) {
  // A CPU gains nothing from a narrow product that sums as a wide one does.
  if (!machine.tensor_cores) return schedule.deterministic ? 0 : kNarrowRows;
  // At 32 rows, every SM reading all of x costs more than the wide product's second operator.
  return schedule.narrow_rows > 0 ? lesser(schedule.narrow_rows, kMostNarrowRows) : kMostNarrowRows;
}

std::optional<WideTiling> wide_tiling(const Machine& machine, const Schedule& schedule,
                                      const ProductShape& shape) {
  const bool asks_for_high_tiles =
      schedule.tile > gpu::kWideTileRows / 2 && shape.rows > kNarrowRows && schedule.narrow_rows == 0;
  if (shape.rows <= narrow_rows(machine, schedule) && schedule.split != Split::kK && !asks_for_high_tiles)
    return {};
  WideTiling tiling = cut_into_tiles(machine, schedule, shape);
  // The product stores whole pairs, so an odd last column needs the second operator too.
  const bool is_whole = tiling.parts == 1 && shape.weight_rows % 2 == 0;
  // Only a model's values are sure of the stores for this, and a deterministic sum is rounded as parts are.
  const bool may_add = is_whole && machine.tensor_cores && shape.rounds_parts && !schedule.deterministic;
  tiling.adds_in_tiles =
      may_add && shape.has_addend && !shape.has_norm && !shape.gate && tiling.block_rows > kWidestTile / 4;
  tiling.is_finished_apart =
      !is_whole || (shape.has_addend && !tiling.adds_in_tiles) || (shape.has_bias && !may_add);
  cut_finish(tiling, schedule.cores_on(machine), shape);
  return tiling;
}

WideResults wide_linear(Graph& graph, const std::string& name, Value x, Value weight,
                        const LinearOptions& options, const WideTiling& tiling, const SplitNorms& norms) {
  WideResults results{graph.result(name, x.rows, options.gate ? weight.rows / 2 : weight.rows)};
  Value squares = norms.squares;
  if (options.norm.gain && graph.schedule().deterministic && graph.machine().tensor_cores) {
    const BegunNorm norm = begin_norm(graph, name + ".norm", x, options.norm.gain);
    x = norm.gained, squares = norm.squares;
  } else if (options.norm.gain) {
    x = rms_norm(graph, name + ".norm", x, options.norm.gain, options.norm.eps);
  }
  const LinearOperands operands{x, weight, results.y, options};
  if (norms.next_gain) {
    results.gained = graph.result(name + ".gained", x.rows, results.y.cols);
    results.squares = graph.result(name + ".squares", x.rows,
                                   2 * (tiling.adds_in_tiles ? tiling.tiles : tiling.finish_col_blocks));
  }
  if (tiling.adds_in_tiles) {
    with_variant<128, kWidestTile>(tiling.block_rows, [&]<int Rows>() {
      add_adding_product<Rows>(graph, name, operands, norms.next_gain, tiling, results);
    });
    // They would be too many for the next product's tasks to hold.
    if (results.squares)
      results.squares = reduce_rows(graph, name + ".norm", Reduction::kSum, results.squares);
    return results;
  }

  LinearOperands product = operands;
  if (tiling.is_finished_apart) {
    product.y = graph.result(name + ".parts", x.rows, tiling.tiles * tiling.parts * tiling.height);
    product.options = {.norm = options.norm, .format = options.format};
  }
  with_variant<16, 32, 64, 128, kWidestTile>(
      tiling.block_rows, [&]<int Rows>() { add_product<Rows>(graph, name, product, squares, tiling); });
  if (!tiling.is_finished_apart) return results;

  // A task has few stores, so a user's values are not asked for in yet another form.
  const bool groups_addend = graph.is_tuned() && options.add && !graph.is_external(options.add);
  const auto lower = [=](auto& tasks) {
    lower_finish(tasks, operands, tiling, product.y, norms.next_gain, results, groups_addend);
  };
  const auto add_finish = [&]<class Part>() {
    options.gelu ? graph.add<FinishProduct<Part, true>>(name, lower)
                 : graph.add<FinishProduct<Part>>(name, lower);
  };
  options.rounds_parts ? add_finish.operator()<bf16>() : add_finish.operator()<float>();
  return results;
}

}  // namespace vdcores
