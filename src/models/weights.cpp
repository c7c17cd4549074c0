#include "models/weights.h"

#include <algorithm>
#include <cstring>

#include "base/parallel.h"
#include "base/require.h"
#include "ops/linear/linear.h"

namespace vdcores {
namespace {

/// Calls `visit(part, first_row_of_part, rows)` for the stretches of one part that make up `span`.
template <class Visit>
void each_stretch(const WeightSpec& spec, Span span, Visit visit) {
  const int period = spec.rows() / spec.runs;
  for (int run = span.begin / period, row = run * period; row < span.end(); ++run)
    for (const WeightPart& part : spec.parts) {
      const Span whole{row, part.rows / spec.runs};
      const Span wanted{std::max(row, span.begin), whole.overlap(span)};
      if (wanted.size > 0) visit(part, run * whole.size + wanted.begin - row, wanted);
      row = whole.end();
    }
}

void check(const WeightSpec& spec, const WeightSource& source) {
  for (const WeightPart& part : spec.parts)
    spec.cols == 0 ? source.check(part.name, 1, part.rows) : source.check(part.name, part.rows, spec.cols);
}

/// Writes rows `span` to `out`, which stands for the span's first row group. A vector comes whole.
void pack(const WeightSpec& spec, const WeightSource& source, Span span, std::byte* out) {
  const int cols = spec.cols;
  constexpr int kUnitCols = kUnitBytes / sizeof(bf16);
  std::vector<bf16> plain;
  if (cols == 0) {
    each_stretch(spec, {0, spec.rows()}, [&](const WeightPart& part, int first, Span to) {
      plain.resize(part.rows);
      source.read_rows(part.name, 1, part.rows, 0, 1, plain.data());
      std::copy_n(&plain[first], to.size, reinterpret_cast<bf16*>(out) + to.begin);
    });
    return;
  }
  const Layout packed = spec.layout();
  each_stretch(spec, span, [&](const WeightPart& part, int first, Span to) {
    // A few rows at a time stay in the cache between being read and being spread out.
    for (int done = 0; done < to.size; done += kWeightGroup) {
      const int count = std::min(kWeightGroup, to.size - done);
      plain.resize(size_t{1} * count * cols + kUnitCols);
      source.read_rows(part.name, part.rows, cols, first + done, count, plain.data());
      for (int row = 0; row < count; ++row) {
        std::byte* unit = out + packed.offset(to.begin - span.begin + done + row, 0);
        for (int col = 0; col < cols; col += kUnitCols, unit += ptrdiff_t{kWeightGroup} * kUnitBytes)
          std::memcpy(unit, &plain[size_t{1} * row * cols + col], kUnitBytes);
      }
    }
  });
}

}  // namespace

DeviceWeights::DeviceWeights(const WeightSpecs& specs, const WeightSource& source, Backend& backend,
                             const Progress& progress) {
  constexpr int64_t kAlignment = 1024, kPieceBytes = 4 << 20;
  struct Piece {
    const WeightSpec* spec;
    Span rows;
    int64_t offset, bytes;
  };
  std::vector<Piece> pieces;
  std::set<std::string> used;
  int64_t total = 0;
  for (const auto& [name, spec] : specs) {
    check(spec, source);
    for (const WeightPart& part : spec.parts) used.insert(part.name);
    const Layout layout = spec.layout();
    const int step = static_cast<int>(ceil_div(kPieceBytes, layout.pitch())) * layout.group;
    for (int row = 0; row < layout.rows; row += step) {
      const Span rows = Span{row, step}.clipped(layout.rows);
      pieces.push_back(
          {&spec, rows, total + layout.offset(row, 0), ceil_div(rows.size, layout.group) * layout.pitch()});
    }
    offsets_[name] = total;
    total += round_up(layout.bytes(), kAlignment);
  }
  source.refuse_leftovers(used);
  require(total <= backend.free_bytes(), "too little memory: the weights take {} MiB, and {} has {} MiB",
          total >> 20, backend.description(), backend.free_bytes() >> 20);
  memory_ = backend.allocate(total);

  const auto move = [&](size_t index) {
    const Piece& piece = pieces[index];
    thread_local std::vector<std::byte> packed;
    packed.assign(piece.bytes, std::byte{0});
    pack(*piece.spec, source, piece.rows, packed.data());
    backend.upload(memory_.get() + piece.offset, packed.data(), piece.bytes);
  };
  parallel_for(pieces.size(), move, [&](size_t index) {
    if (progress) progress(index + 1 < pieces.size() ? pieces[index + 1].offset : total, total);
  });
}

std::byte* DeviceWeights::find(const std::string& name) const {
  const auto entry = offsets_.find(name);
  return entry == offsets_.end() ? nullptr : memory_.get() + entry->second;
}

}  // namespace vdcores
