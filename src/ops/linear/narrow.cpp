#include "ops/linear/narrow.h"

#include "ops/linear/narrow_tasks.h"

namespace vdcores {

std::vector<Span> narrow_shares(int weight_rows, int cores) {
  const int tiles = ceil_div(weight_rows, kWeightGroup), count = lesser(tiles, cores);
  std::vector<Span> shares(count);
  for (int share = 0; share < count; ++share) shares[share] = Span{0, tiles}.part(share, count);
  return shares;
}

void add_narrow_linear(Graph& graph, const std::string& name, const LinearOperands& operands) {
  with_narrow_variant(operands.x.rows, [&]<int Rows>() {
    graph.add<NarrowLinear<Rows>>(name, [operands](Tasks<NarrowLinear<Rows>>& tasks) {
      const LinearOptions& options = operands.options;
      each_narrow_task<Rows>(tasks, operands.weight.rows, operands.x, [&](Span rows, const Range& all_of_x) {
        const Span cols = operands.y_cols(rows);
        tasks.add({options.norm.eps, 1.0F / static_cast<float>(operands.x.cols), options.gate},
                  in_narrow_chunks(operands.weight.row_range(rows)), all_of_x, options.norm.gain.all(),
                  options.bias.col_range(rows), options.add.col_range(cols), operands.y.col_range(cols));
      });
    });
  });
}

}  // namespace vdcores
