#include "ops/linear/wide.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <utility>

#include "ops/linear/finish.h"
#include "ops/linear/operands.h"
#include "ops/rms_norm.h"

namespace vdcores {
namespace {

/// How a wide product is cut.
struct WideTiling {
  static constexpr int kMostRows = 256, kMostParts = 8, kShortestPart = 256;

  WideTiling(const Machine& machine, const Schedule& schedule, Value x, Value weight)
      : row_blocks(ceil_div(x.rows, kMostRows)) {
    const int cores = schedule.cores_on(machine),
              full_tiles = ceil_div(weight.rows, gpu::kWideTileRows) * row_blocks;
    // Too few tiles to go round are cut along k as well.
    const int enough = std::clamp(cores / full_tiles, schedule.split == Split::kK ? 2 : 1, kMostParts);
    const int wanted = schedule.k_splits > 0 ? schedule.k_splits : enough;
    parts = schedule.split == Split::kRows ? 1 : std::clamp(wanted, 1, ceil_div(x.cols, kShortestPart));
    // Lower tiles fill the last wave.
    const int places = greater(1, round_up(full_tiles * parts, cores) / (parts * row_blocks));
    const int tile = schedule.tile > 0 ? schedule.tile : ceil_div(weight.rows, places);
    height = lesser(gpu::kWideTileRows, round_up(tile, kWeightGroup));
    tiles = ceil_div(weight.rows, height);
  }

  int row_blocks;
  int parts;   // of k
  int height;  // in weight rows
  int tiles;
};

/// The operator that finishes a product. It offers to begin the norm of a later one, which saves that a hop.
struct Finishing {
  static constexpr int kMostTaskRows = 8, kMostHeldCols = 4096;

  Finishing(const Graph& graph, const LinearOperands& linear, Value parts, const WideTiling& tiling,
            int cores)
      : operands(linear), products(parts) {
    const int tile_bytes = tiling.parts * tiling.height * (linear.options.rounds_parts ? 2 : 4);
    const auto fitting = static_cast<unsigned>(std::clamp(kChunkBytes / tile_bytes, 1, kMostTaskRows));
    args = {tiling.parts, tiling.height, std::countr_zero(std::bit_floor(fitting)), linear.options.gate};
    group = graph.machine().tensor_cores ? task_rows() : 1;
    // A task has few stores, so a user's values are not asked for in yet another form.
    const Value addend = linear.options.add;
    addend_group = graph.is_tuned() && addend && !graph.is_external(addend) ? group : 1;
    chunk_tiles = greater(1, kChunkBytes / task_rows() / greater(tile_bytes, tiling.height * 4));
    tiles = tiling.tiles;
    col_blocks = lesser(tiles, greater(cores / ceil_div(linear.y.rows, task_rows()),
                                       ceil_div(linear.weight.rows, kMostHeldCols)));
  }

  int task_rows() const { return 1 << args.row_shift; }

  template <class Handler>
  void lower(Tasks<Handler>& tasks) const {
    const auto& [x, weight, y, options] = operands;
    const int chunk_cols = chunk_tiles * args.width;
    tasks.need_scratch(sizeof(typename Handler::Scratch));
    for (int row = 0; row < y.rows; row += task_rows())
      for (int block = 0; block < col_blocks; ++block) {
        const Span some = Span{row, task_rows()}.clipped(y.rows),
                   mine = Span{0, tiles}.part(block, col_blocks);
        const Span weight_rows = mine.scaled(args.width).clipped(weight.rows),
                   cols = operands.y_cols(weight_rows);
        const Range parts = products.at(some, mine.scaled(args.parts * args.width));
        tasks.add(args, parts.in_groups(group).in_chunks(task_rows(), args.parts * chunk_cols),
                  options.add.at(some, cols)
                      .in_groups(addend_group)
                      .in_chunks(task_rows(), operands.y_cols({0, chunk_cols}).size),
                  options.bias.col_range(weight_rows), gain.col_range(cols), y.at(some, cols),
                  gained.at(some, cols), squares.at(some, {2 * block, 2}));
      }
  }

