// A wide product on tensor cores, which read the weights and x where they lie.
//
// The rows of an operand must be evenly spaced in eights, and a group of weights has two eights. So the
// first warpgroup takes the upper eight of every group and the second the lower, which under a gate are the
// gate rows and the up rows.
#pragma once

#include "ops/linear/wide_unpack.h"

namespace vdcores::gpu {

constexpr int kWideTileRows = kComputeWarps * kWeightGroup;

/// What the warpgroups hand each other in a round of a gate, and in the round before.
struct GateExchange {
  struct alignas(16) Block {
    float sums[4];
  };
  Block blocks[2][kComputeThreads];
};

/// A thread's `sums_[block][2 * g + t]` is for row `8 * block + 2 * (lane % 4) + t` of x, and row `lane / 4`
/// of its warpgroup's eight in the weight group `2 * (warp % 4) + g`.
template <int Rows>
class WideSums {
 public:
  /// Does the whole product. One chunk's products are queued while those of the chunk before still run.
  VD_DEVICE WideSums(Core::Stream<bf16>& weights, Core::Stream<bf16>& x, formats::Bf16 /*format*/) {
    const bool needs_fence = !weights.comes_in_bulk() || !x.comes_in_bulk();
    const int x_chunk_cols = x.chunk_cols(), eight = warpgroup_index() * 8 * kUnitBytes / int{sizeof(bf16)};
    int left = weights.cols(), x_col = 0;
    Loan weight_loan, x_loan;
    const auto end_loans = [&] { weight_loan.end(), x_loan.end(); };
    const auto start_step = [&](int step) {
      ptx::warpgroup_multiply_add<Rows>(
          sums_, {weights.landed() + eight, kWeightGroup * kUnitBytes, kWeightGroup * kWideChunkCols * 2},
          {x.landed() + x_col * Rows, Rows * kUnitBytes, 8 * kUnitBytes}, step);
    };
    // A warpgroup must wait as one, so this cannot depend on what each warp has seen land.
    const bool has_spare_slots = weights.slots() > 1 && x.slots() > 1;
    const auto await_chunks = [&] {
      if (!has_spare_slots) [[unlikely]] {
        ptx::warpgroup_wait<0>();
        end_loans();
      }
      weights.front();
      x.front();
      if (needs_fence) ptx::fence_async_shared();
    };

    ptx::warpgroup_fence(sums_);
    VD_NO_UNROLL
    for (; left >= kWideChunkCols; left -= kWideChunkCols) {
      await_chunks();
      ptx::warpgroup_begin();
      VD_UNROLL
      for (int step = 0; step < kWideChunkCols / kStepCols; ++step) start_step(step);
      ptx::warpgroup_commit();
      x_col = x_col + kWideChunkCols == x_chunk_cols ? 0 : x_col + kWideChunkCols;
      const Loan next_weight_loan = weights.lend(), next_x_loan = x_col == 0 ? x.lend() : Loan();
      ptx::warpgroup_wait<1>();
      end_loans();
      weight_loan = next_weight_loan, x_loan = next_x_loan;
    }
    VD_NO_UNROLL
    for (int step = 0; step * kStepCols < left; ++step) {
      await_chunks();
      ptx::warpgroup_begin();
      start_step(step);
      ptx::warpgroup_commit();
    }
    ptx::warpgroup_wait<0>();
    ptx::warpgroup_fence(sums_);
    end_loans();
    weights.close();
    x.close();
  }

  /// The same for packed weights, which the tensor cores take from registers. While they work on one set, the
  /// warp fills another: ptxas waits for every product whose registers are touched before it has ended.
  template <class Format>
  VD_DEVICE WideSums(Core::Stream<bf16>& weights, Core::Stream<bf16>& x, Format /*format*/) {
    constexpr int kSteps = kWideChunkCols / kStepCols;
    const int x_chunk_cols = x.chunk_cols();
    int left = x.cols(), x_col = 0;
    WideUnpacker<Format> unpacker(weights);
    Loan loan;
    const auto await_x = [&] {
      if (x.slots() == 1) [[unlikely]] {
        ptx::warpgroup_wait<0>();
        loan.end();
      }
      x.front();
      if (!x.comes_in_bulk()) ptx::fence_async_shared();
    };
    const auto start_step = [&](ptx::Quad operand, int step) {
      ptx::warpgroup_multiply_add<Rows, false>(
          sums_, operand, {x.landed() + x_col * Rows, Rows * kUnitBytes, 8 * kUnitBytes}, step);
    };
    const auto multiply = [&](ptx::Quad(&operands)[kSteps]) {
      unpacker.take(operands);
      await_x();
      ptx::warpgroup_begin();
      VD_UNROLL
      for (int step = 0; step < kSteps; ++step) start_step(operands[step], step);
      ptx::warpgroup_commit();
      x_col = x_col + kWideChunkCols == x_chunk_cols ? 0 : x_col + kWideChunkCols;
      const Loan next_loan = x_col == 0 ? x.lend() : Loan();
      ptx::warpgroup_wait<1>();
      loan.end();
      loan = next_loan;
    };

    ptx::Quad even[kSteps], odd[kSteps];
    ptx::warpgroup_fence(sums_);
    VD_NO_UNROLL
    for (; left >= 2 * kWideChunkCols; left -= 2 * kWideChunkCols) multiply(even), multiply(odd);
    ptx::warpgroup_wait<0>();
    VD_NO_UNROLL
    for (int step = 0; step * kStepCols < left; ++step) {
      if (step == kSteps) {
        if ((x_col += kWideChunkCols) == x_chunk_cols) loan.end(), loan = x.lend(), x_col = 0;
      }
      if (step % kSteps == 0) unpacker.take(even);
      await_x();
      ptx::warpgroup_begin();
      start_step(even[0], step % kSteps);
      ptx::warpgroup_commit();
      ptx::warpgroup_wait<0>();
      even[0] = even[1], even[1] = even[2], even[2] = even[3];
    }
    ptx::warpgroup_fence(sums_);
    loan.end();
    weights.close();
    x.close();
  }

