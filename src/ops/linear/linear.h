#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/formats/format.h"
#include "ops/operator.h"

#if VD_HOST
#include "graph/tiling.h"
#endif

namespace vdcores {

/// A gated weight alternates this many gate rows with as many up rows, so that they share a tile.
constexpr int kGateRun = kWeightGroup / 2;
/// Up to this many rows, a product costs the arithmetic of one.
constexpr int kNarrowRows = 8;
/// A narrow product can take this many, with an MMA for each eight.
constexpr int kMostNarrowRows = 16;
/// The most rows of x in a wide product's tile.
constexpr int kWidestTile = 256;
/// From this much shared memory on, the rings have room for large chunks of both x and the weights.
constexpr int kRoomySharedBytes = 200 << 10;

#if VD_HOST
struct Norm {
  Value gain;
  float eps = 0;
};

/// In the order in which they apply.
struct LinearOptions {
  Norm norm;          // RMS norm of the input
  Value bias;         // one row, with a column for each row of the weight
  bool gate = false;  // silu(gate) * up, which halves the columns
  Value add;          // of the result's shape
  /// Whether sums may be rounded to bf16 on their way to the bias, which is quicker for more than eight rows.
  bool rounds_parts = false;
  WeightFormat format = WeightFormat::kBf16;
  bool gelu = false;           // by tanh, in place of the gate's silu
  bool keeps_k_whole = false;  // if it is narrow, so that it is one operator on the cores of `narrow_shares`
};

/// A constant of `rows` by `cols` weights. Unless they are bf16, only `linear` and `gather_weights` can read
/// it.
Value weight_constant(Graph& graph, const std::string& name, int rows, int cols, WeightFormat format);

/// x times the transpose of `weight`. The columns of x are a multiple of 16.
Value linear(Graph& graph, const std::string& name, Value x, Value weight, const LinearOptions& options = {});

/// What decides how a product is cut.
struct ProductShape {
  int rows = 0;  // of x
  int k = 0;
  int weight_rows = 0;
  bool gate = false;
  bool has_norm = false;
  bool has_bias = false;
  bool has_addend = false;
  bool rounds_parts = false;
};

/// The most rows of x for which a product is narrow.
int narrow_rows(const Machine& machine, const Schedule& schedule);

/// Nothing for a narrow product. `schedule` has the product's own options.
std::optional<WideTiling> wide_tiling(const Machine& machine, const Schedule& schedule,
                                      const ProductShape& shape);

/// The halves of RMS norms that a wide product shares with its neighbours; see `FinishProduct`.
struct SplitNorms {
  Value squares;    // x has been multiplied by its gain, and these are its squares before that
  Value next_gain;  // for a product whose tiling has `square_cols`
};

struct WideResults {
  Value y;
  Value gained, squares;  // if there is a next gain
};

/// `linear`, with operands that it has accepted and a tiling that is chosen already.
WideResults wide_linear(Graph& graph, const std::string& name, Value x, Value weight,
                        const LinearOptions& options, const WideTiling& tiling, const SplitNorms& norms = {});

/// The weight tiles of each share of a narrow product. The smaller shares come first, since the first cores
/// come late to a product if they have had a small step's attention. An operator that is cut in the same way
/// reads the product by local links.
std::vector<Span> narrow_shares(int weight_rows, int cores);
#endif

}  // namespace vdcores
