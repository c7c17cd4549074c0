// Sixteen rows through a head's matrix at once, on tensor cores. With S as it was before them, k and q
// normed, G the running sum of the log decays, and f(t, j) = exp(G[t] - G[j]):
//
//   r[t]   = v[t] - exp(G[t]) S k[t]
//   u[t]   = beta[t] (r[t] - sum over j < t of f(t, j) (k[t] . k[j]) u[j])
//   out[t] = exp(G[t]) S q[t] + sum over j <= t of f(t, j) (q[t] . k[j]) u[j]
//   S      = exp(G[last]) S + sum over j of f(last, j) u[j] k[j]^T
//
// So u is r times a triangular matrix, the tile's `changes`. That and the `scores` in the third line do not
// depend on S, and any core can prepare them. Both also take in the factors that norm q and k.
#pragma once

#include "ops/recurrent/head.h"
#include "ops/recurrent/matrix_gpu.h"

namespace vdcores::delta {

/// The sums of two MMAs side by side, 16 by 16. A lane has columns [n][i] and [n][i + 2] of two rows.
struct Square {
  float sums[2][4] = {};

  /// Calls `f(n, i, col)` for this lane's four columns.
  template <class F>
  VD_DEVICE static void each_col(F f) {
    VD_UNROLL
    for (int index = 0; index < 4; ++index)
      f(index / 2, index % 2, index / 2 * 8 + gpu::lane_index() % 4 * 2 + index % 2);
  }
  /// This lane's upper or lower one.
  VD_DEVICE static int row(int r) { return gpu::lane_index() / 4 + 8 * r; }

  VD_DEVICE static ptx::Quad packed(const float (&left)[4], const float (&right)[4]) {
    return {pack_pair(left[0], left[1]), pack_pair(left[2], left[3]), pack_pair(right[0], right[1]),
            pack_pair(right[2], right[3])};
  }
  VD_DEVICE ptx::Quad packed() const { return packed(sums[0], sums[1]); }

  /// Adds a b^T.
  VD_DEVICE void add(ptx::Quad a, ptx::Quad b) {
    ptx::multiply_add(sums[0], a, b.x, b.z);
    ptx::multiply_add(sums[1], a, b.y, b.w);
  }

  /// Lanes 0 to 15 get an element each.
  VD_DEVICE float diagonal() const {
    const int lane = gpu::lane_index(), from = lane % 8 * 4 + lane % 8 / 2;
    const bool is_odd = lane / 4 % 2 != 0;
    const float upper = gpu::shuffle(is_odd ? sums[0][1] : sums[0][0], from),
                lower = gpu::shuffle(is_odd ? sums[1][3] : sums[1][2], from);
    return lane < 8 ? upper : lower;
  }
};

/// Where this lane's row of `ldmatrix` lies, for 16 columns of a part.
VD_DEVICE const bf16* square_at(const TilePart& part, int col) {
  return part.at(gpu::lane_index() % kTileRows, col + gpu::lane_index() / kTileRows * 8);
}

/// One warp's work on a tile's small matrices.
class TileScores {
 public:
  VD_DEVICE void multiply(const TilePart& queries, const TilePart& keys) {
    key_key_ = query_key_ = query_query_ = {};
    VD_UNROLL
    for (int col = 0; col < kDim; col += kTileRows) {
      const ptx::Quad k = ptx::load_matrices(square_at(keys, col)),
                      q = ptx::load_matrices(square_at(queries, col));
      key_key_.add(k, k), query_key_.add(q, k), query_query_.add(q, q);
    }
  }

