// Gated DeltaNet between its products: the convolution, the delta rule and the gated norm. A task takes one
// value head of some sequences; see docs/recurrent.md.
#pragma once

#include "ops/recurrent/matrix_cpu.h"
#include "ops/recurrent/matrix_gpu.h"

namespace vdcores {
namespace delta {

/// A piece's view of its log, which is a ring. Rows count from the piece's first.
class Log {
 public:
  VD_DEVICE Log(const Shape& shape, const Piece& piece, const std::byte* chunk, const Sink& blocks)
      : head_(reinterpret_cast<const LogHead*>(chunk)),
        blocks_(blocks),
        piece_(piece),
        size_(shape.logged_rows()),
        first_slot_(piece.position % size_),
        first_col_(shape.matrix_floats()) {}

  /// How many rows before the piece the matrix has not taken in. They were drafts, and have been accepted.
  VD_DEVICE int unsettled_rows() const {
    return lesser(greater(piece_.position - static_cast<int>(head_->settled), 0), size_ - (kTaps - 1));
  }
  VD_DEVICE void settle() const {
    blocks_.put_pair(piece_.block.first, first_col_,
                     {static_cast<float>(piece_.position + piece_.settled_rows), 0});
  }

  /// `row` is negative.
  VD_DEVICE const LoggedRow& operator[](int row) const {
    const int slot = first_slot_ + row;
    return reinterpret_cast<const LoggedRow*>(head_ + 1)[slot < 0 ? slot + size_ : slot];
  }

  VD_DEVICE void add(int row, Gates gates) const {
    if (is_wanted(row)) put(row, kConvolved * kDim / 2, {gates.log_decay, gates.beta});
  }
  /// The values are those of eight bf16.
  VD_DEVICE void add(int row, int part, int col, const Octet& values) const {
    if (!is_wanted(row)) return;
    const auto bits = [&](int i) {
      return bit_cast<float>(pack_pair(values.pairs[i].first, values.pairs[i].second));
    };
    put(row, (part * kDim + col) / 2, {bits(0), bits(1)});
    put(row, (part * kDim + col) / 2 + 2, {bits(2), bits(3)});
  }

 private:
  VD_DEVICE bool is_wanted(int row) const { return row >= greater(0, piece_.rows - size_); }
  VD_DEVICE void put(int row, int offset, Pair words) const {
    const int slot = (first_slot_ + row) % size_;
    blocks_.put_pair(piece_.block.first,
                     first_col_ + kFloatsOf<LogHead> + slot * kFloatsOf<LoggedRow> + offset, words);
  }

  const LogHead* head_;
  const Sink& blocks_;
  const Piece& piece_;
  int size_, first_slot_, first_col_;
};

/// The work of a task on either side of its `Matrix`. Tiles pass between these steps in scratch.
template <class Core, class Matrix>
class Head {
 public:
  /// `constants` has the norm's gain, and then A_log and dt_bias of all heads.
  VD_DEVICE Head(Core& core, const Args& args, const Held<bf16>& constants)
      : core_(core), args_(args), constants_(constants.values()) {}

  VD_DEVICE StagedRow* rows() const { return reinterpret_cast<StagedRow*>(&taps() + 1); }

  /// `given` has a row for each column of the head's query, key and value.
  VD_DEVICE void stage_taps(const Held<bf16>& given) const {
    const Shape& shape = args_.shape;
    core_.each(kConvolved * kDim, [&](int index) {
      const int part = index / kDim, col = index % kDim;
      if (col >= shape.dim_of(part)) return;
      const bf16* from = given.at(part * shape.key_dim + col, 0);
      VD_UNROLL
      for (int tap = 0; tap < kTaps; ++tap)
        taps().of[part][tap][col] = tap < kTaps - shape.taps ? bf16{} : from[tap - (kTaps - shape.taps)];
    });
  }

  VD_DEVICE void stage_gates(Span tile, const Piece& piece, const Held<bf16>& given, const Log& log) const {
    core_.each(tile.size, [&](int index) {
      const int row = tile.begin + index;
      rows()[index].gates = row < 0 ? log[row].gates : gates_of(given, piece.first_row + row);
      log.add(row, rows()[index].gates);
    });
  }

  /// `loaded` begins at `Piece::first_loaded`.
  VD_DEVICE void convolve(int part, Span tile, const Tile<bf16>& loaded, const Log& log) const {
    const Shape& shape = args_.shape;
    const auto input = [&](int row, int col) {
      return row < 0 ? log[row].parts[part] + col
                     : loaded.at(row - Piece::first_loaded(tile.begin), shape.skipped_cols(part) + col);
    };
    const auto stage = [&](int index, int col) {
      const int row = tile.begin + index;
      Octet sums{};
      if (col < shape.dim_of(part)) {
        VD_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          const Octet values = load_octet(input(row - (kTaps - 1) + tap, col));
          sums = sums + times(values, load_octet(taps().of[part][tap] + col));
          if (tap == kTaps - 1) log.add(row, part, col, values);
        }
      }
      VD_UNROLL
      for (Pair& pair : sums.pairs) pair = unpack_pair(pack_pair(silu(pair.first), silu(pair.second)));
      store_octet(rows()[index].parts[part] + col, sums);
      return sum_of_squares(sums);
    };
    Matrix::each_octet(tile.size, part, stage, [&](int index, int col, float squares) {
      constexpr float kEps = 1e-6F;
      if (col > 0 || part == kValue) return;
      rows()[index].factors[part] = inverse_sqrt((squares + kEps) * (part == kQuery ? shape.key_dim : 1));
    });
  }