  LinearOperands operands;
  Value products;
  FinishArgs args{};
  int group = 1, addend_group = 1, chunk_tiles = 0, tiles = 0, col_blocks = 0;
  Value gain, gained, squares;  // once the offer is taken
};

/// Replaces x by its norm. Or only by x times the gain, and then returns the squares that complete it.
Value normalize(Graph& graph, const std::string& name, Value& x, const Norm& norm) {
  const auto* offer = graph.offer_of<std::shared_ptr<Finishing>>(x);
  if (offer == nullptr || (*offer)->gain || !graph.is_constant(norm.gain)) {
    x = rms_norm(graph, name + ".norm", x, norm.gain, norm.eps);
    return {};
  }
  const std::shared_ptr<Finishing> writer = *offer;
  writer->gain = norm.gain;
  x = writer->gained = graph.result(name + ".gained", x.rows, x.cols);
  return writer->squares = graph.result(name + ".squares", x.rows, 2 * writer->col_blocks);
}

// Tasks that run at the same time share their weights, which so come from memory once.
template <int Rows>
void lower_product(Tasks<WideProduct<Rows>>& tasks, const LinearOperands& operands, Value squares,
                   const WideTiling& tiling) {
  const auto& [x, weight, y, options] = operands;
  const int group = x_group(tasks.machine(), Rows);
  const int x_chunk_cols = greater(gpu::kWideChunkCols, kChunkBytes / (Rows * 2));
  const Span k_chunks{0, ceil_div(x.cols, gpu::kWideChunkCols)};
  tasks.need_scratch(sizeof(typename WideProduct<Rows>::Scratch));
  int added = 0;
  for (int tile = 0; tile < tiling.tiles; ++tile)
    for (int part = 0; part < tiling.parts; ++part)
      for (int block = 0; block < tiling.row_blocks; ++block) {
        const Span k = k_chunks.part(part, tiling.parts).scaled(gpu::kWideChunkCols).clipped(x.cols);
        const Span rows = Span{block, 1}.scaled(Rows).clipped(x.rows);
        const Span cols = operands.y_cols(Span{tile * tiling.parts + part, 1}.scaled(tiling.height));
        const Range weights = weight.at(Span{tile, 1}.scaled(tiling.height).clipped(weight.rows), k);
        tasks.begin_share(added++ % tasks.cores());
        // The tensor cores read a whole tile of the slot, however few rows it has.
        tasks.add({options.gate, options.norm.eps, 1.0F / static_cast<float>(x.cols)},
                  weights.in_groups(kWeightGroup).in_chunks(gpu::kWideTileRows, gpu::kWideChunkCols),
                  x.at(rows, k).in_groups(group).in_chunks(Rows, x_chunk_cols),
                  squares.row_range(rows).in_groups(group), y.at(rows, cols.clipped(y.cols)));
      }
}

}  // namespace

void add_wide_linear(Graph& graph, const std::string& name, LinearOperands operands) {
  auto& [x, weight, y, options] = operands;
  const Value squares = options.norm.gain ? normalize(graph, name, x, options.norm) : Value{};
  const Schedule schedule = graph.schedule().of(name);
  const WideTiling tiling(graph.machine(), schedule, x, weight);
  // The product stores whole pairs, so an odd last column needs the second operator too.
  const bool is_direct = tiling.parts == 1 && !options.bias && !options.add && y.cols % 2 == 0;
  LinearOperands product = operands;
  if (!is_direct) {
    product.y = graph.result(name + ".parts", x.rows, tiling.tiles * tiling.parts * tiling.height);
    product.options = {.norm = options.norm};
  }
  with_variant<16, 32, 64, 128, WideTiling::kMostRows>(x.rows, [&]<int Rows>() {
    graph.add<WideProduct<Rows>>(name, [=](auto& tasks) { lower_product(tasks, product, squares, tiling); });
  });
  if (is_direct) return;
  const auto finishing =
      std::make_shared<Finishing>(graph, operands, product.y, tiling, schedule.cores_on(graph.machine()));
  const auto lower = [finishing](auto& tasks) { finishing->lower(tasks); };
  options.rounds_parts ? graph.add<FinishProduct<bf16>>(name, lower)
                       : graph.add<FinishProduct<float>>(name, lower);
  if (graph.is_tuned()) graph.offer(y, finishing);
}

}  // namespace vdcores
