#pragma once

#include <optional>

#include "isa/program.h"

namespace vdcores {

/// What operators aim for in one chunk. A ring's slots all have the size of its largest.
constexpr int kChunkBytes = 16384;

/// How much of its range a task writes.
enum class Coverage : uint8_t {
  kAll,
  kScattered,  // the step table decides, and the operator's tasks together write everything once
  kSparse,     // the step table decides, and some may stay unwritten
};

/// What a task connects to one port of its handler. By default, nothing.
struct Range {
  int value = -1;
  Region region;
  int group = 1;
  int chunk_rows = 0;  // 0: all
  int chunk_cols = 0;
  Coverage coverage = Coverage::kAll;
  std::optional<Gather> gather;
  std::optional<TableSlice> records;
  int indices = -1;  // the value that holds a gather's indices, if this run computes them
  std::optional<Flow> flow;
  bool has_few_tokens = false;
  bool is_reread = false;  // many times by its task, so bulk copies bring it more cheaply than polls

  /// Asks for a computed value in groups of this many rows; see base/layout.h.
  Range in_groups(int rows) const { return with(&Range::group, rows); }
  Range in_chunks(int rows, int cols) const {
    return with(&Range::chunk_rows, rows).with(&Range::chunk_cols, cols);
  }
  Range gathered(Gather how, int computed = -1) const {
    return with(&Range::gather, how).with(&Range::indices, computed);
  }
  /// Asks for the ring of this flow, where the other's slots would be too small.
  Range on(Flow wanted) const { return with(&Range::flow, wanted); }
  /// For a value with several rows for each of a few tokens, which may be polled however many those are.
  Range of_few_tokens() const { return with(&Range::has_few_tokens, true); }
  Range covering(Coverage part) const { return with(&Range::coverage, part); }

  /// Records of the step table; see `TableSlice`.
  static Range table(int offset, int count = -1) {
    return Range{}.with(&Range::records, TableSlice{offset, count});
  }

 private:
  template <class Field, class T>
  Range with(Field Range::* field, T setting) const {
    Range changed = *this;
    changed.*field = setting;
    return changed;
  }
};

/// A matrix in a graph. The default one stands for "none", and its ranges leave a port empty.
struct Value {
  int id = -1;
  int rows = 0;
  int cols = 0;

  explicit operator bool() const { return id >= 0; }
  Range at(Span row_span, Span col_span) const { return {.value = id, .region = {row_span, col_span}}; }
  Range all() const { return at({0, rows}, {0, cols}); }
  Range row_range(Span span) const { return at(span, {0, cols}); }
  Range col_range(Span span) const { return at({0, rows}, span); }
};

}  // namespace vdcores