  /// `put(byte, word)` writes to the `PreparedTile`.
  template <class Put>
  VD_DEVICE void finish(const Head& head, const TileRecord& tile, Put put) {
    const int lane = gpu::lane_index();
    const Gates gates = lane < tile.rows ? head.gates_of(tile.first_row + lane) : Gates{0, 0};
    const float key_factor = length_factor(key_key_.diagonal(), kKey, head.args.shape),
                query_factor = length_factor(query_query_.diagonal(), kQuery, head.args.shape);
    const float sum = gpu::running_sum<kTileRows>(gates.log_decay),
                last_sum = gpu::shuffle(sum, kTileRows - 1);
    const auto put_float = [&](int byte, float value) { put(byte + lane * 4, bit_cast<uint32_t>(value)); };
    if (lane < kTileRows) {
      put_float(PreparedTile::kKeyFactorsAt, exponential(sum) * key_factor);
      put_float(PreparedTile::kQueryFactorsAt, exponential(sum) * query_factor);
      put_float(PreparedTile::kFadesAt, exponential(last_sum - sum));
      if (lane == 0) put_float(PreparedTile::kDecayAt, exponential(last_sum));
    }

    float row_sums[2], row_factors[2];
    VD_UNROLL
    for (int r = 0; r < 2; ++r)
      row_sums[r] = gpu::shuffle(sum, Square::row(r)),
      row_factors[r] = gpu::shuffle(query_factor, Square::row(r));
    Square changes;
    Square::each_col([&](int n, int i, int col) {
      const float col_sum = gpu::shuffle(sum, col), factor = gpu::shuffle(key_factor, col),
                  beta = gpu::shuffle(gates.beta, col) * factor;
      VD_UNROLL
      for (int r = 0; r < 2; ++r) {
        const int at = 2 * r + i, ahead = col - Square::row(r);
        const float fade = exponential(-fabsf(col_sum - row_sums[r]));
        changes.sums[n][at] = ahead == 0 ? beta : 0;
        key_key_.sums[n][at] *= ahead > 0 ? beta * factor * fade : 0;
        query_key_.sums[n][at] *= ahead <= 0 ? row_factors[r] * fade : 0;
      }
    });
    substitute(changes.sums, key_key_.sums);

    const auto put_square = [&](int byte, ptx::Quad words) {
      constexpr int kRowBytes = kTileRows * sizeof(bf16);
      byte += lane / 4 * kRowBytes + lane % 4 * 4;
      put(byte, words.x), put(byte + 8 * kRowBytes, words.y);
      put(byte + kUnitBytes, words.z), put(byte + 8 * kRowBytes + kUnitBytes, words.w);
    };
    put_square(PreparedTile::kChangesAt, changes.packed());
    put_square(PreparedTile::kScoresAt, query_key_.packed());
  }

 private:
  /// From each column t of `u`, in order, subtracts weights[j][t] times every earlier column j.
  VD_DEVICE static void substitute(float (&u)[2][4], const float (&weights)[2][4]) {
    const int lane = gpu::lane_index();
    VD_UNROLL
    for (int j = 0; j < kTileRows - 1; ++j) {
      const int with_col = lane / 4 * 4 + j % 8 / 2, with_row = j % 8 * 4 + lane % 4;
      const float done[2] = {gpu::shuffle(u[j / 8][j % 2], with_col),
                             gpu::shuffle(u[j / 8][j % 2 + 2], with_col)};
      Square::each_col([&](int n, int i, int /*col*/) {
        if (n < (j + 1) / 8) return;
        const float weight = gpu::shuffle(weights[n][j / 8 * 2 + i], with_row);
        u[n][i] -= weight * done[0], u[n][i + 2] -= weight * done[1];
      });
    }
  }

