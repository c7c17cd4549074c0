// The loops over k of a wide product. Both leave each warp the sums of a tile of 16 weight rows, in the
// layout of `warpgroup_multiply_add`, and add in the same order.
#pragma once

#include "ops/linear/wide_unpack.h"

namespace vdcores::gpu {

/// 16 bytes for each lane, through which warps turn and trade their sums.
struct WideStaging {
  ptx::Quad rows[kComputeWarps][ptx::kWarpSize];
};

/// Both streams of a product, in steps of `kWideChunkCols`.
template <int Rows, class Format>
class WideLoops {
  using Sums = float[Rows / 8][4];

 public:
  VD_DEVICE WideLoops(Core::Stream<bf16>& weights, Core::Stream<bf16>& x)
      : weights_(weights),
        x_(x),
        weight_at_(weights, pinned(WideUnpacker<Format>::steps_in_chunk(weights))),
        x_at_(x, wide_x_cols(Rows) / kWideChunkCols),
        left_(x.cols()) {}

  /// Does the whole product, and closes the streams.
  VD_DEVICE void run(Sums& sums, WideStaging& staging) {
    // The emulator has no `wgmma` either. So that it tests both loops, it goes by the copies.
    const bool has_wgmma = ptx::kWarpgroupsReadAsync || (VD_HOST && x_.comes_in_bulk());
    Rows >= 128 && !has_wgmma ? by_pairs_of_warps(sums, staging) : by_warpgroups(sums);
    weight_at_.close();
    x_at_.close();
  }

 private:
  /// Warps in whose team of `Warps` none has a tile only make way for the others.
  template <int Warps>
  VD_DEVICE void pass_if_idle() {
    if (Core::uniform_warp() / Warps * Warps * formats::Tiling<Format>::kStoredRows < weights_.rows()) return;
    VD_NO_UNROLL
    for (; left_ > 0; left_ -= kWideChunkCols) weight_at_.await(), x_at_.await(), pass_step();
  }

  VD_DEVICE void pass_step() { weight_at_.advance().release(leads_), x_at_.advance().release(leads_); }

  VD_DEVICE uint32_t x_unit() const { return x_at_.unit() + x_at_.step() * (kWideChunkCols / 8 * Rows); }

  VD_DEVICE static void start(Sums& sums, ptx::Quad operand, uint32_t x_unit, int sixteen) {
    ptx::warpgroup_multiply_add<Rows, false>(
        sums, operand, {ptx::shared_memory(), Rows * kUnitBytes, 8 * kUnitBytes, x_unit}, sixteen);
  }

  // While the tensor cores work on one set of registers, the warp fills another: ptxas waits for every
  // product whose registers are touched before it has ended. All between two steps' products is one chain of
  // latencies, so a step asks for the next one's chunks early, and has a single branch.
  VD_DEVICE void by_warpgroups(Sums& sums) {
    const WideUnpacker<Format> unpacker(weights_, Core::warp());
    const bool has_one_slot = x_.slots() == 1,
               needs_care = pinned(has_one_slot || !x_.comes_in_bulk() ? 1 : 0) != 0;
    Core::Stepper::Passed in_use;  // of x, by products that may not have ended
    bool have_come = false;
    const auto await = [&] {
      if (has_one_slot) ptx::warpgroup_wait<0>(), in_use.release(leads_), in_use = {};
      weight_at_.await(), x_at_.await();
      if (needs_care) ptx::fence_async_shared();
    };
    const auto multiply = [&](ptx::Quad(&operands)[4]) {
      if (!have_come) [[unlikely]]
        await();
      unpacker.take(weight_at_, operands);
      const uint32_t unit = x_unit();
      ptx::warpgroup_begin();
      start(sums, operands[0], unit, 0), start(sums, operands[1], unit, 1);
      const Core::Stepper::Passed taken = weight_at_.advance(), read = x_at_.advance();
      const bool weights_have_come = weight_at_.has_come(), x_has_come = x_at_.has_come();
      have_come = weights_have_come && x_has_come && !needs_care;
      start(sums, operands[2], unit, 2), start(sums, operands[3], unit, 3);
      ptx::warpgroup_commit();
      taken.release(leads_);
      ptx::warpgroup_wait<1>();
      in_use.release(leads_);
      in_use = read;
    };

    pass_if_idle<4>();
    // ptxas counts a wait as a use of both sets. Unless they are set here and the loop for the last columns
    // names both, it keeps their registers from every other handler.
    ptx::Quad even[4] = {}, odd[4] = {};
    ptx::warpgroup_fence(sums);
    VD_NO_UNROLL
    for (; left_ >= 2 * kWideChunkCols; left_ -= 2 * kWideChunkCols) multiply(even), multiply(odd);
    ptx::warpgroup_wait<0>();
    in_use.release(leads_), in_use = {};
    VD_NO_UNROLL
    for (int sixteen = 0; 16 * sixteen < left_; ++sixteen) {
      if (sixteen == 4) pass_step();
      if (sixteen % 4 == 0) await(), unpacker.take(weight_at_, odd);
      VD_UNROLL
      for (int i = 0; i < 4; ++i) even[i] = sixteen % 4 == 0 ? odd[i] : even[i];
      ptx::warpgroup_begin();
      start(sums, even[0], x_unit(), sixteen % 4);
      ptx::warpgroup_commit();
      ptx::warpgroup_wait<0>();
      even[0] = even[1], even[1] = even[2], even[2] = even[3];
    }
    ptx::warpgroup_fence(sums);
  }

