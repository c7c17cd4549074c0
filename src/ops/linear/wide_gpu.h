// A wide product on tensor cores. Each warp takes a group of 16 weight rows through its registers, and so has
// a gate's rows and their partners. The tensor cores read x where it lies.
#pragma once

#include "ops/linear/wide_unpack.h"

namespace vdcores::gpu {

constexpr int kWideTileRows = kComputeWarps * kWeightGroup;

/// Where each warp turns its results, so that a lane has eight columns of one row.
struct WideStaging {
  ptx::Quad rows[kComputeWarps][ptx::kWarpSize];
};

/// An addend comes in this many chunks, each one group of rows.
constexpr int kAddendChunks = 4;

/// A thread's `sums_[block][2 * eight + t]` is for row `8 * block + 2 * (lane % 4) + t` of x, and row
/// `8 * eight + lane / 4` of its warp's group of weights.
template <int Rows>
class WideSums {
 public:
  /// Does the whole product. While the tensor cores work on one set of registers, the warp fills another:
  /// ptxas waits for every product whose registers are touched before it has ended.
  template <class Format>
  VD_DEVICE WideSums(Core::Stream<bf16>& weights, Core::Stream<bf16>& x, Format /*format*/) {
    const WideUnpacker<Format> unpacker(weights);
    Core::Stepper weight_at(weights, unpacker.steps_in_chunk()), x_at(x, wide_x_cols(Rows) / kWideChunkCols);
    const bool leads = lane_index() == 0, has_one_slot = x.slots() == 1;
    const bool needs_care = has_one_slot || !x.comes_in_bulk();
    Core::Stepper::Passed in_use;  // of x, by products that may not have ended
    const auto await_x = [&] {
      if (!needs_care) [[likely]]
        return x_at.await();
      if (has_one_slot) ptx::warpgroup_wait<0>(), in_use.release(leads), in_use = {};
      x_at.await();
      ptx::fence_async_shared();
    };
    const auto start = [&](ptx::Quad operand, int sixteen) {
      const uint32_t unit = x_at.unit() + x_at.step() * (kWideChunkCols / 8 * Rows);
      ptx::warpgroup_multiply_add<Rows, false>(
          sums_, operand, {ptx::shared_memory(), Rows * kUnitBytes, 8 * kUnitBytes, unit}, sixteen);
    };
    const auto multiply = [&](ptx::Quad(&operands)[4]) {
      weight_at.await();
      unpacker.take(weight_at, operands);
      await_x();
      ptx::warpgroup_begin();
      VD_UNROLL
      for (int sixteen = 0; sixteen < 4; ++sixteen) start(operands[sixteen], sixteen);
      ptx::warpgroup_commit();
      weight_at.advance().release(leads);
      ptx::warpgroup_wait<1>();
      in_use.release(leads);
      in_use = x_at.advance();
    };

    int left = x.cols();
    const bool has_rows =
        Core::uniform_warp() < 4 || weights.rows() > 4 * formats::Tiling<Format>::kStoredRows;
    if (!has_rows) {
      VD_NO_UNROLL
      for (; left > 0; left -= kWideChunkCols) {
        weight_at.await(), weight_at.advance().release(leads);
        x_at.await(), x_at.advance().release(leads);
      }
    }
    // ptxas counts a wait as a use of both sets. Unless they are set here and the loop for the last columns
    // names both, it keeps their registers from every other handler.
    ptx::Quad even[4] = {}, odd[4] = {};
    ptx::warpgroup_fence(sums_);
    VD_NO_UNROLL
    for (; left >= 2 * kWideChunkCols; left -= 2 * kWideChunkCols) multiply(even), multiply(odd);
    ptx::warpgroup_wait<0>();
    in_use.release(leads), in_use = {};
    VD_NO_UNROLL
    for (int sixteen = 0; 16 * sixteen < left; ++sixteen) {
      if (sixteen == 4) weight_at.advance().release(leads), x_at.advance().release(leads);
      if (sixteen % 4 == 0) weight_at.await(), unpacker.take(weight_at, odd), await_x();
      VD_UNROLL
      for (int i = 0; i < 4; ++i) even[i] = sixteen % 4 == 0 ? odd[i] : even[i];
      ptx::warpgroup_begin();
      start(even[0], sixteen % 4);
      ptx::warpgroup_commit();
      ptx::warpgroup_wait<0>();
      even[0] = even[1], even[1] = even[2], even[2] = even[3];
    }
    ptx::warpgroup_fence(sums_);
    weight_at.close();
    x_at.close();
  }

