// A head's matrix in the registers of the compute core. It is held transposed, as the sums of MMAs: a warp
// has 16 value columns as its rows, and all key columns. So no product with it needs a sum across warps.
#pragma once

#include "ops/recurrent/shape.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::delta {

class GpuMatrix {
 public:
  VD_DEVICE explicit GpuMatrix(const Shape& shape) : shape_(shape), chunks_(shape.matrix_chunks()) {}

  /// As `CpuMatrix::each_column_pair`. Two warps take each part, and wait for no other.
  template <class F>
  VD_DEVICE static void each_column_pair(gpu::Core::Stream<bf16>& inputs, F f) {
    inputs.next_run(kConvolved);
    inputs.deal<kDim / 2 / ptx::kWarpSize>(kConvolved, [&](int part, const bf16* chunk, auto release) {
      f(part, 2 * ptx::thread_index() % kDim,
        packed_tile<bf16>(reinterpret_cast<const std::byte*>(chunk), 0, inputs.chunk_cols(), 0));
      release();
    });
  }

  /// A block has each thread's first unit, then each thread's second, and so on.
  VD_DEVICE void load(gpu::Core::Stream<float>& block) {
    VD_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      Unit loaded[kChunkUnits] = {};
      if (chunk < chunks_) {
        const Unit* mine = reinterpret_cast<const Unit*>(block.front()) + ptx::thread_index();
        VD_UNROLL
        for (int unit = 0; unit < kChunkUnits; ++unit) loaded[unit] = mine[unit * gpu::kComputeThreads];
        block.pop();
      }
      VD_UNROLL
      for (int i = 0; i < 4 * kChunkUnits; ++i)
        units_[chunk * kChunkUnits + i / 4][i % 4] = loaded[i / 4].values[i % 4];
    }
  }

  /// `to` writes fp32, and is not polled.
  VD_DEVICE void store(const Writer& to, int block) const {
    const UnitWriter mine = to.units_from(block, 4 * ptx::thread_index());
    VD_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      const float (&values)[4] = units_[unit];
      if (unit / kChunkUnits < chunks_)
        mine.put(0, unit * gpu::kComputeThreads, Unit{{values[0], values[1], values[2], values[3]}});
    }
  }

  /// One row, all in fp32. It keeps neither the key nor the query, since the matrix leaves few registers.
  VD_DEVICE void step(StagedRow& row) {
    float known[2][2] = {}, out[2][2] = {}, change[2];
    const float decay = exponential(row.gates.log_decay);
    const float key_factor =
        each_unit(row, kKey, [&](int unit, Pair keys) { add_products(known, unit, keys); });
    VD_UNROLL
    for (int r = 0; r < 2; ++r)
      change[r] = (row.parts[kValue][value_col(r)] - decay * key_factor * total(known[r])) * row.gates.beta *
                  key_factor;
    each_unit(row, kKey, [&](int unit, Pair keys) {
      VD_UNROLL
      for (int i = 0; i < 4; ++i)
        units_[unit][i] = fmaf(change[i / 2], i % 2 == 0 ? keys.first : keys.second, decay * units_[unit][i]);
    });
    const float query_factor =
        each_unit(row, kQuery, [&](int unit, Pair queries) { add_products(out, unit, queries); });
    VD_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float result = total(out[r]) * query_factor;
      if (gpu::lane_index() % 4 == 0) row.out[value_col(r)] = result;
    }
  }

 private:
  friend class GpuTiles;

  static constexpr int kUnits = kDim / 8, kChunks = kDim / kChunkKeys;
  static constexpr int kChunkUnits = kChunkFloats / 4 / gpu::kComputeThreads;
  static_assert(kDim == 16 * gpu::kComputeWarps && kChunks * kChunkUnits == kUnits);

  struct alignas(kUnitBytes) Unit {
    float values[4];
  };

  /// That of this lane's upper or lower row.
  VD_DEVICE static int value_col(int r) { return gpu::Core::warp() * 16 + gpu::lane_index() / 4 + 8 * r; }

  /// Calls `f(unit, pair)` for this lane's columns of a vector, and returns what norms it.
  template <class F>
  VD_DEVICE float each_unit(const StagedRow& row, int part, F f) const {
    const bf16* mine = row.parts[part] + gpu::lane_index() % 4 * 2;
    float squares[2] = {};
    VD_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      const Pair pair = load_pair(mine + unit * 8);
      squares[0] += pair.first * pair.first, squares[1] += pair.second * pair.second;
      f(unit, pair);
    }
    return length_factor(total(squares), part, shape_);
  }

  VD_DEVICE void add_products(float (&sums)[2][2], int unit, Pair factors) const {
    VD_UNROLL
    for (int i = 0; i < 4; ++i)
      sums[i / 2][i % 2] =
          fmaf(units_[unit][i], i % 2 == 0 ? factors.first : factors.second, sums[i / 2][i % 2]);
  }

  VD_DEVICE static float total(const float (&sums)[2]) {
    return gpu::combine_lanes<1, 4>(sums[0] + sums[1], gpu::Plus{});
  }

  const Shape& shape_;
  int chunks_;
  float units_[kUnits][4];  // eight key columns each
};

}  // namespace vdcores::delta
