// What the narrow and the wide lowering of `linear` share.
#pragma once

#include "ops/formats/formats.h"
#include "ops/formats/storage.h"
#include "ops/linear/linear.h"

namespace vdcores {

struct LinearOperands {
  Value x, weight, y;
  LinearOptions options;

  /// The result's columns that these weight rows make.
  Span y_cols(Span weight_rows) const {
    return options.gate ? Span{weight_rows.begin / 2, weight_rows.size / 2} : weight_rows;
  }

  /// These rows and columns of the weight, as its format stores them.
  Range weights(Span rows, Span cols, int chunk_rows, int chunk_cols) const;
  Range row_factors(Span rows) const;
};

void add_narrow_linear(Graph& graph, const std::string& name, const LinearOperands& operands);

/// In a deterministic program, the columns in each part of k but the last, for any number of rows.
int ordered_part_cols(const Machine& machine, const Schedule& schedule, int k, int weight_rows);

/// What a deterministic wide product reads instead of a normed x.
struct BegunNorm {
  Value gained, squares;
};
BegunNorm begin_norm(Graph& graph, const std::string& name, Value x, Value gain);

/// The most rows of x in a wide product's tile, unless the schedule says otherwise.
int widest_tile(const Machine& machine);

/// The chunks of x, and the columns in one of the weights, for a wide product's tiles of `rows` rows.
Range wide_x_chunks(const Machine& machine, const Range& x, int rows);
int wide_chunk_cols(WeightFormat format, int rows);

/// Calls `add.template operator()<V>()` for the first variant V that is at least `rows`, or the last.
template <int Variant, int... Larger, class Add>
void with_variant(int rows, Add add) {
  if constexpr (sizeof...(Larger) > 0)
    if (rows > Variant) return with_variant<Larger...>(rows, add);
  add.template operator()<Variant>();
}

/// The row group in which a product for up to `rows` rows reads x.
inline int x_group(const Machine& machine, int rows) { return machine.tensor_cores ? rows : 1; }

}  // namespace vdcores
