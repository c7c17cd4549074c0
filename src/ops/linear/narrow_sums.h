// One warp's part of a narrow product, in registers.
//
// Weight rows are the MMA's 16 rows, and the rows of x its 8 columns. With fewer than 8 rows, the
// spare columns hold other ranges of k, so that x is read from shared memory only once: column n has
// row n % Rows of "strand" n / Rows, and an MMA with one strand's weights is right in that strand's
// columns. With more than 8 rows, each eight of them has an MMA of its own with the same weights.
//
// No weight is rounded. The MMAs take a format's patterns as they are, and zero points and factors are
// applied to the sums in fp32, unless a pattern times its factor is exact in bf16.
#pragma once

#include "ops/formats/in_bf16.h"
#include "ops/formats/sums.h"
#include "ops/linear/linear.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::gpu {

/// A warp takes this many columns of a tile at once.
constexpr int kWarpCols = 256;
constexpr int kUnitCols = kUnitBytes / sizeof(bf16), kWarpUnits = kWarpCols / kUnitCols;

/// Keeps the compiler from mixing constants into `offset`. Added last, they cost a load no instruction.
VD_DEVICE int opaque(int offset) {
#if !VD_HOST
  asm("" : "+r"(offset));
#endif
  return offset;
}

/// A warp's way along a stream of x, whose chunks have all the rows.
template <int Rows>
class WalkedColumns {
 public:
  VD_DEVICE explicit WalkedColumns(Core::Stream<bf16>& x) : x_(x), chunk_cols_(x.chunk_cols()) {}

  /// Lets the chunks before a column go, and waits for its own.
  VD_DEVICE const bf16* from(int col) {
    VD_NO_UNROLL
    for (; col >= end_; end_ += chunk_cols_) {
      if (end_ > 0) x_.pop();
      x_.front();
    }
    return x_.landed() + (col - (end_ - chunk_cols_)) * Rows;
  }

 private:
  Core::Stream<bf16>& x_;
  int chunk_cols_, end_ = 0;
};

/// Where the warps leave their sums. A tile's warps have neighbouring seats.
template <int Rows, int Stack = 1>
struct alignas(16) NarrowScratch {
  Pair sums[Rows][kWeightGroup / 2][Stack * kComputeWarps + 2];  // padded against bank conflicts
  float squares[Rows][kComputeWarps];
};

template <int Rows, class Format, int Stack = 1>
class WarpWeights {
  using Tiling = formats::Tiling<Format>;

 public:
  static constexpr int kStrands = 8 / lesser(Rows, 8);
  /// With few strands, it is cheaper to scale the weights than their sums, where that is exact. With many, it
  /// still takes fewer registers.
  static constexpr bool kAreScaled = Format::kLift > 0 && (kStrands <= 2 || !ptx::kWarpgroupsPassRegisters);
  static constexpr bool kScalesSums = Tiling::kHasGroups && !kAreScaled;
  /// Taking a zero point off the sums is cheaper than off each weight, but needs sums of x for each eight
  /// rows.
  static constexpr bool kLoseZeros = Format::kHasZero && Rows > 8 && !ptx::kWarpgroupsPassRegisters;
  /// Whether they wait in registers for x, while their slot is refilled. Not if scales are still to be read
  /// from it, nor where that would spill.
  static constexpr bool kAreHeld =
      !Tiling::kHasGroups && ptx::kWarpgroupsPassRegisters && !(Stack > 1 && Rows > 8 && Format::kWords == 2);
  static_assert(Stack == 1 || !Tiling::kIsPlain, "two tiles of bf16 do not fit the registers");

  /// Which of the warp's units is a strand's next. Strands that take turns read x without bank conflicts, but
  /// a sum can be scaled only if its columns are neighbours.
  VD_DEVICE static constexpr int unit_of(int strand, int index) {
    return kScalesSums ? strand * (kWarpUnits / kStrands) + index : index * kStrands + strand;
  }

  WarpWeights() = default;
  /// From column `first_col` of a chunk on, which has `cols` or more.
  VD_DEVICE WarpWeights(const bf16* chunk, int first_col, int cols)
      : chunk_(reinterpret_cast<const std::byte*>(chunk)), first_col_(first_col), last_col_(cols - 1) {}