  Square key_key_, query_key_, query_query_;
};

class GpuTiles {
 public:
  /// Takes a tile into the matrix. Returns its results in this warp's columns, with a row for each of its
  /// own.
  VD_DEVICE static Square take_in(GpuMatrix& matrix, const PreparedTile& tile) {
    auto& units = matrix.units_;
    const int lane = gpu::lane_index(), row = lane % kTileRows, half = lane / kTileRows * 8;
    Square known, out;  // the first has a column for each row, as u has
    VD_UNROLL
    for (int unit = 0; unit < GpuMatrix::kUnits; unit += 2) {
      const ptx::Quad part = Square::packed(units[unit], units[unit + 1]);
      known.add(part, ptx::load_matrices(square_at(tile.parts[kKey], 8 * unit)));
      out.add(ptx::load_matrices(square_at(tile.parts[kQuery], 8 * unit)), part);
    }

    const ptx::Quad v = ptx::load_matrices_transposed(square_at(tile.parts[kValue], gpu::Core::warp() * 16));
    const Pair values[2][2] = {{unpack_pair(v.x), unpack_pair(v.z)}, {unpack_pair(v.y), unpack_pair(v.w)}};
    Square::each_col([&](int n, int i, int col) {
      VD_UNROLL
      for (int r = 0; r < 2; ++r) {
        const float value = i == 0 ? values[n][r].first : values[n][r].second;
        known.sums[n][2 * r + i] = value - tile.key_factors[col] * known.sums[n][2 * r + i];
        out.sums[n][2 * r + i] *= tile.query_factors[Square::row(r)];
      }
    });
    const ptx::Quad changes = ptx::load_matrices_transposed(&tile.changes[row][half]);
    Square u;
    u.add(known.packed(), {changes.x, changes.z, changes.y, changes.w});
    out.add(ptx::load_matrices(&tile.scores[row][half]), u.packed());

    Square::each_col(
        [&](int n, int i, int col) { u.sums[n][i] *= tile.fades[col], u.sums[n][i + 2] *= tile.fades[col]; });
    const ptx::Quad faded = u.packed();
    const float decay = tile.decay;
    VD_UNROLL
    for (int unit = 0; unit < GpuMatrix::kUnits; unit += 2) {
      const ptx::Quad k = ptx::load_matrices_transposed(square_at(tile.parts[kKey], 8 * unit));
      VD_UNROLL
      for (int i = 0; i < 8; ++i) units[unit + i / 4][i % 4] *= decay;
      ptx::multiply_add(units[unit], faded, k.x, k.y);
      ptx::multiply_add(units[unit + 1], faded, k.z, k.w);
    }
    return out;
  }

  /// Each warp's sums of squares of each row.
  struct alignas(16) Squares {
    float of[kTileRows][gpu::kComputeWarps];
  };

  /// Norms and gates those results, and writes them to these rows of `out`.
  VD_DEVICE static void finish(const Square& results, ptx::Quad gates, const Args& args, Squares& squares,
                               Span rows, const Sink& out) {
    const int lane = gpu::lane_index(), warp = gpu::Core::warp();
    const auto pair = [&](int n, int r) { return Pair{results.sums[n][2 * r], results.sums[n][2 * r + 1]}; };
    VD_UNROLL
    for (int r = 0; r < 2; ++r) {
      const Pair own = pair(0, r) * pair(0, r) + pair(1, r) * pair(1, r);
      const float sum = gpu::combine_lanes<1, 4>(own.first + own.second, gpu::Plus{});
      if (lane % 4 == 0) squares.of[Square::row(r)][warp] = sum;
    }
    gpu::Core::sync();
    const uint32_t gate_words[2][2] = {{gates.x, gates.y}, {gates.z, gates.w}};
    Pair values[2][2];
    VD_UNROLL
    for (int r = 0; r < 2; ++r) {
      const Pair some = load_pair(&squares.of[Square::row(r)][lane % 4 * 2]);
      const float factor = norm_factor(gpu::combine_lanes<1, 4>(some.first + some.second, gpu::Plus{}), args);
      VD_UNROLL
      for (int n = 0; n < 2; ++n) values[n][r] = pair(n, r) * unpack_pair(gate_words[n][r]) * factor;
    }
    if (warp * 16 >= out.cols()) return;
    out.write([&](const Writer& writer) {
      writer.from(warp * 16 + lane % 4 * 2).specialized([&](const Writer& to) {
        VD_UNROLL
        for (int i = 0; i < 4; ++i)
          if (Square::row(i % 2) < rows.size)
            to.put_pair(rows.begin + Square::row(i % 2), i / 2 * 8, values[i / 2][i % 2]);
      });
    });
  }
};

}  // namespace vdcores::delta
