#include "ops/linear/wide.h"

#include <algorithm>
#include <bit>

#include "ops/linear/finish.h"
#include "ops/linear/operands.h"
#include "ops/rms_norm.h"

namespace vdcores {
namespace {

constexpr int kMostRows = 256;

template <class Handler>
void lower_finish(Tasks<Handler>& tasks, const LinearOperands& operands, const WideTiling& tiling,
                  Value products, Value next_gain, const WideResults& results, bool groups_addend) {
  const auto& [x, weight, y, options] = operands;
  const int rows = tiling.finish_rows, width = tiling.height, chunk_cols = tiling.finish_chunk_tiles * width;
  const int group = tasks.machine().tensor_cores ? rows : 1;
  const FinishArgs args{tiling.parts, width, std::countr_zero(static_cast<unsigned>(rows)), options.gate};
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

// Tasks that run at the same time share their weights, which so come from memory once.
template <int Rows, class Handler>
void lower_product(Tasks<Handler>& tasks, const LinearOperands& operands, Value squares,
                   const WideTiling& tiling) {
  const auto& [x, weight, y, options] = operands;
  const int group = x_group(tasks.machine(), Rows);
  const int chunk_cols = wide_chunk_cols(options.format, Rows);
  const int k_step = options.format == WeightFormat::kBf16 ? chunk_cols : formats::kBlockCols;
  const Span k_steps{0, ceil_div(x.cols, k_step)};
  tasks.need_scratch(sizeof(typename Handler::Scratch));
  int added = 0;
  for (int tile = 0; tile < tiling.tiles; ++tile)
    for (int part = 0; part < tiling.parts; ++part)
      for (int block = 0; block < tiling.row_blocks; ++block) {
        const Span k = k_steps.part(part, tiling.parts).scaled(k_step).clipped(x.cols);
        const Span rows = Span{block, 1}.scaled(Rows).clipped(x.rows);
        const Span cols = operands.y_cols(Span{tile * tiling.parts + part, 1}.scaled(tiling.height));
        const Span weight_rows = Span{tile, 1}.scaled(tiling.height).clipped(weight.rows);
        tasks.begin_share(added++ % tasks.cores());
        // The tensor cores read a whole tile of the slot, however few rows it has.
        tasks.add(
            {options.gate, options.format, options.norm.eps, 1.0F / static_cast<float>(x.cols), options.gelu},
            operands.weights(weight_rows, k, gpu::kWideTileRows, chunk_cols),
            wide_x_chunks(tasks.machine(), x.at(rows, k), Rows), squares.row_range(rows).in_groups(group),
            operands.row_factors(weight_rows), y.at(rows, cols.clipped(y.cols)));
      }
}

}  // namespace

Range wide_x_chunks(const Machine& machine, const Range& x, int rows) {
  return x.in_groups(x_group(machine, rows))
      .in_chunks(rows, greater(gpu::kWideChunkCols, kChunkBytes / (rows * 2)));
}

// A chunk is a copy for each tile, and where memory bounds the product, issuing those must not.
int wide_chunk_cols(WeightFormat format, int rows) {
  const FormatInfo info = FormatInfo::of(format);
  if (info.is_plain() || (info.words == 3 && rows > 64)) return gpu::kWideChunkCols;
  return info.words == 1 ? 2 * formats::kBlockCols : formats::kBlockCols;
}

int narrow_rows(const Machine& machine, const Schedule& schedule) {
  if (schedule.deterministic) return 0;  // the two products sum in different orders
  if (!machine.tensor_cores) return kNarrowRows;
  // At 32 rows, every SM reading all of x costs more than the wide product's second operator.
  return schedule.narrow_rows > 0 ? schedule.narrow_rows : 2 * kNarrowRows;
}

std::optional<WideTiling> wide_tiling(const Machine& machine, const Schedule& schedule,
                                      const ProductShape& shape) {
  constexpr int kMostParts = 8, kShortestPart = 256, kMostFinishRows = 8, kMostHeldCols = 4096;
  if (shape.rows <= narrow_rows(machine, schedule) && schedule.split != Split::kK) return {};
  WideTiling tiling{.row_blocks = ceil_div(shape.rows, kMostRows)};
  const int cores = schedule.cores_on(machine), block_tiles = ceil_div(shape.weight_rows, gpu::kWideTileRows),
            full_tiles = block_tiles * tiling.row_blocks;
  // Too few tiles to go round are cut along k as well. Of a tiling, only those cuts change a sum's bits.
  const int enough = std::clamp(cores / (schedule.deterministic ? block_tiles : full_tiles),
                                schedule.split == Split::kK ? 2 : 1, kMostParts);
  const int wanted = schedule.k_splits > 0 ? schedule.k_splits : enough;
  tiling.parts = schedule.split == Split::kRows ? 1 : std::clamp(wanted, 1, ceil_div(shape.k, kShortestPart));
  // Lower tiles fill the last wave. Higher ones, longer chunks and padded weights gain nothing.
  const int places =
      greater(1, round_up(full_tiles * tiling.parts, cores) / (tiling.parts * tiling.row_blocks));
  const int tile = schedule.tile > 0 ? schedule.tile : ceil_div(shape.weight_rows, places);
  tiling.height = lesser(gpu::kWideTileRows, round_up(tile, kWeightGroup));
  tiling.tiles = ceil_div(shape.weight_rows, tiling.height);

  // The product stores whole pairs, so an odd last column needs the second operator too.
  tiling.is_finished_apart = tiling.parts > 1 || shape.adds || shape.weight_rows % 2 != 0;
  const int tile_bytes = tiling.parts * tiling.height * (shape.rounds_parts ? 2 : 4);
  tiling.finish_rows = static_cast<int>(
      std::bit_floor(static_cast<unsigned>(std::clamp(kChunkBytes / tile_bytes, 1, kMostFinishRows))));
  tiling.finish_chunk_tiles =
      greater(1, kChunkBytes / tiling.finish_rows / greater(tile_bytes, tiling.height * 4));
  tiling.finish_col_blocks = lesser(tiling.tiles, greater(cores / ceil_div(shape.rows, tiling.finish_rows),
                                                          ceil_div(shape.weight_rows, kMostHeldCols)));
  return tiling;
}

WideResults wide_linear(Graph& graph, const std::string& name, Value x, Value weight,
                        const LinearOptions& options, const WideTiling& tiling, const SplitNorms& norms) {
  WideResults results{graph.result(name, x.rows, options.gate ? weight.rows / 2 : weight.rows)};
  if (options.norm.gain) x = rms_norm(graph, name + ".norm", x, options.norm.gain, options.norm.eps);
  const LinearOperands operands{x, weight, results.y, options};
  LinearOperands product = operands;
  if (tiling.is_finished_apart) {
    product.y = graph.result(name + ".parts", x.rows, tiling.tiles * tiling.parts * tiling.height);
    product.options = {.norm = options.norm, .format = options.format};
  }
  with_variant<16, 32, 64, 128, kMostRows>(x.rows, [&]<int Rows>() {
    std::string variant;
    formats::with_format(product.options.format, [&]<class Format>() {
      variant = product.options.gelu ? handler_name<WideProduct<Rows, Format, true>>()
                                     : handler_name<WideProduct<Rows, Format>>();
    });
    graph.add<WideProduct<Rows>>(
        name, [=](auto& tasks) { lower_product<Rows>(tasks, product, norms.squares, tiling); }, variant);
  });
  if (!tiling.is_finished_apart) return results;

  if (norms.next_gain) {
    results.gained = graph.result(name + ".gained", x.rows, results.y.cols);
    results.squares = graph.result(name + ".squares", x.rows, 2 * tiling.finish_col_blocks);
  }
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