  // Past the last column, x is masked to zero, and the weights only need to be finite. Any pattern of fewer
  // than 16 bits is.
  template <bool Whole>
  VD_DEVICE void load(int lane, Span blocks = {0, kBlocks}) {
    if (!Whole) lane = lane_index();  // or all that follows from it is hoisted out of the loop, and spilled
    const int skipped = first_col_ / formats::kBlockCols * Tiling::kBlockBytes +
                        lane / kWeightGroup * kApart * formats::kTileUnitBytes;
    const int last = last_col_ / kUnitCols * formats::kTileUnitBytes - skipped;
    const std::byte* first = chunk_ + opaque(skipped + lane % kWeightGroup * kUnitBytes);
    VD_UNROLL
    for (int load = blocks.begin * Tiling::kBlockUnits / 2; load < blocks.end() * Tiling::kBlockUnits / 2;
         ++load) {
      const int unit = load / kApart * 2 * kApart + load % kApart;
      const int offset = unit / Tiling::kBlockUnits * Tiling::kBlockBytes +
                         unit % Tiling::kBlockUnits * formats::kTileUnitBytes;
      const ptx::Quad four =
          ptx::load_matrices(first + (Tiling::kIsPlain && !Whole ? lesser(offset, last) : offset));
      words_[0][unit] = four.x, words_[1][unit] = four.y;
      words_[0][unit + kApart] = four.z, words_[1][unit + kApart] = four.w;
    }
  }

  VD_DEVICE void unpack(Span blocks = {0, kBlocks}) {
    VD_UNROLL
    for (int i = blocks.begin * 2 * kQuads / kBlocks; i < blocks.end() * 2 * kQuads / kBlocks; ++i)
      Format::unpack(&words_[i % 2][i / 2 * Format::kWords], pairs_[i % 2][i / 2]);
  }

  VD_DEVICE void unpack_held() {
    if constexpr (kWaitUnpacked) unpack();
  }

  /// The rest is done as late as it can be, before the MMAs of a strand's unit `index`.
  template <bool Whole>
  VD_DEVICE void fetch_for(int lane, int index) {
    constexpr int kAtOnce = kScalesSums && kStrands > 1 ? kBlocks : 1;
    constexpr int kEvery = kWarpUnits / kStrands / kBlocks * kAtOnce;
    if (kWaitUnpacked || index % kEvery != 0) return;
    if constexpr (!kAreHeld) load<Whole>(lane, {index / kEvery, kAtOnce});
    unpack({index / kEvery, kAtOnce});
    if constexpr (kAreScaled)
      change_block<Whole>(lane, index / kEvery, [](uint32_t pair, const typename Format::Scale& scale) {
        return ptx::multiply_pairs(pair, scale.lifted());
      });
    if constexpr (kLoseZeros)
      change_block<Whole>(lane, index / kEvery, [](uint32_t pair, const typename Format::Scale& scale) {
        return formats::without_zero(pair, scale);
      });
  }

  /// Makes of a block that has been loaded what a wide product does.
  template <bool Whole>
  VD_DEVICE void unpack_rounded(int lane, int block) {
    unpack({block, 1});
    change_block<Whole>(lane, block, [](uint32_t pair, const typename Format::Scale& scale) {
      return formats::in_bf16<Format>(pair, scale);
    });
  }

  VD_DEVICE void skip_block() { first_col_ += formats::kBlockCols; }

  /// For the MMA of a strand's units `index` and `index + 1`.
  VD_DEVICE ptx::Quad operand(int strand, int index) const {
    const int low = unit_of(strand, index), high = unit_of(strand, index + 1);
    return {pairs_[0][low / 4][low % 4], pairs_[1][low / 4][low % 4], pairs_[0][high / 4][high % 4],
            pairs_[1][high / 4][high % 4]};
  }

  template <bool Whole>
  VD_DEVICE typename Format::Scale scale(int row, int unit) const {
    if constexpr (Tiling::kHasGroups) {
      const auto wanted = static_cast<unsigned>(unit * kUnitCols);
      // Written so, the compiler knows that a warp's columns begin with a block.
      const unsigned block = first_col_ / formats::kBlockCols + wanted / formats::kBlockCols;
      const unsigned kept = Whole ? block : lesser<unsigned>(block, last_col_ / formats::kBlockCols);
      return Tiling::scale(chunk_ + kept * Tiling::kBlockBytes,
                           wanted % formats::kBlockCols / Format::kGroupCols, row);
    } else {
      return {};
    }
  }

