// A head's matrix in the registers of the compute core. It is held transposed, as the sums of MMAs: a warp
// has 16 value columns as its rows, and all key columns. So no product with it needs a sum across warps.
#pragma once

#include "ops/recurrent/shape.h"
#include "runtime/cuda/compute_core.h"

namespace vdcores::delta {

class GpuMatrix {
 public:
  VD_DEVICE explicit GpuMatrix(const Shape& shape) : chunks_(shape.matrix_chunks()) {}

  /// As `CpuMatrix::each_octet`, with half a warp for a row. Calls of different `turn` begin at different
  /// warps, so that the parts of a single row are done side by side.
  template <class First, class Second>
  VD_DEVICE static void each_octet(int rows, int turn, First first, Second second) {
    constexpr int kLanes = kDim / Octet::kSize;
    static_assert(kTileRows * kLanes == gpu::kComputeThreads);
    const int upper = 2 * ((gpu::Core::uniform_warp() - 3 * turn) & (gpu::kComputeWarps - 1));
    if (upper >= rows) return;
    const int row = upper + gpu::lane_index() / kLanes, col = gpu::lane_index() % kLanes * Octet::kSize;
    const float sum = gpu::combine_lanes<1, kLanes>(row < rows ? first(row, col) : 0, gpu::Plus{});
    if (row < rows) second(row, col, sum);
  }

  /// A block has each thread's first pair, then each thread's second, and so on.
  template <class Chunks>
  VD_DEVICE void load(Chunks& block) {
    VD_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Pair* from = nullptr;
      if (chunk < chunks_) from = reinterpret_cast<const Pair*>(block.next().data) + ptx::thread_index();
      VD_UNROLL
      for (int pair = 0; pair < kChunkPairs; ++pair) {
        const Pair values = chunk < chunks_ ? from[pair * gpu::kComputeThreads] : Pair{0, 0};
        float (&unit)[4] = units_[(chunk * kChunkPairs + pair) / 2];
        unit[pair % 2 * 2] = values.first, unit[pair % 2 * 2 + 1] = values.second;
      }
    }
  }

  VD_DEVICE void store(const Writer& to, int block) const {
    to.from(2 * ptx::thread_index()).specialized([&](const Writer& mine) {
      VD_UNROLL
      for (int pair = 0; pair < 2 * kUnits; ++pair) {
        const float (&unit)[4] = units_[pair / 2];
        if (pair / kChunkPairs < chunks_)
          mine.put_pair(block, 2 * pair * gpu::kComputeThreads, {unit[pair % 2 * 2], unit[pair % 2 * 2 + 1]});
      }
    });
  }

  /// One row, all in fp32.
  VD_DEVICE void step(StagedRow& row) {
    uint32_t key[kUnits], query[kUnits];
    load_pairs(row.parts[kKey], key);
    float known[2][2] = {};
    VD_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) add_products(known, unit, unpack_pair(key[unit]));

