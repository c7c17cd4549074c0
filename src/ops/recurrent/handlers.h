// Gated DeltaNet between its products: the convolution, the delta rule and the gated norm. A task takes one
// value head of some sequences; see docs/recurrent.md.
#pragma once

#include "ops/recurrent/head.h"
#include "ops/recurrent/matrix_cpu.h"
#include "ops/recurrent/matrix_gpu.h"

namespace vdcores::delta {

template <class Core>
using MatrixOn = std::conditional_t<Core::kIsGpu, GpuMatrix, CpuMatrix>;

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
    return lesser(greater(piece_.position - static_cast<int>(head_->settled), 0), size_ - kEarlierRows);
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
    if (is_wanted(row))
      blocks_.put_pair(piece_.block.first, col_of(row) + kConvolved * kDim / 2,
                       {gates.log_decay, gates.beta});
  }
  VD_DEVICE void add(int row, int part, int col, uint32_t pair) const {
    if (!is_wanted(row)) return;
    blocks_.write([&](const Writer& to) {
      to.put_one(piece_.block.first, col_of(row) + (part * kDim + col) / 2, bit_cast<float>(pair));
    });
  }

 private:
  VD_DEVICE bool is_wanted(int row) const { return row >= greater(0, piece_.rows - size_); }
  VD_DEVICE int col_of(int row) const {
    int slot = first_slot_ + row;
    if (slot >= size_) slot %= size_;
    return first_col_ + kFloatsOf<LogHead> + slot * kFloatsOf<LoggedRow>;
  }

  const LogHead* head_;
  const Sink& blocks_;
  const Piece& piece_;
  int size_, first_slot_, first_col_;
};

/// Two columns of a batch. `loaded` begins at `Piece::first_loaded`.
VD_DEVICE void convolve(const Head& head, int part, int col, Span batch, const Tile<bf16>& loaded,
                        const Log& log, StagedRow* rows) {
  const Shape& shape = head.args.shape;
  const auto staged = [&](int row) -> uint32_t& {
    return *reinterpret_cast<uint32_t*>(rows[row - batch.begin].parts[part] + col);
  };
  if (col >= shape.dim_of(part)) {
    VD_NO_UNROLL
    for (int row = batch.begin; row < batch.end(); ++row) staged(row) = 0;
    return;
  }
  const auto input = [&](int row) {
    return word_at(row < 0
                       ? log[row].parts[part] + col
                       : loaded.at(row - Piece::first_loaded(batch.begin), shape.skipped_cols(part) + col));
  };
  Convolution convolution(head, part, col, [&](int back) { return input(batch.begin - back); });
  VD_NO_UNROLL
  for (int row = batch.begin; row < batch.end(); ++row) {
    const uint32_t pair = input(row);
    staged(row) = convolution.next(pair);
    log.add(row, part, col, pair);
  }
}

/// Takes rows through the matrix one at a time, so a row's bits do not depend on how its sequence is cut into
/// steps. Of a long piece it takes only the first few, and leaves the log as it is after the last.
struct DeltaRule {
  static constexpr auto kName = "delta_rule";
  using Args = delta::Args;

  /// `inputs` has a run for each `Part` of each batch that is not in the log.
  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Records<Piece> pieces, Stream<float, Core> blocks,
                      Stream<bf16, Core> inputs, Held<bf16> gates, Held<bf16> taps, Held<bf16> constants,
                      Sink out, Sink new_blocks) {
    const Head head{args, gates, taps, constants};
    StagedRow* rows = core.template scratch<StagedRow>();
    for (const Piece piece : pieces) {
      blocks.next_run(piece.block.count * (args.shape.matrix_chunks() + 1));
      if (piece.block.count == 0) {
        out.fill(core, Region{{piece.first_row, piece.rows}, {0, out.cols()}},
                 [](int, int) { return Pair{0, 0}; });
        continue;
      }
      MatrixOn<Core> matrix(args.shape);
      matrix.load(blocks);
      const Log log(args.shape, piece, blocks.next().data, new_blocks);
      VD_NO_UNROLL
      for (int row = -log.unsettled_rows();;) {
        if (row == piece.settled_rows) {
          new_blocks.write([&](const Writer& to) { matrix.store(to, piece.block.first); });
          if (core.leads()) log.settle();
        }
        if (row == piece.rows) break;
        const Span batch{row, piece.batch_end(row, args.batch_rows) - row};
        stage(core, head, piece, batch, inputs, log);
        if (!piece.is_only_logged(row)) {
          core.sync();
          VD_NO_UNROLL
          for (int index = 0; index < batch.size; ++index) matrix.step(rows[index]);
          core.sync();
          if (row >= 0) finish(core, head, batch.size, inputs, out, piece.first_row + row);
        }
        row = piece.row_after(batch.end());
      }
    }
  }

 private:
  template <class Core>
  VD_DEVICE static void stage(Core& core, const Head& head, const Piece& piece, Span batch,
                              Stream<bf16, Core>& inputs, const Log& log) {
    StagedRow* rows = core.template scratch<StagedRow>();
    core.each_team(gpu::kComputeWarps, [&](auto& team, int job) {
      if (job < gpu::kComputeWarps - 1) return;  // the last team has no columns
      team.each(batch.size, [&](int index) {
        const int row = batch.begin + index;
        rows[index].gates = row < 0 ? log[row].gates : head.gates_of(piece.first_row + row);
        log.add(row, rows[index].gates);
      });
    });
    const auto columns = [&](int part, int col, const Tile<bf16>& loaded) {
      convolve(head, part, col, batch, loaded, log, rows);
    };
    if (batch.begin >= 0) return MatrixOn<Core>::each_column_pair(inputs, columns);
    core.each(kConvolved * kDim / 2, [&](int pair) { columns(2 * pair / kDim, 2 * pair % kDim, {}); });
  }

  /// Norms each row, gates it, and writes it to `out` from `first_row` on.
  template <class Core>
  VD_DEVICE static void finish(Core& core, const Head& head, int count, Stream<bf16, Core>& inputs,
                               const Sink& out, int first_row) {
    const Shape& shape = head.args.shape;
    inputs.next_run(1);
    const Tile<bf16> gates = inputs.next();
    // Two teams share a row, so that a thread has one pair.
    core.each_team(2 * count, [&](auto& team, int job) {
      const int row = job / 2, half = shape.value_dim / 2;
      const float* result = core.template scratch<StagedRow>()[row].out;
      float squares = 0;
      team.each(half / 2, [&](int pair) {
        const Pair low = load_pair(result + 2 * pair), high = load_pair(result + half + 2 * pair),
                   sum = low * low + high * high;
        squares += sum.first + sum.second;
      });
      const float factor = norm_factor(team.sum(squares), head.args);
      team.each(half / 2, [&](int pair) {
        const int col = job % 2 * half + 2 * pair;
        const Pair gate = head.output_gate(gates.pair(row, shape.skipped_cols(kGate) + col), col);
        out.put_pair(first_row + row, col, load_pair(result + col) * gate * factor);
      });
    });
    inputs.release_tile();
  }
};

}  // namespace vdcores::delta