  /// Norms each row, gates it, and writes it to `out` from `first_row` on.
  VD_DEVICE void finish(int count, const Tile<bf16>& gates, const Sink& out, int first_row) const {
    const Shape& shape = args_.shape;
    const auto result = [&](int row, int col) {
      return load_octet(rows()[row].out + col, rows()[row].out + col + 4);
    };
    const auto put = [&](int row, int col, float squares) {
      if (col >= shape.value_dim) return;
      const float factor = rms_factor(squares, quotient(1, shape.value_dim), args_.eps);
      const Octet gains =
          zip(gates.octet(row, shape.skipped_cols(kGate) + col), load_octet(constants_ + col),
              [&](Pair z, Pair gain) { return Pair{silu(z.first), silu(z.second)} * gain * factor; });
      const Octet values = times(result(row, col), gains);
      out.write([&](const Writer& to) { to.put_octet(first_row + row, col, values, Octet::kSize); });
    };
    Matrix::each_octet(count, kGate, [&](int row, int col) { return sum_of_squares(result(row, col)); }, put);
  }

 private:
  VD_DEVICE static Octet times(const Octet& a, const Octet& b) {
    return zip(a, b, [](Pair x, Pair y) { return x * y; });
  }

  VD_DEVICE StagedTaps& taps() const { return *core_.template scratch<StagedTaps>(); }

  VD_DEVICE Gates gates_of(const Held<bf16>& given, int row) const {
    // A decay of exp(-50) is as good as none left, and keeps a tile's sums of these small enough to subtract.
    constexpr float kLinearFrom = 20, kLeastLogDecay = -50;
    const int heads = args_.shape.value_heads, head = args_.head;
    const auto gate = [&](int which) -> float {
      return args_.gates_are_transposed ? given(which, row) : given(row, which * heads + head);
    };
    const bf16* a_log = constants_ + args_.shape.value_dim + head;
    const float step = gate(1) + a_log[heads];
    const float log_decay = -exponential(*a_log) * (step > kLinearFrom ? step : log1pf(exponential(step)));
    return {log_decay < kLeastLogDecay ? kLeastLogDecay : log_decay, quotient(1, 1 + exponential(-gate(0)))};
  }

  Core& core_;
  const Args& args_;
  const bf16* constants_;
};

}  // namespace delta

/// Takes up to `Rows` rows through the matrix at once. With one, a row's bits do not depend on how its
/// sequence is cut into steps.
template <int Rows>
struct DeltaRule {
  static constexpr auto kName = "delta_rule";
  static constexpr int kVariant = Rows;
  using Args = delta::Args;

  /// `inputs` has four runs for each tile that is not in the log, one for each `delta::Part`.
  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<delta::Piece> pieces, Stream<float, Core> blocks,
                      Stream<bf16, Core> inputs, Held<bf16> gates, Held<bf16> taps, Held<bf16> constants,
                      Sink out, Sink new_blocks) {
    using Matrix = std::conditional_t<Core::kIsGpu, delta::GpuMatrix, delta::CpuMatrix>;
    const delta::Head<Core, Matrix> head(core, args, constants);
    head.stage_taps(taps);
    core.sync();
    for (const delta::Piece piece : pieces) {
      blocks.next_run();
      if (piece.block.count == 0) {
        out.fill(core, Region{{piece.first_row, piece.rows}, {0, out.cols()}},
                 [](int, int) { return Pair{0, 0}; });
        continue;
      }
      Matrix matrix(args.shape);
      matrix.load(blocks);
      const delta::Log log(args.shape, piece, blocks.next().data, new_blocks);
      VD_NO_UNROLL
      for (int row = -log.unsettled_rows();;) {
        if (row == piece.settled_rows) {
          new_blocks.write([&](const Writer& to) { matrix.store(to, piece.block.first); });
          if (core.leads()) log.settle();
        }
        if (row == piece.rows) break;
        const Span tile{row, piece.tile_end(row, args.tile_rows) - row};
        head.stage_gates(tile, piece, gates, log);
        VD_NO_UNROLL
        for (int part = 0; part < delta::kConvolved; ++part)
          head.convolve(part, tile, row < 0 ? Tile<bf16>{} : next_of(inputs), log);
        inputs.release_tile();
        core.sync();
        take_in(matrix, head.rows(), tile.size);
        core.sync();
        if (row >= 0) {
          head.finish(tile.size, next_of(inputs), out, piece.first_row + row);
          inputs.release_tile();
        }
        row += tile.size;
      }
    }
  }

 private:
  template <class Runs>
  VD_DEVICE static Tile<bf16> next_of(Runs& inputs) {
    inputs.next_run();
    return inputs.next();
  }

  template <class Matrix>
  VD_DEVICE static void take_in(Matrix& matrix, delta::StagedRow* rows, int count) {
    constexpr int kFewestAtOnce = 3;
    if constexpr (Rows > 1 && std::is_same_v<Matrix, delta::GpuMatrix>)
      if (count >= kFewestAtOnce) return matrix.step_at_once(rows, count);
    VD_NO_UNROLL
    for (int row = 0; row < count; ++row) matrix.step(rows[row]);
  }
};

}  // namespace vdcores