 private:
  /// Unpacked, a stack would spill, and so would fp8 beside eight rows of x.
  static constexpr bool kWaitUnpacked = kAreHeld && Stack == 1 && (Rows < 8 || Format::kWords > 2);
  static constexpr int kBlocks = kWarpCols / formats::kBlockCols;
  static constexpr int kQuads = kWarpCols / formats::kQuadCols, kUnits = kQuads * Format::kWords;
  /// The two units of one load. In bf16 they are an operand as it is.
  static constexpr int kApart = Tiling::kIsPlain ? kStrands : 1;

  template <bool Whole, class Change>
  VD_DEVICE void change_block(int lane, int block, Change change) {
    VD_UNROLL
    for (int i = 0; i < 2 * kWarpUnits / kBlocks; ++i) {
      const int unit = block * kWarpUnits / kBlocks + i / 2;
      uint32_t& pair = pairs_[i % 2][unit / 4][unit % 4];
      pair = change(pair, scale<Whole>(lane / 4 + i % 2 * 8, unit));
    }
  }

  const std::byte* chunk_;
  int first_col_, last_col_;
  uint32_t words_[2][kUnits], pairs_[2][kQuads][4];  // of the upper eight rows, and of the lower
};

/// For a stack of tiles, which share the reading and the preparing of x.
template <int Rows, class Format, int Stack = 1>
class NarrowSums {
  using Weights = WarpWeights<Rows, Format, Stack>;
  static constexpr bool kHasGroups = Weights::kScalesSums;
  static constexpr bool kHasZeros = Format::kHasZero && !Weights::kLoseZeros;
  static constexpr int kStrands = Weights::kStrands;
  /// The MMAs for each operand of weights, and the rows of x in one.
  static constexpr int kEights = greater(Rows / 8, 1), kRows = Rows / kEights;
  /// Where sums for each strand would spill, they share theirs, and an MMA sees only its own strand of x.
  static constexpr bool kHidesStrands = kStrands > 2 && !kHasGroups && !ptx::kWarpgroupsPassRegisters;
  /// A stack in twelve bits takes half of the registers while it is held.
  static constexpr bool kHasRoom = ptx::kWarpgroupsPassRegisters && !(Stack > 1 && Format::kWords == 3);
  /// Independent sums, which hide the MMA's latency. Where there are groups, the next group does that.
  static constexpr int kChains = kHasGroups ? kStrands
                                 : kHasRoom ? greater(kStrands, 4 / kEights / Stack)
                                            : greater(1, 2 / kEights / Stack);
  /// Where registers are fewer, a loop keeps the compiler from starting on both blocks and their scales at
  /// once. Strands whose sums are scaled lie in both.
  static constexpr bool kTakesBlocksInTurn = (!ptx::kWarpgroupsPassRegisters || Stack * kEights > 2) &&
                                             formats::Tiling<Format>::kHasGroups && kRows > 1 &&
                                             (kStrands == 1 || !kHasGroups);
  static constexpr int kBoost = Weights::kAreScaled ? 0 : kBoostOf<Format>;

 public:
  /// For a few rows, it is quicker if `add` sums the squares of all columns beside their products than if
  /// the warps take turns at `add_squares`.
  static constexpr bool kSquaresAll = Rows < 8 && !formats::Tiling<Format>::kHasGroups;

  VD_DEVICE explicit NarrowSums(int lane) : lane_(lane) {}

  /// Adds columns from `col` on. Unless they are `Whole`, x is zero from `cols` on.
  template <bool Whole>
  VD_DEVICE void add(Weights (&stack)[Stack], const bf16* x, bool is_normed, const bf16* gains, int col,
                     int cols) {
    if constexpr (kTakesBlocksInTurn) {
      VD_NO_UNROLL
      for (int first = 0; first < kWarpCols; first += formats::kBlockCols) {
        add_loads<Whole, kRows / 2>(stack, x + first * Rows, is_normed, gains, col + first, cols);
        for (Weights& weights : stack) weights.skip_block();
      }
    } else {
      add_loads<Whole, kRows>(stack, x, is_normed, gains, col, cols);
    }
  }

