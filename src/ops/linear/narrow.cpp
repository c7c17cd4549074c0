#include "ops/linear/narrow.h"

#include <algorithm>
#include <bit>

#include "ops/linear/narrow_tasks.h"

namespace vdcores {
namespace {

template <int Rows, class Handler>
void lower(Tasks<Handler>& tasks, const LinearOperands& operands) {
  const auto& [x, weight, y, options] = operands;
  const NarrowArgs args{options.norm.eps, 1.0F / static_cast<float>(x.cols), options.gate, options.format,
                        options.gelu};
  each_narrow_task<Rows>(tasks, weight.rows, x, [&](Span rows, const Range& all_of_x) {
    const int chunk_cols = narrow_chunk_cols(tasks, rows.size, all_of_x, operands.options.format);
    const Span cols = operands.y_cols(rows);
    tasks.add(args, operands.weights(rows, {0, operands.x.cols}, kWeightGroup, chunk_cols), all_of_x,
              operands.options.norm.gain.all(), operands.options.bias.col_range(rows),
              operands.options.add.col_range(cols), operands.row_factors(rows), operands.y.col_range(cols));
  });
}

}  // namespace

Range narrow_x_chunks(const TaskList& tasks, Value x, int rows) {
  const int stated = tasks.schedule().small_chunk_bytes, bytes = stated > 0  ? stated
                                                                 : rows <= 2 ? 4096
                                                                             : 8192;
  return x.all()
      .in_groups(x_group(tasks.machine(), rows))
      .in_chunks(rows, round_up(ceil_div(bytes, rows * 2), gpu::kNarrowChunkCols));
}

int narrow_chunk_cols(TaskList& tasks, int weight_rows, const Range& x, WeightFormat format) {
  const int most =
      formats::with_format(format, []<class Format>() { return gpu::NarrowProduct<1, Format>::kMostSteps; });
  // As many steps as leave a chunk for each pair of warps.
  const int all = ceil_div(weight_rows, kWeightGroup) * ceil_div(x.region.cols.size, gpu::kNarrowChunkCols);
  auto steps =
      static_cast<int>(std::bit_floor(static_cast<unsigned>(std::clamp(all / gpu::kNarrowTiles, 1, most))));
  // Teams whose chunks are longer than those of x go through x together, so each needs a slot.
  const int slots = tasks.schedule().bulk_slots, x_steps = x.chunk_cols / gpu::kNarrowChunkCols;
  const bool has_deep_ring =
      tasks.machine().shared_bytes >= kRoomySharedBytes && (slots == 0 || slots >= gpu::kNarrowTiles);
  while (!has_deep_ring && x_steps % steps != 0) steps /= 2;
  if (x_steps % steps != 0) tasks.need_bulk_slots(gpu::kNarrowTiles);
  return steps * gpu::kNarrowChunkCols;
}

std::vector<Span> narrow_shares(int weight_rows, int cores) {
  const int tiles = ceil_div(weight_rows, kWeightGroup), count = lesser(tiles, cores);
  std::vector<Span> shares(count);
  for (int share = 0; share < count; ++share) shares[share] = Span{0, tiles}.part(share, count);
  return shares;
}

void add_narrow_linear(Graph& graph, const std::string& name, const LinearOperands& operands) {
  with_variant<1, 2, 4, 8, 16, kMostNarrowRows>(operands.x.rows, [&]<int Rows>() {
    std::string variant;
    formats::with_format(operands.options.format, [&]<class Format>() {
      variant = operands.options.gelu ? handler_name<NarrowLinear<Rows, Format, true>>()
                                      : handler_name<NarrowLinear<Rows, Format>>();
    });
    graph.add<NarrowLinear<Rows>>(name, [operands](auto& tasks) { lower<Rows>(tasks, operands); }, variant);
  });
}

}  // namespace vdcores