  // `mma` takes x through registers, and if every warp read all of it, shared memory would set the pace. So
  // two neighbouring warps take half of its rows each, and both of their tiles.
  VD_DEVICE void by_pairs_of_warps(Sums& sums, WideStaging& staging) {
    constexpr int kHalf = Rows / 16;  // of the sums' blocks
    const int lane = lane_index(), warp = Core::warp();
    const WideUnpacker<Format> unpackers[] = {{weights_, warp & ~1}, {weights_, warp | 1}};
    const uint32_t first_unit = lane / 8 % 2 * Rows + warp % 2 * (Rows / 2) + lane / 16 * 8 + lane % 8;
    pass_if_idle<2>();
    VD_NO_UNROLL
    for (; left_ > 0; left_ -= kWideChunkCols) {
      weight_at_.await(), x_at_.await();
      const std::byte* mine = ptx::shared_memory() + (x_unit() + first_unit) * kUnitBytes;
      ptx::Quad operands[2][2];
      VD_UNROLL
      for (int sixteen = 0; sixteen < 4; ++sixteen) {
        if (sixteen > 0 && 16 * sixteen >= left_) break;
        VD_UNROLL
        for (int tile = 0; tile < 2; ++tile)
          if (sixteen % 2 == 0) unpackers[tile].take(weight_at_, operands[tile], sixteen / 2);
        VD_UNROLL
        for (int block = 0; block < kHalf; block += 2) {
          const ptx::Quad rows = ptx::load_matrices(mine + (2 * sixteen * Rows + 8 * block) * kUnitBytes);
          VD_UNROLL
          for (int tile = 0; tile < 2; ++tile) {
            ptx::multiply_add(sums[tile * kHalf + block], operands[tile][sixteen % 2], rows.x, rows.y);
            ptx::multiply_add(sums[tile * kHalf + block + 1], operands[tile][sixteen % 2], rows.z, rows.w);
          }
        }
      }
      pass_step();
    }

    // Each has the other's tile in the half of its sums where the rest of its own belongs. A lane writes
    // where it has just read, so one meeting a round is enough.
    VD_UNROLL
    for (int block = 0; block < kHalf; ++block) {
      float (&first)[4] = sums[block], (&second)[4] = sums[kHalf + block];
      const bool gives_first = warp % 2 != 0;
      const auto given = [&](int i) { return bit_cast<uint32_t>(gives_first ? first[i] : second[i]); };
      staging.rows[warp ^ block % 2][lane] = {given(0), given(1), given(2), given(3)};
      Core::sync();
      const ptx::Quad got = staging.rows[warp ^ (block + 1) % 2][lane];
      const uint32_t words[] = {got.x, got.y, got.z, got.w};
      VD_UNROLL
      for (int i = 0; i < 4; ++i) {
        first[i] = gives_first ? bit_cast<float>(words[i]) : first[i];
        second[i] = gives_first ? second[i] : bit_cast<float>(words[i]);
      }
    }
  }

  const Core::Stream<bf16>&weights_, &x_;
  Core::Stepper weight_at_, x_at_;
  const bool leads_ = lane_index() == 0;
  int left_;  // columns
};

}  // namespace vdcores::gpu
