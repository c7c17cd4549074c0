#include "ops/linear/linear.h"

#include <algorithm>
#include <bit>

#include "ops/linear/narrow.h"
#include "ops/linear/wide.h"
#include "ops/rms_norm.h"

namespace vdcores {
namespace {

constexpr int kSlotBytes = 16384;
constexpr int kMostPlainTiles = 32;  // in a narrow task without tensor cores, which norms x anew

struct Operands {
  Value x, weight, y;
  LinearOptions options;

  /// The result's columns that these weight rows make.
  Span y_cols(Span weight_rows) const {
    return options.gate ? Span{weight_rows.begin / 2, weight_rows.size / 2} : weight_rows;
  }
};

/// Calls `add.template operator()<V>()` for the first variant V that is at least `rows`, or the last.
template <int Variant, int... Larger, class Add>
void with_variant(int rows, Add add) {
  if constexpr (sizeof...(Larger) > 0)
    if (rows > Variant) return with_variant<Larger...>(rows, add);
  add.template operator()<Variant>();
}

/// The row group in which a product for up to `rows` rows reads x.
int x_group(const Machine& machine, int rows) { return machine.tensor_cores ? rows : 1; }

// Every core gets an equal run of tiles, and takes a few at a time along all of k.
template <int Rows>
void lower_narrow(Tasks<NarrowLinear<Rows>>& tasks, const Operands& operands) {
  const auto& [x, weight, y, options] = operands;
  const int wanted_bytes = tasks.schedule().small_chunk_bytes > 0 ? tasks.schedule().small_chunk_bytes
                           : Rows <= 2                            ? 4096
                                                                  : 8192;
  const int x_chunk_cols = round_up(ceil_div(wanted_bytes, Rows * 2), gpu::kNarrowChunkCols);
  const typename NarrowLinear<Rows>::Args args{options.norm.eps, 1.0F / static_cast<float>(x.cols),
                                               options.gate};
  tasks.need_scratch(sizeof(typename gpu::NarrowProduct<Rows>::Scratch));

  const int tile = tasks.schedule().tile;
  const int most = tasks.machine().tensor_cores ? gpu::kNarrowTiles : kMostPlainTiles;
  const int at_once = tile > 0 ? lesser(ceil_div(tile, kWeightGroup), most) : most;
  for (int share = 0; const Span mine : narrow_shares(weight.rows, tasks.cores())) {
    tasks.begin_share(share++);
    for (int first = mine.begin; first < mine.end(); first += at_once) {
      const Span rows = Span{first, at_once}.clipped(mine.end()).scaled(kWeightGroup).clipped(weight.rows);
      const Span cols = operands.y_cols(rows);
      tasks.add(args,
                weight.row_range(rows).in_groups(kWeightGroup).in_chunks(kWeightGroup, gpu::kNarrowChunkCols),
                x.all().in_groups(x_group(tasks.machine(), Rows)).in_chunks(Rows, x_chunk_cols),
                options.norm.gain.all(), options.bias.col_range(rows), options.add.col_range(cols),
                y.col_range(cols));
    }
  }
}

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

// Tasks that run at the same time share their weights, which so come from memory once.
template <int Rows>
void lower_wide(Tasks<WideProduct<Rows>>& tasks, const Operands& operands, const WideTiling& tiling) {
  const auto& [x, weight, y, options] = operands;
  const int x_chunk_cols = greater(gpu::kWideChunkCols, kSlotBytes / (Rows * 2));
  int added = 0;
  for (int tile = 0; tile < tiling.tiles; ++tile)
    for (int part = 0; part < tiling.parts; ++part)
      for (int block = 0; block < tiling.row_blocks; ++block) {
        const Span weight_rows = Span{tile, 1}.scaled(tiling.height).clipped(weight.rows);
        const Span k = Span{0, ceil_div(x.cols, gpu::kWideChunkCols)}
                           .part(part, tiling.parts)
                           .scaled(gpu::kWideChunkCols)
                           .clipped(x.cols);
        const Span rows = Span{block, 1}.scaled(Rows).clipped(x.rows);
        const Span cols =
            operands.y_cols(Span{tile * tiling.parts + part, 1}.scaled(tiling.height)).clipped(y.cols);
        tasks.begin_share(added++ % tasks.cores());
        tasks.add(
            {options.gate},
            weight.at(weight_rows, k).in_groups(kWeightGroup).in_chunks(tiling.height, gpu::kWideChunkCols),
            x.at(rows, k).in_groups(x_group(tasks.machine(), Rows)).in_chunks(Rows, x_chunk_cols),
            y.at(rows, cols));
      }
}

void lower_finish(Tasks<FinishProduct>& tasks, const Operands& operands, Value products,
                  const WideTiling& tiling) {
  constexpr int kUnsplitWidth = 512, kMostRows = 8, kMostBiasCols = 2048;
  const auto& [x, weight, y, options] = operands;
  const int width = tiling.parts > 1 ? tiling.height : kUnsplitWidth, chunk_cols = tiling.parts * width;
  const int chunk_rows = std::clamp(kSlotBytes / (chunk_cols * 4), 1, kMostRows);
  const int chunks = ceil_div(weight.rows, width), row_blocks = ceil_div(y.rows, chunk_rows);
  const int fewest_blocks = options.bias ? ceil_div(weight.rows, kMostBiasCols) : 1;
  const int col_blocks = lesser(chunks, greater(fewest_blocks, tasks.cores() / row_blocks));
  for (int row = 0; row < y.rows; row += chunk_rows)
    for (int block = 0; block < col_blocks; ++block) {
      const Span rows = Span{row, chunk_rows}.clipped(y.rows), mine = Span{0, chunks}.part(block, col_blocks);
      const Span weight_rows = mine.scaled(width).clipped(weight.rows), cols = operands.y_cols(weight_rows);
      tasks.add(
          {tiling.parts, width, options.gate},
          products.at(rows, mine.scaled(chunk_cols).clipped(products.cols)).in_chunks(chunk_rows, chunk_cols),
          options.add.at(rows, cols).in_chunks(chunk_rows, operands.y_cols({0, width}).size),
          options.bias.col_range(weight_rows), y.at(rows, cols));
    }
}

void add_wide(Graph& graph, const std::string& name, Operands operands) {
  auto& [x, weight, y, options] = operands;
  if (options.norm.gain) x = rms_norm(graph, name + ".norm", x, options.norm.gain, options.norm.eps);
  const WideTiling tiling(graph.machine(), graph.schedule().of(name), x, weight);
  // The product stores whole pairs, so an odd last column needs the second operator too.
  const bool is_direct = tiling.parts == 1 && !options.bias && !options.add && y.cols % 2 == 0;
  Operands product = operands;
  if (!is_direct) {
    product.y = graph.result(name + ".parts", x.rows, tiling.tiles * tiling.parts * tiling.height);
    product.options = {};
  }
  with_variant<16, 32, 64, 128, WideTiling::kMostRows>(x.rows, [&]<int Rows>() {
    graph.add<WideProduct<Rows>>(name, [=](auto& tasks) { lower_wide(tasks, product, tiling); });
  });
  if (!is_direct)
    graph.add<FinishProduct>(name, [=](auto& tasks) { lower_finish(tasks, operands, product.y, tiling); });
}

}  // namespace

std::vector<Span> narrow_shares(int weight_rows, int cores) {
  const int tiles = ceil_div(weight_rows, kWeightGroup), count = lesser(tiles, cores);
  std::vector<Span> shares(count);
  for (int share = 0; share < count; ++share) shares[share] = Span{0, tiles}.part(share, count);
  return shares;
}

Value linear(Graph& graph, const std::string& name, Value x, Value weight, const LinearOptions& options) {
  require(x.cols == weight.cols && x.cols % 16 == 0,
          "{}: '{}' has {} columns and '{}' has {}; they must be the same multiple of 16", name,
          graph.name_of(x), x.cols, graph.name_of(weight), weight.cols);
  require(!options.gate || weight.rows % kWeightGroup == 0,
          "{}: a gated weight needs a multiple of {} rows, not {}", name, kWeightGroup, weight.rows);
  const int cols = options.gate ? weight.rows / 2 : weight.rows;
  const auto check_shape = [&](Value value, int rows, int wanted_cols) {
    if (value && (value.rows != rows || value.cols != wanted_cols))
      refuse("{}: '{}' is {} x {}, and should be {} x {}", name, graph.name_of(value), value.rows, value.cols,
             rows, wanted_cols);
  };
  check_shape(options.norm.gain, 1, x.cols);
  check_shape(options.bias, 1, weight.rows);
  check_shape(options.add, x.rows, cols);

  const Operands operands{x, weight, graph.result(name, x.rows, cols), options};
  if (x.rows > kNarrowRows || graph.schedule().of(name).split == Split::kK) {
    add_wide(graph, name, operands);
  } else {
    with_variant<1, 2, 4, kNarrowRows>(x.rows, [&]<int Rows>() {
      graph.add<NarrowLinear<Rows>>(name, [=](auto& tasks) { lower_narrow(tasks, operands); });
    });
  }
  return operands.y;
}

}  // namespace vdcores
