#include "ops/linear/linear.h"

#include "ops/linear/operands.h"

namespace vdcores {

Value weight_constant(Graph& graph, const std::string& name, int rows, int cols, WeightFormat format) {
  return {graph.constant(name, FormatInfo::of(format).layout(rows, cols)).id, rows, cols};
}

Range LinearOperands::weights(Span rows, Span cols, int chunk_rows, int chunk_cols) const {
  const FormatInfo format = FormatInfo::of(options.format);
  const int begin = format.stored_cols(cols.begin);
  return weight.at(format.stored(rows), {begin, format.padded_cols(cols.end()) - begin})
      .in_groups(format.stored_rows)
      .in_chunks(format.stored({0, chunk_rows}).size, format.stored_cols(chunk_cols));
}

Range LinearOperands::row_factors(Span rows) const {
  const FormatInfo format = FormatInfo::of(options.format);
  if (!format.has_row_factor) return {};
  const int begin = format.padded_cols(weight.cols);
  return weight.at(format.stored(rows), {begin, format.layout(weight.rows, weight.cols).cols - begin})
      .in_groups(format.stored_rows);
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

  const ProductShape shape{.rows = x.rows,
                           .k = x.cols,
                           .weight_rows = weight.rows,
                           .gate = options.gate,
                           .has_norm = static_cast<bool>(options.norm.gain),
                           .has_bias = static_cast<bool>(options.bias),
                           .has_addend = static_cast<bool>(options.add),
                           .rounds_parts = options.rounds_parts};
  if (const std::optional<WideTiling> tiling = wide_tiling(graph.machine(), graph.schedule().of(name), shape))
    return wide_linear(graph, name, x, weight, options, *tiling).y;
  const LinearOperands operands{x, weight, graph.result(name, x.rows, cols), options};
  add_narrow_linear(graph, name, operands);
  return operands.y;
}

}  // namespace vdcores
