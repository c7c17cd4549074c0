// The inner loops of the CPU's products and attention, compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <span>

#include "ops/formats/format.h"

namespace vdcores::simd {

/// Weights and KV pages both come in groups of this many rows.
constexpr int kGroupRows = 16;
constexpr int kUnitCols = kUnitBytes / sizeof(bf16);
/// One unit of each row of a group.
constexpr int kGroupUnitBytes = kGroupRows * kUnitBytes;

/// A unit of a row, for instruction sets that cannot multiply bf16.
struct WidenedUnit {
  float even[kUnitCols / 2], odd[kUnitCols / 2];
};

/// Plain rows of bf16, or of `WidenedUnit` where the kernels ask for that.
struct Rows {
  const std::byte* data;
  int count;
  int pitch;
  int units;
};

/// `sums[row][i]` is a row of x times row `i` of the weights.
struct Multiplication {
  Rows x;
  const std::byte* weights;
  int groups;
  int group_pitch;
  float* sums;
  int sums_pitch;
  bool accumulates;
};

/// One more page for the running softmax of some queries.
struct PageAttention {
  Rows queries;
  const std::byte* page;  // a group of positions, each with a key and then a value
  int positions;          // the rest of the group may hold anything
  const std::byte* next_page;
  const Span* visible;  // to each query
  float score_scale;
  float* tops;    // [query]: the highest score so far
  float* totals;  // [query][kGroupRows]: these add up to the sum of exp(score - top)
  float* sums;    // [query][column]: of the values, with those weights
};

/// The most columns of a key.
constexpr int kMostHeadCols = 512;

constexpr int kMostUnpackingRows = 8;

struct Kernels {
  const char* name;
  bool needs_widening;
  void (*multiply)(const Multiplication&);
  /// For up to `kMostUnpackingRows` rows, which are never widened. `scratch` has room for a float for each of
  /// their columns, to the end of a block. Rows' factors are left out, here and below.
  void (*multiply_packed)(WeightFormat, const Multiplication&, std::byte* scratch);
  /// Rounds so many units of a tile's columns to bf16, and perhaps more to the end of their block.
  void (*expand)(WeightFormat, const std::byte* tile, int units, std::byte* to);
  void (*attend)(const PageAttention&);
};

const Kernels& fastest_kernels();

#if VD_HOST
/// Those that this processor can run, fastest first.
std::span<const Kernels* const> supported_kernels();

extern const Kernels kPortable;
#ifdef __x86_64__
extern const Kernels kAvx2, kAvx512, kAvx512Bf16;
#endif
#endif

}  // namespace vdcores::simd
