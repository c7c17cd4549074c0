#include "ops/attention/attend_cpu.h"

#include <algorithm>
#include <utility>

namespace vdcores::cpu {

PieceSoftmax::PieceSoftmax(const AttentionArgs& args, const Piece& piece) : args_(args), piece_(piece) {
  const size_t heads = size_t{1} * piece.queries.count * args.group;
  queries_.resize(heads * args.dim);
  sums_.resize(heads * args.dim);
  tops_.resize(heads, kVeryNegative);
  totals_.resize(heads);
}

void PieceSoftmax::set_query(int token, const bf16* heads) {
  for (int head = 0; head < args_.group; ++head)
    for (int col = 0; col < args_.dim; ++col)
      queries_[(token * args_.group + head) * args_.dim + col] =
          heads[head * args_.head_pitch() + col] * args_.score_scale;
}

void PieceSoftmax::add_page(const Tile<bf16>& page, const bf16* fresh) {
  constexpr int kMaxDim = 128;
  const int dim = args_.dim, begin = piece_.begin + page.first_row,
            rows = std::min(kPageRows, piece_.end - begin);
  float keys[kMaxDim][kPageRows] = {}, values[kPageRows][kMaxDim];
  for (int row = 0; row < rows; ++row) {
    const bool is_fresh = fresh != nullptr && begin + row == piece_.position;
    for (int col = 0; col < dim; ++col) {
      keys[col][row] = is_fresh ? fresh[col] : page(row, col);
      values[row][col] = is_fresh ? fresh[dim + col] : page(row, dim + col);
    }
  }
  for (int query = 0; query < std::ssize(tops_); ++query) {
    const int after = piece_.position + query / args_.group + 1 - begin;
    const int first = std::max(0, after - args_.window), end = std::min(rows, after);
    if (first >= end) continue;
    float scores[kPageRows] = {};
    for (int col = 0; col < dim; ++col)
      for (int row = 0; row < kPageRows; ++row) scores[row] += queries_[query * dim + col] * keys[col][row];
    const float top = std::max(tops_[query], *std::max_element(scores + first, scores + end));
    const float fade = exponential(std::exchange(tops_[query], top) - top);
    float* sum = &sums_[query * dim];
    totals_[query] *= fade;
    for (int col = 0; col < dim; ++col) sum[col] *= fade;
    for (int row = first; row < end; ++row) {
      const float weight = exponential(scores[row] - top);
      totals_[query] += weight;
      for (int col = 0; col < dim; ++col) sum[col] += weight * values[row][col];
    }
  }
}

void PieceSoftmax::write(const Sink& out) const {
  out.write([&](const Writer& writer) {
    const AttentionResult result{args_, piece_, writer};
    for (int query = 0; query < std::ssize(tops_); ++query) {
      const int token = query / args_.group, head = query % args_.group;
      for (int col = 0; col < args_.dim; col += 2)
        result.put(token, head, col, load_pair(&sums_[query * args_.dim + col]) * (1 / totals_[query]));
      result.put_weight(token, head, tops_[query], totals_[query]);
    }
  });
}

}  // namespace vdcores::cpu