  /// `factors` has the last units of each tile.
  VD_DEVICE void scale_weight_rows(const Tile<bf16>& factors) {
    const int last = (factors.rows - 1) >> factors.group_shift;
    VD_UNROLL
    for (int g = 0; g < 2; ++g) {
      const int tile = lesser(Core::warp() % 4 * 2 + g, last);
      const float factor = formats::row_factor(factors.data + tile * formats::kTileUnitBytes,
                                               8 * warpgroup_index() + lane_index() / 4);
      VD_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) sums_[i / 2][2 * g + i % 2] *= factor;
    }
    ptx::warpgroup_fence(sums_);  // or the products are put off, and both forms of the sums kept
  }

  /// `bias` has a value for each of a whole tile's rows.
  VD_DEVICE void add_to_weight_rows(const bf16* bias) {
    VD_UNROLL
    for (int g = 0; g < 2; ++g) {
      const float term =
          bias[(Core::warp() % 4 * 2 + g) * kWeightGroup + 8 * warpgroup_index() + lane_index() / 4];
      VD_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i) sums_[i / 2][2 * g + i % 2] += term;
    }
  }

  /// Multiplies by a factor for each row of x.
  VD_DEVICE void scale(const float* factors) {
    const float* mine = factors + lane_index() % 4 * 2;
    VD_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const Pair factor = load_pair(mine + 8 * block);
      VD_UNROLL
      for (int i = 0; i < 4; ++i) sums_[block][i] *= i % 2 == 0 ? factor.first : factor.second;
    }
  }

  /// Each warpgroup finishes every second block, and keeps the results in its even blocks.
  template <class Gate>
  VD_DEVICE void gate(GateExchange& exchange, Gate gated) {
    Core::uniform_warp() < 4 ? gate_as<false>(exchange, gated) : gate_as<true>(exchange, gated);
  }

  /// Neighbouring weight rows lie in lanes four apart, which trade one value so that each has a pair.
  template <class Output>
  VD_DEVICE void store(bool is_gated, const Output& y) {
    const int rows = y.rows(), cols = y.cols();
    const bool is_odd = lane_index() / 4 % 2 != 0;
    each_block(is_gated, [&](int /*block*/, float (&four)[4]) {
      VD_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const float even_row = four[i], odd_row = four[i + 1];
        const float traded = shuffle_xor(is_odd ? even_row : odd_row, 4);
        four[i] = is_odd ? traded : even_row;
        four[i + 1] = is_odd ? odd_row : traded;
      }
    });
    const auto put_all = [&](const Writer& writer) {
      // These are made inside the loop over the stores, or all that follows from them is hoisted and spilled.
      ptx::warpgroup_fence(sums_);
      const int eight = 8 * warpgroup_index(), group_cols = is_gated ? kGateRun : kWeightGroup;
      const int first_row = (is_gated ? eight : 0) + lane_index() % 4 * 2 + lane_index() / 4 % 2;
      const int col = (is_gated ? 0 : eight) + Core::warp() % 4 * 2 * group_cols + lane_index() / 8 * 2;
      const int first_rows = col < cols ? rows : 0, second_rows = col + group_cols < cols ? rows : 0;
      const Writer first = writer.from(col), second = writer.from(col + group_cols);
      each_block(is_gated, [&](int block, const float (&four)[4]) {
        const int row = first_row + 8 * block;
        const Target first_to = first.target(row, 0), second_to = second.target(row, 0);
        if (row < first_rows) first_to.put({four[0], four[1]});
        if (row < second_rows) second_to.put({four[2], four[3]});
      });
    };
    y.write([&](const Writer& writer) { writer.specialized(put_all); });
  }

 private:
  static constexpr int kBlocks = Rows / 8, kStepCols = 16;

  VD_DEVICE static int warpgroup_index() { return Core::warp() / 4; }

  template <bool HasUps, class Gate>
  VD_DEVICE void gate_as(GateExchange& exchange, Gate gated) {
    VD_UNROLL
    for (int round = 0; round < kBlocks / 2; ++round) {
      const float (&given)[4] = sums_[2 * round + (HasUps ? 0 : 1)];
      exchange.blocks[round % 2][ptx::thread_index()] = {given[0], given[1], given[2], given[3]};
      Core::sync();
      const GateExchange::Block taken =
          exchange.blocks[round % 2][ptx::thread_index() ^ (kComputeThreads / 2)];
      VD_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float kept = sums_[2 * round + (HasUps ? 1 : 0)][i];
        sums_[2 * round][i] = HasUps ? gated(taken.sums[i], kept) : gated(kept, taken.sums[i]);
      }
    }
  }

  template <class F>
  VD_DEVICE void each_block(bool is_gated, F f) {
    VD_UNROLL
    for (int block = 0; block < kBlocks; block += 2) f(block, sums_[block]);
    if (is_gated) return;
    VD_UNROLL
    for (int block = 1; block < kBlocks; block += 2) f(block, sums_[block]);
  }

  float sums_[kBlocks][4] = {};
};

}  // namespace vdcores::gpu