    load_pairs(row.parts[kQuery], query);
    const float decay = exponential(row.gates.log_decay), key_factor = row.factors[kKey];
    float change[2], out[2][2] = {};
    VD_UNROLL
    for (int r = 0; r < 2; ++r)
      change[r] = (row.parts[kValue][value_col(r)] - decay * key_factor * total(known[r])) * row.gates.beta *
                  key_factor;
    VD_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      const Pair keys = unpack_pair(key[unit]);
      VD_UNROLL
      for (int i = 0; i < 4; ++i)
        units_[unit][i] =
            fmaf(decay, units_[unit][i], change[i / 2] * (i % 2 == 0 ? keys.first : keys.second));
      add_products(out, unit, unpack_pair(query[unit]));
    }
    VD_UNROLL
    for (int r = 0; r < 2; ++r) {
      const float result = total(out[r]) * row.factors[kQuery];
      if (gpu::lane_index() % 4 == 0) row.out[value_col(r)] = result;
    }
  }

  /// Up to 16 rows at once, on tensor cores. With S as it was before them, G the running sum of the log
  /// decays, and f(t, j) = exp(G[t] - G[j]):
  ///
  ///   u[t]   = beta[t] (v[t] - exp(G[t]) S k[t] - sum over j < t of f(t, j) (k[t] . k[j]) u[j])
  ///   out[t] = exp(G[t]) S q[t] + sum over j <= t of f(t, j) (q[t] . k[j]) u[j]
  ///   S      = exp(G[last]) S + sum over j of f(last, j) u[j] k[j]^T
  ///
  /// Each warp works out the two small matrices for itself, which is quicker than a barrier.
  VD_DEVICE void step_at_once(StagedRow* rows, int count) {
    // The last row stands in for those that are missing, with gates that change nothing.
    const auto row_of = [&](int index) -> StagedRow& { return rows[lesser(index, count - 1)]; };
    const int lane = gpu::lane_index();
    const bf16* keys = row_of(lane % 16).parts[kKey] + lane / 16 * 8;
    const bf16* queries = row_of(lane % 16).parts[kQuery] + lane / 16 * 8;
    Square change = {}, out = {}, key_key = {}, query_key = {};
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 2) {
      const ptx::Quad k = ptx::load_matrices(keys + unit * 8), q = ptx::load_matrices(queries + unit * 8);
      const ptx::Quad matrix = packed(units_[unit], units_[unit + 1]);
      add_transposed(change, matrix, k);
      add_transposed(out, matrix, q);
      add_transposed(key_key, k, k);
      add_transposed(query_key, q, k);
    }

    const float sums = running_sum(lane < count ? rows[lane].gates.log_decay : 0);
    const float sum_of_row[2] = {gpu::shuffle(sums, lane / 4), gpu::shuffle(sums, lane / 4 + 8)};
    const float last_sum = gpu::shuffle(sums, kTileRows - 1);
    float fade_to_last[2][2];
    each_col([&](int n, int i, int col) {
      const StagedRow& row = row_of(col);
      const float sum = gpu::shuffle(sums, col), decay = exponential(sum), key_factor = row.factors[kKey];
      const float beta = col < count ? row.gates.beta * key_factor : 0;
      fade_to_last[n][i] = exponential(last_sum - sum);
      VD_UNROLL
      for (int r = 0; r < 2; ++r) {
        const int at = 2 * r + i, ahead = col - (lane / 4 + 8 * r);
        const float fade = exponential(-fabsf(sum - sum_of_row[r]));
        change[n][at] = beta * (row.parts[kValue][value_col(r)] - decay * key_factor * change[n][at]);
        out[n][at] *= decay;
        key_key[n][at] *= ahead > 0 ? beta * key_factor * fade : 0;
        query_key[n][at] *= ahead <= 0 ? fade : 0;
      }
    });
    substitute(change, key_key);

    add_transposed(out, packed(change[0], change[1]), packed(query_key[0], query_key[1]));
    each_col([&](int n, int i, int col) {
      VD_UNROLL
      for (int r = 0; r < 2; ++r) {
        if (col < count) rows[col].out[value_col(r)] = out[n][2 * r + i] * rows[col].factors[kQuery];
        change[n][2 * r + i] *= fade_to_last[n][i];
      }
    });
    add_outer_products(exponential(last_sum), packed(change[0], change[1]), keys);
  }

 private:
  /// The sums of two MMAs side by side, 16 by 16.
  using Square = float[2][4];

  static constexpr int kUnits = kDim / 8, kChunks = kDim / kChunkKeys;
  static constexpr int kChunkPairs = kChunkFloats / 2 / gpu::kComputeThreads;
  static_assert(kDim == 16 * gpu::kComputeWarps && kChunks * kChunkPairs == 2 * kUnits);

  /// That of this lane's upper or lower row.
  VD_DEVICE static int value_col(int r) { return gpu::Core::warp() * 16 + gpu::lane_index() / 4 + 8 * r; }

  /// Calls `f(n, i, col)` for this lane's four columns of a `Square`, which are at [n][i] and [n][i + 2].
  template <class F>
  VD_DEVICE static void each_col(F f) {
    VD_UNROLL
    for (int index = 0; index < 4; ++index)
      f(index / 2, index % 2, index / 2 * 8 + gpu::lane_index() % 4 * 2 + index % 2);
  }

  /// This lane's two columns of each unit. All rows of the loaded matrices are the same.
  VD_DEVICE static void load_pairs(const bf16* vector, uint32_t (&pairs)[kUnits]) {
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 4) {
      const ptx::Quad four = ptx::load_matrices(vector + (unit + gpu::lane_index() / 8) * 8);
      pairs[unit] = four.x, pairs[unit + 1] = four.y, pairs[unit + 2] = four.z, pairs[unit + 3] = four.w;
    }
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

  /// Over the first 16 lanes.
  VD_DEVICE static float running_sum(float value) {
    VD_UNROLL
    for (int distance = 1; distance < kTileRows; distance *= 2) {
      const float earlier = gpu::shuffle(value, greater(0, gpu::lane_index() - distance));
      if (gpu::lane_index() >= distance) value += earlier;
    }
    return value;
  }

  VD_DEVICE static ptx::Quad packed(const float (&left)[4], const float (&right)[4]) {
    return {pack_pair(left[0], left[1]), pack_pair(left[2], left[3]), pack_pair(right[0], right[1]),
            pack_pair(right[2], right[3])};
  }

  /// sums += a b^T
  VD_DEVICE static void add_transposed(Square& sums, ptx::Quad a, ptx::Quad b) {
    ptx::multiply_add(sums[0], a, b.x, b.z);
    ptx::multiply_add(sums[1], a, b.y, b.w);
  }

  /// From each column t of `u`, in order, subtracts weights[j][t] times every earlier column j. Doing this in
  /// fp32 spares an inverse, and its rounding to bf16.
  VD_DEVICE static void substitute(Square& u, const Square& weights) {
    const int lane = gpu::lane_index();
    VD_UNROLL
    for (int j = 0; j < kTileRows - 1; ++j) {
      const int with_col = lane / 4 * 4 + j % 8 / 2, with_row = j % 8 * 4 + lane % 4;
      const float done[2] = {gpu::shuffle(u[j / 8][j % 2], with_col),
                             gpu::shuffle(u[j / 8][j % 2 + 2], with_col)};
      each_col([&](int n, int i, int /*col*/) {
        if (n < (j + 1) / 8) return;
        const float weight = gpu::shuffle(weights[n][j / 8 * 2 + i], with_row);
        u[n][i] -= weight * done[0], u[n][i + 2] -= weight * done[1];
      });
    }
  }

  VD_DEVICE void add_outer_products(float decay, ptx::Quad changes, const bf16* keys) {
    VD_UNROLL
    for (int unit = 0; unit < kUnits; unit += 2) {
      const ptx::Quad k = ptx::load_matrices_transposed(keys + unit * 8);
      VD_UNROLL
      for (int i = 0; i < 8; ++i) units_[unit + i / 4][i % 4] *= decay;
      ptx::multiply_add(units_[unit], changes, k.x, k.y);
      ptx::multiply_add(units_[unit + 1], changes, k.z, k.w);
    }
  }

  int chunks_;
  float units_[kUnits][4];  // eight key columns each
};

}  // namespace vdcores::delta