  /// The diagonal of x times x holds the sums of squares: in one MMA's upper rows, and another's lower.
  template <bool Whole>
  VD_DEVICE void add_squares(const bf16* x, int cols) {
    constexpr int kApart = kRows == 8 && kEights == 1 ? 2 : 1;
    const Columns<Whole> columns(Whole ? lane_ : lane_index(), x, cols);
    float upper[kEights * kApart][4] = {}, lower[kEights * kApart][4] = {};
    VD_UNROLL
    for (int i = 0; i < kRows * kEights; ++i) {
      const ptx::Quad b = columns.load(i / kEights, i % kEights);
      ptx::multiply_add(upper[i % (kEights * kApart)], b, b.x, b.z);
      ptx::multiply_add(lower[i % (kEights * kApart)], b, b.y, b.w);
    }
    VD_UNROLL
    for (int i = 0; i < kEights * kApart; ++i)
      eights_[i % kEights].diagonal +=
          lane_ / 4 % 2 == 0 ? upper[i][0] + lower[i][2] : upper[i][1] + lower[i][3];
  }

  /// Unless they `count`, it stores zeros.
  template <class Scratch>
  VD_DEVICE void store_squares(Scratch& scratch, int warp, bool count = true) const {
    const int column = lane_ % 8;
    const float of_all =
        lane_ / 4 % 2 == 0 ? squares_[0][0] + squares_[1][0] : squares_[0][1] + squares_[1][1];
    VD_UNROLL
    for (int eight = 0; eight < kEights; ++eight) {
      const float diagonal = kSquaresAll ? of_all : eights_[eight].diagonal;
      const float squares = combine_lanes<kRows, 8>(shuffle(diagonal, column * 4 + column / 2), Plus{});
      if (lane_ < kRows) scratch.squares[8 * eight + lane_][warp] = count ? squares : 0;
    }
  }

  /// Of one tile of the stack, whose last units are `factors`.
  template <class Scratch>
  VD_DEVICE void store(Scratch& scratch, int tile, int seat, const std::byte* factors) const {
    const int lane = lane_, first_column = lane % 4 * 2;
    VD_UNROLL
    for (int eight = 0; eight < kEights; ++eight) {
      const TileSums& sums = eights_[eight].tiles[tile];
      float values[4];
      VD_UNROLL
      for (int i = 0; i < 4; ++i) {
        values[i] = kHasGroups ? sums.totals[i] : own_product(sums, i);
        if constexpr (Format::kShift > 0) values[i] *= kUnboost;
        if constexpr (Format::kHasRowFactor) values[i] *= formats::row_factor(factors, lane / 4 + i / 2 * 8);
      }
      VD_UNROLL
      for (int i = 0; i < 4; i += Rows == 1 ? 2 : 1)
        values[i] = combine_lanes<greater(kRows / 2, 1), 4>(Rows == 1 ? values[i] + values[i + 1] : values[i],
                                                            Plus{});
      VD_UNROLL
      for (int i = 0; i < 4; i += Rows == 1 ? 2 : 1)
        if (first_column < kRows)
          reinterpret_cast<float*>(
              &scratch.sums[8 * eight + first_column + i % 2][lane / 8 + i / 2 * 4][seat])[lane / 4 % 2] =
              values[i];
    }
  }

 private:
  struct TileSums {
    float products[kChains][4];
    float totals[4];  // where there are groups
  };
  struct Sums {
    TileSums tiles[Stack];
    float of_x[4];  // where there are zero points
    float diagonal;
  };

  /// The warp's columns of x, of which there are `cols` unless they are `Whole`.
  template <bool Whole>
  struct Columns {
    VD_DEVICE Columns(int lane, const bf16* x, int cols)
        : my_unit(Weights::unit_of(lane % 8 / kRows, lane / 8)),
          units(cols / kUnitCols - Weights::unit_of(lane / 4 / kRows, 0)),
          mine(x + (my_unit * Rows + lane % kRows) * kUnitCols) {}

    /// Every strand's units from `4 * index` on.
    VD_DEVICE ptx::Quad load(int index, int eight) const {
      const auto kept = [&](int matrix, uint32_t pair) {
        return Whole || Weights::unit_of(0, 4 * index + matrix) < units ? pair : 0;
      };
      const ptx::Quad b =
          ptx::load_matrices(mine + (Weights::unit_of(0, 4 * index) * Rows + 8 * eight) * kUnitCols);
      return {kept(0, b.x), kept(1, b.y), kept(2, b.z), kept(3, b.w)};
    }

    int my_unit;  // whose address this lane gives
    int units;
    const bf16* mine;
  };

  static constexpr float kUnboost =
      formats::power_of_two(Format::kShift - (Weights::kAreScaled ? Format::kLift : kBoost));