  /// `factors` has the last units of each tile.
  VD_DEVICE void scale_weight_rows(const Tile<bf16>& factors) {
    const int tile = lesser(Core::warp(), (factors.rows - 1) >> factors.group_shift);
    VD_UNROLL
    for (int eight = 0; eight < 2; ++eight) {
      const float factor =
          formats::row_factor(factors.data + tile * formats::kTileUnitBytes, 8 * eight + lane_index() / 4);
      VD_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) sums_[i / 2][2 * eight + i % 2] *= factor;
    }
    ptx::warpgroup_fence(sums_);  // or the products are put off, and both forms of the sums kept
  }

  VD_DEVICE void add_to_weight_rows(const bf16* bias, int count = kWideTileRows) {
    combine_with_weight_rows(bias, count, Plus{});
  }

  /// Applies `f(sum, value)`, with `values` for the first `count` weight rows and zero for the others.
  template <class F>
  VD_DEVICE void combine_with_weight_rows(const bf16* values, int count, F f) {
    VD_UNROLL
    for (int eight = 0; eight < 2; ++eight) {
      const int col = Core::warp() * kWeightGroup + 8 * eight + lane_index() / 4;
      const float value = col < count ? float{values[col]} : 0;
      VD_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) {
        float& sum = sums_[i / 2][2 * eight + i % 2];
        sum = f(sum, value);
      }
    }
    ptx::warpgroup_fence(sums_);
  }

  /// Its chunks are `kWideTileRows` wide.
  VD_DEVICE void add(Core::Stream<float>& addend) {
    constexpr int kChunkBlocks = kBlocks / kAddendChunks, kUnitFloats = 4,
                  kColumnFloats = 8 * kChunkBlocks * kUnitFloats;
    const int lane = lane_index(), col = Core::warp() * kWeightGroup + lane / 4;
    const int mine = col / kUnitFloats * kColumnFloats + col % kUnitFloats + lane % 4 * 2 * kUnitFloats;
    VD_UNROLL
    for (int chunk = 0; chunk < kAddendChunks; ++chunk) {
      if (addend.empty()) break;
      const float* terms = addend.front() + mine;
      VD_UNROLL
      for (int i = 0; i < 4 * kChunkBlocks; ++i)
        sums_[chunk * kChunkBlocks + i / 4][i % 4] +=
            terms[(i / 4 * 8 + i % 2) * kUnitFloats + i % 4 / 2 * 2 * kColumnFloats];
      addend.pop();
    }
    addend.close();
  }

  /// For each row of x, the sum of the squares of those of this warp's results that are below `cols`.
  VD_DEVICE void sum_squares(float (&by_warp)[kComputeWarps][Rows], int cols) const {
    const int lane = lane_index(), warp = Core::warp(), col = warp * kWeightGroup + lane / 4;
    VD_UNROLL
    for (int block = 0; block < kBlocks; block += 4) {
      float rows[8];
      VD_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float upper = col < cols ? sums_[block + i / 2][i % 2] : 0,
                    lower = col + 8 < cols ? sums_[block + i / 2][2 + i % 2] : 0;
        rows[i] = upper * upper + lower * lower;
      }
      // Eight lanes have parts of the same eight rows. In each round a lane hands half of its rows on.
      VD_UNROLL
      for (int half = 4; half > 0; half /= 2) {
        const bool keeps_last = (lane & 4 * half) != 0;
        VD_UNROLL
        for (int i = 0; i < half; ++i) {
          const float first = rows[i], last = rows[half + i];
          rows[i] = (keeps_last ? last : first) + shuffle_xor(keeps_last ? first : last, 4 * half);
        }
      }
      by_warp[warp][8 * (block + lane / 8) + lane % 4 * 2 + lane / 4 % 2] = rows[0];
    }
  }

  /// Multiplies the first `rows` rows of x by a factor each.
  VD_DEVICE void scale(const float* factors, int rows) {
    const float* mine = factors + lane_index() % 4 * 2;
    each_block<1>(rows, [&](int block) {
      const Pair factor = load_pair(mine + 8 * block);
      VD_UNROLL
      for (int i = 0; i < 4; ++i) sums_[block][i] *= i % 2 == 0 ? factor.first : factor.second;
    });
  }

  /// Halves the columns. An even block keeps its own results, and then those of the next block.
  template <class Gate>
  VD_DEVICE void gate(Gate gated, int rows = Rows) {
    each_block<2>(rows, [&](int block) {
      float (&even)[4] = sums_[block], (&odd)[4] = sums_[block + 1];
      even[0] = gated(even[0], even[2]), even[1] = gated(even[1], even[3]);
      even[2] = gated(odd[0], odd[2]), even[3] = gated(odd[1], odd[3]);
    });
  }

  template <class Output>
  VD_DEVICE void store(WideStaging& staging, bool is_gated, const Output& y) {
    y.write([&](const Writer& writer) {
      // What follows from the sums is made inside the loop over the stores, or it is hoisted and spilled.
      ptx::warpgroup_fence(sums_);
      if (writer.takes_packed() && y.cols() % Octet::kSize == 0)
        return store_octets(staging, is_gated, writer, y.rows(), y.cols());
      const auto store_floats = [&](const Writer& to) {
        store_pairs<true>(is_gated, to, y.rows(), y.cols());
      };
      if (!writer.if_plain_floats(store_floats)) store_pairs<false>(is_gated, writer, y.rows(), y.cols());
    });
  }

 private:
  static constexpr int kBlocks = Rows / 8;

  /// Every `Step`th block, as far as `rows` reach. The branches keep the assembler from starting on all
  /// blocks at once, for which it has too few registers.
  template <int Step, class F>
  VD_DEVICE static void each_block(int rows, F f) {
    constexpr int kBlocksAtOnce = 8;
    VD_UNROLL
    for (int block = 0; block < kBlocks; block += Step) {
      if (block > 0 && block % kBlocksAtOnce == 0 && 8 * block >= rows) break;
      f(block);
    }
  }

  /// Four matrices of 8 by 8 at a time: two blocks' columns, or under a gate four blocks.
  VD_DEVICE void store_octets(WideStaging& staging, bool is_gated, const Writer& writer, int rows, int cols) {
    const int lane = lane_index(), warp = Core::warp();
    const int col = is_gated ? warp * kGateRun : warp * kWeightGroup + lane / 8 % 2 * 8;
    const int first_row = is_gated ? lane : lane / 16 * 8 + lane % 8, end = col < cols ? rows : 0;
    const Writer to = writer.from(col);
    // An octet is stored while the next one is turned.
    ptx::Quad octet{};
    int row = end;
    const auto put = [&](int block, const float (&a)[4], const float (&b)[4]) {
      ptx::sync_warp();
      ptx::store_matrices_transposed(staging.rows[warp], {pack_pair(a[0], a[1]), pack_pair(a[2], a[3]),
                                                          pack_pair(b[0], b[1]), pack_pair(b[2], b[3])});
      ptx::sync_warp();
      const ptx::Quad next = staging.rows[warp][lane];
      if (row < end) to.put_packed(row, 0, octet);
      octet = next, row = first_row + 8 * block;
    };
    if (is_gated) {
      VD_UNROLL
      for (int block = 0; block < kBlocks; block += 4) put(block, sums_[block], sums_[(block + 2) % kBlocks]);
    } else {
      VD_UNROLL
      for (int block = 0; block < kBlocks; block += 2) put(block, sums_[block], sums_[block + 1]);
    }
    if (row < end) to.put_packed(row, 0, octet);
  }

  /// Neighbouring weight rows lie in lanes four apart, which trade one value so that each has a pair.
  template <bool IsCommon>
  VD_DEVICE void store_pairs(bool is_gated, const Writer& writer, int rows, int cols) {
    ptx::warpgroup_fence(sums_);
    const int lane = lane_index(), is_odd = lane / 4 % 2, first_row = lane % 4 * 2 + is_odd;
    const int col = Core::warp() * (is_gated ? kGateRun : kWeightGroup) + lane / 8 * 2;
    const int rows_on = is_gated ? 8 : 0, cols_on = 8 - rows_on;  // from a block's first half to its second
    const int ends[] = {col < cols ? rows : 0, col + cols_on < cols ? rows : 0};
    const Writer halves[] = {writer.from(col), writer.from(col + cols_on)};
    const auto put = [&](int block, const float (&four)[4]) {
      VD_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float even_row = four[2 * half], odd_row = four[2 * half + 1];
        const float traded = shuffle_xor(is_odd != 0 ? even_row : odd_row, 4);
        const int row = first_row + 8 * block + half * rows_on;
        const Target to = halves[half].target(row, 0);
        if (row < ends[half]) to.put(is_odd != 0 ? Pair{traded, odd_row} : Pair{even_row, traded});
      }
    };
    if constexpr (IsCommon) {
      each_block<2>(rows, [&](int block) { put(block, sums_[block]); });
      if (!is_gated) each_block<2>(rows, [&](int block) { put(block + 1, sums_[block + 1]); });
    } else {
      // Unrolled, these stores and their branches would double the time that a kernel takes to compile.
      VD_NO_UNROLL
      for (int block = 0; 8 * block < rows; block += is_gated ? 2 : 1) {
        float four[4] = {};
        VD_UNROLL
        for (int i = 0; i < 4 * kBlocks; ++i)
          four[i % 4] = i / 4 == block ? sums_[i / 4][i % 4] : four[i % 4];
        put(block, four);
      }
    }
  }

  float sums_[kBlocks][4] = {};
};

}  // namespace vdcores::gpu
