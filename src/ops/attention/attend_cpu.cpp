#include "ops/attention/attend_cpu.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "ops/attention/fp8_cache.h"
#include "ops/simd/staging.h"

namespace vdcores::cpu {

static_assert(kPageRows == simd::kGroupRows);

namespace {

/// A page of an fp8 cache. The result lasts until this thread's next.
const std::byte* in_bf16(const std::byte* page, int dim) {
  thread_local simd::Workspace widened;
  const int words = kPageRows * dim / 2;
  auto* pairs = widened.get<uint32_t>(2 * words);
  for (const fp8_cache::Part part : {fp8_cache::kKey, fp8_cache::kValue})
    for (int i = 0; i < words; ++i) {
      const uint32_t patterns = fp8_cache::patterns_of(reinterpret_cast<const uint32_t*>(page)[i], part);
      pairs[part * words + i] = bit_cast<uint32_t>(formats::value_of<formats::Fp8>(patterns << 16)) >> 16 |
                                bit_cast<uint32_t>(formats::value_of<formats::Fp8>(patterns));
    }
  return reinterpret_cast<const std::byte*>(pairs);
}

/// One or both halves of a folded page, as the rows of a plain one. The result lasts until this thread's
/// next.
const std::byte* unfolded(const std::byte* folded, int dim, int halves) {
  constexpr int kHalfBytes = simd::kGroupUnitBytes / 2;
  thread_local simd::Workspace plain;
  const int units = dim / simd::kUnitCols;
  auto* page = plain.get<std::byte>(2 * units * simd::kGroupUnitBytes);
  for (int half = 0; half < halves; ++half)
    for (int unit = 0; unit < units; ++unit)
      for (int part = 0; part < 2; ++part, folded += kHalfBytes)
        std::memcpy(page + ((part * units + unit) * 2 + half) * kHalfBytes, folded, kHalfBytes);
  return page;
}

}  // namespace

PieceSoftmax::PieceSoftmax(const AttentionArgs& args, const Piece& piece, const Tile<bf16>& tokens,
                           const simd::Kernels& kernels)
    : args_(args), piece_(piece), kernels_(kernels) {
  thread_local simd::Workspace gathered, staged, running, spans;
  const int count = tokens.rows * args.group, dim = args.dim;
  auto* heads = gathered.get<bf16>(count * dim);
  for (int query = 0; query < count; ++query)
    std::copy_n(tokens.at(query / args.group, query % args.group * args.head_pitch()), dim,
                heads + query * dim);
  queries_ =
      simd::stage_rows(kernels.needs_widening,
                       {reinterpret_cast<const std::byte*>(heads), count, dim, dim * int{sizeof(bf16)}},
                       {0, dim / simd::kUnitCols}, staged);

  visible_ = spans.get<Span>(count);
  sums_ = running.get<float>(count * (dim + kPageRows + 1));
  totals_ = sums_ + count * dim;
  tops_ = totals_ + count * kPageRows;
  std::fill(sums_, tops_, 0);
  std::fill_n(tops_, count, kVeryNegative);
}

void PieceSoftmax::add_page(const Tile<bf16>& page, const Tile<bf16>& next, Fresh fresh) {
  const int most_positions = halves_pages(args_.dim, args_.fp8) ? kHalfPageRows : kPageRows;
  const int begin = piece_.begin + page.first_row + (page.first_col > 0 ? kHalfPageRows : 0);
  const int positions = std::min(most_positions, piece_.end - begin);
  if (positions <= 0) return;
  for (int query = 0, after = piece_.position + 1 - begin; query < queries_.count;
       query += args_.group, ++after) {
    const int first = std::max(0, after - args_.window);
    std::fill_n(visible_ + query, args_.group, Span{first, std::min(positions, after) - first});
  }

  const std::byte* data =
      args_.fp8 ? page.data : unfolded(page.data, args_.dim, ceil_div(positions, kHalfPageRows));
  if (const int first = piece_.position + 1 - fresh.count - begin; fresh.count > 0 && first < positions) {
    thread_local simd::Workspace patched;
    const int units = args_.cached_cols() / simd::kUnitCols, old_rows = std::max(first, 0);
    auto* copy = patched.get<std::byte>(units * simd::kGroupUnitBytes);
    // Other threads may be appending the rows after the old ones.
    for (int unit = 0; unit < units; ++unit) {
      std::byte* rows = copy + unit * simd::kGroupUnitBytes;
      std::memcpy(rows, data + unit * simd::kGroupUnitBytes, old_rows * kUnitBytes);
      for (int row = old_rows; row < positions; ++row)
        std::memcpy(rows + row * kUnitBytes,
                    fresh.first + (row - first) * args_.fresh_pitch() + unit * simd::kUnitCols, kUnitBytes);
    }
    data = copy;
  }
  if (args_.fp8) data = in_bf16(data, args_.dim);
  kernels_.attend({queries_, data, positions, next.data, visible_, args_.score_scale, tops_, totals_, sums_});
}

float PieceSoftmax::total(int query) const {
  return std::reduce(totals_ + query * kPageRows, totals_ + (query + 1) * kPageRows);
}

void PieceSoftmax::write(const Sink& out, Sinks sinks, const Gates& gates) const {
  out.write([&](const Writer& writer) {
    const AttentionResult result{args_, piece_, writer};
    for (int query = 0; query < queries_.count; ++query) {
      const int token = query / args_.group, head = query % args_.group;
      float highest = top(query), all_weights = total(query);
      const float kept = sinks.absorb(head, highest, all_weights);
      float mixed[simd::kMostHeadCols];
      for (int col = 0; col < args_.dim; ++col) mixed[col] = sums(query)[col] * (kept / all_weights);
      for (int col = 0; args_.gated && col < args_.dim; col += 2) {
        const Pair pair = Gates::applied(gates.at(token, head, col), {mixed[col], mixed[col + 1]});
        mixed[col] = pair.first, mixed[col + 1] = pair.second;
      }
      writer.put_run(piece_.out_row + token, result.col_of(head), mixed, args_.dim);
      result.put_weight(token, head, highest, all_weights);
    }
  });
}

}  // namespace vdcores::cpu