  /// Of the column that this lane's sum `i` is in.
  VD_DEVICE int strand_of(int i) const { return (lane_ % 4 * 2 + (Rows == 1 ? i % 2 : 0)) / kRows; }

  /// Sum `i` of the chains that are right in its column.
  VD_DEVICE float own_product(const TileSums& sums, int i) const {
    if constexpr (kHidesStrands) return sums.products[0][i] + sums.products[1][i];
    float own = 0;
    VD_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      if (Rows == 1 && chain % 2 != i % 2) continue;
      // A choice of values, which newer compilers would turn into an index if it were a branch.
      const float taken = kChains == kStrands ? sums.products[chain][i] : own + sums.products[chain][i];
      own = kStrands == 1 || strand_of(i) == chain % kStrands ? taken : own;
    }
    return own;
  }

  template <bool Whole, int Loads>
  VD_DEVICE void add_loads(Weights (&stack)[Stack], const bf16* x, bool is_normed, const bf16* gains, int col,
                           int cols) {
    const Columns<Whole> columns(Whole ? lane_ : lane_index(), x, cols - col);
    const bf16* my_gains = gains + (col + columns.my_unit * kUnitCols);
    const int last_gain = cols - col - (columns.my_unit + 1) * kUnitCols;
    VD_UNROLL
    for (int load = 0; load < Loads; ++load) {
      const int skipped = Weights::unit_of(0, 4 * load) * kUnitCols;
      const ptx::Quad gain =
          is_normed ? ptx::load_matrices(my_gains + (Whole ? skipped : lesser(skipped, last_gain)))
                    : ptx::Quad{};
      VD_UNROLL
      for (int eight = 0; eight < kEights; ++eight) {
        ptx::Quad b = columns.load(load, eight);
        if (kSquaresAll && is_normed) {  // the lower rows of these are not used
          ptx::multiply_add(squares_[0], {b.x, b.y, b.y, b.w}, b.x, b.y);
          ptx::multiply_add(squares_[1], {b.z, b.y, b.w, b.w}, b.z, b.w);
        }
        if (is_normed) b = times(b, gain);
        b = raised<kBoost>(b);
        multiply<Whole>(eight, stack, 4 * load, b.x, b.y);
        multiply<Whole>(eight, stack, 4 * load + 2, b.z, b.w);
      }
    }
  }

  /// Every strand's units `index` and `index + 1`.
  template <bool Whole>
  VD_DEVICE void multiply(int eight, Weights (&stack)[Stack], int index, uint32_t x_low, uint32_t x_high) {
    Sums& sums = eights_[eight];
    VD_UNROLL
    for (int tile = 0; tile < Stack; ++tile) {
      if (eight == 0) stack[tile].template fetch_for<Whole>(lane_, index);
      VD_UNROLL
      for (int strand = 0; strand < kStrands; ++strand) {
        const bool is_seen = !kHidesStrands || lane_ / 4 / kRows == strand;
        ptx::multiply_add(sums.tiles[tile].products[(index / 2 * kStrands + strand) % kChains],
                          stack[tile].operand(strand, index), is_seen ? x_low : 0, is_seen ? x_high : 0);
      }
    }
    if constexpr (kHasZeros) ptx::multiply_add(sums.of_x, powers_of_two<0>(), x_low, x_high);
    if constexpr (kHasGroups) {
      if ((index + 2) % lesser(Format::kGroupCols / kUnitCols, kWarpUnits / kStrands) != 0) return;
      VD_UNROLL
      for (int tile = 0; tile < Stack; ++tile)
        end_group<Whole>(sums.tiles[tile], sums.of_x, stack[tile], index);
      VD_UNROLL
      for (float& sum : sums.of_x) sum = 0;
    }
  }

  template <bool Whole>
  VD_DEVICE void end_group(TileSums& sums, const float (&of_x)[4], const Weights& weights, int index) {
    VD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto scale =
          weights.template scale<Whole>(lane_ / 4 + i / 2 * 8, Weights::unit_of(strand_of(i), index));
      sums.totals[i] += scaled_sum<kHasZeros>(own_product(sums, i), of_x[i], scale);
    }
    VD_UNROLL
    for (int i = 0; i < 4 * kChains; ++i) sums.products[i / 4][i % 4] = 0;
  }

  int lane_;
  Sums eights_[kEights] = {};
  float squares_[2][4] = {};  // with `kSquaresAll`
};

}  // namespace vdcores::gpu
