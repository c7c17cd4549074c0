#include "ops/linear/narrow.h"

#include <algorithm>
#include <bit>

#include "ops/linear/narrow_tasks.h"

namespace vdcores {
namespace {

/// As many steps as leave a chunk for each pair of warps.
int steps_in_chunk(Span rows, int cols, int most_steps) {
  const int steps = ceil_div(rows.size, kWeightGroup) * ceil_div(cols, gpu::kNarrowChunkCols);
  const auto wanted = static_cast<unsigned>(std::clamp(steps / gpu::kNarrowTiles, 1, most_steps));
  return static_cast<int>(std::bit_floor(wanted));
}

template <int Rows, class Handler>
void lower(Tasks<Handler>& tasks, const LinearOperands& operands, int most_steps) {
  const auto& [x, weight, y, options] = operands;
  const NarrowArgs args{options.norm.eps, 1.0F / static_cast<float>(x.cols), options.gate, options.format,
                        options.gelu};
  const int slots = tasks.schedule().bulk_slots;
  const bool has_deep_ring =
      tasks.machine().shared_bytes >= kRoomySharedBytes && (slots == 0 || slots >= gpu::kNarrowTiles);
  each_narrow_task<Rows>(tasks, weight.rows, x, [&](Span rows, const Range& all_of_x) {
    // Teams whose chunks are longer than those of x go through x together, so each needs a slot.
    const int k = operands.x.cols, x_steps = all_of_x.chunk_cols / gpu::kNarrowChunkCols;
    int steps = steps_in_chunk(rows, k, most_steps);
    while (!has_deep_ring && x_steps % steps != 0) steps /= 2;
    if (x_steps % steps != 0) tasks.need_bulk_slots(gpu::kNarrowTiles);
    const Span cols = operands.y_cols(rows);
    tasks.add(args, operands.weights(rows, {0, k}, kWeightGroup, steps * gpu::kNarrowChunkCols), all_of_x,
              operands.options.norm.gain.all(), operands.options.bias.col_range(rows),
              operands.options.add.col_range(cols), operands.row_factors(rows), operands.y.col_range(cols));
  });
}

}  // namespace

std::vector<Span> narrow_shares(int weight_rows, int cores) {
  const int tiles = ceil_div(weight_rows, kWeightGroup), count = lesser(tiles, cores);
  std::vector<Span> shares(count);
  for (int share = 0; share < count; ++share) shares[share] = Span{0, tiles}.part(share, count);
  return shares;
}

void add_narrow_linear(Graph& graph, const std::string& name, const LinearOperands& operands) {
  with_variant<1, 2, 4, 8, 16, kMostNarrowRows>(operands.x.rows, [&]<int Rows>() {
    std::string variant;
    int most_steps = 0;
    formats::with_format(operands.options.format, [&]<class Format>() {
      variant = operands.options.gelu ? handler_name<NarrowLinear<Rows, Format, true>>()
                                      : handler_name<NarrowLinear<Rows, Format>>();
      most_steps = gpu::NarrowProduct<Rows, Format>::kMostSteps;
    });
    graph.add<NarrowLinear<Rows>>(
        name, [operands, most_steps](auto& tasks) { lower<Rows>(tasks, operands, most_steps); }, variant);
  });
}

}  // namespace vdcores
