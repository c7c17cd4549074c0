// A program that can be made to wait for data that never comes.
#pragma once

#include <vector>

#include "ops/attention/attention.h"
#include "ops/linear/linear.h"
#include "support/rig.h"
#include "support/small_graphs.h"

namespace vdcores::testing {

/// A wide one that waits for the reader.
enum class Product : uint8_t {
  kNone,
  kPaired,  // on two cores
  kLong,    // on one, and its x begins with columns that do come
};

/// One token attends to itself, so the result is its value. What reads it polls, whatever the machine.
class AttentionThenCopy {
 public:
  explicit AttentionThenCopy(Backend& backend, Product product = Product::kNone)
      : plan_(kShape, AttentionMode::kDecode, 1, false, backend.machine().cores, layout_),
        rig_(backend, build(backend.machine(), product)) {}

  /// Returns the right result.
  std::vector<float> write_input(uint64_t seed) {
    const std::vector<float> qkv = whole_numbers(kShape.kv_heads * kSlice, seed, 2);
    rig_.write("qkv", qkv);
    std::vector<float> values;
    for (int col = 0; col < std::ssize(qkv); ++col)
      if (col % kSlice >= 2 * kShape.dim) values.push_back(qkv[col]);
    return values;
  }

  void launch(bool omits_a_piece) {
    StepTable table;
    table.reset(layout_);
    const std::vector<AttentionSequence> sequences = {
        {.rows = 1, .pages = table.append<int32_t>(std::vector{0})}};
    plan_.write(sequences, table);
    if (omits_a_piece) table.set(plan_.piece_list(1), ListHead{});
    rig_.launch(table.words());
  }

  const Program& program() const { return rig_.program(); }
  std::vector<float> result() const { return rig_.read("y"); }

 private:
  static constexpr AttentionShape kShape{.heads = 2, .kv_heads = 2, .dim = 32};
  static constexpr int kSlice = 3 * kShape.dim;  // a query, a key and a value

  Graph build(const Machine& machine, Product product) const {
    Graph graph(machine, Schedule::parse("link=polled [reader] sms=1 [product] link=counter split=k sms=0-1 "
                                         "[long] split=k k_splits=1 sms=0"));
    const Value qkv = copy(graph, "in", bf16_input(graph, "qkv", 1, kShape.kv_heads * kSlice));
    const Value cache =
        graph.state("kv", {DType::kBf16, kPageRows, 2 * kShape.kv_heads * kShape.dim, kPageRows});
    const Value mixed = attention(graph, "mixed", qkv, plan_,
                                  {cache, graph.constant("rope", {DType::kF32, 1, kShape.dim / 2})});
    const Value y = copy(graph, "reader", mixed);
    output(graph, "y", y);
    if (product == Product::kPaired)
      output(graph, "z", linear(graph, "product", y, weight(graph, "w", 32, y.cols)));
    if (product == Product::kLong) {
      constexpr int kEarly = 1024, kCols = 8192;
      const Value given = bf16_input(graph, "given", 1, kCols), x = graph.result("x", 1, kCols);
      for (const Span cols : {Span{0, kEarly}, Span{kEarly + y.cols, kCols - kEarly - y.cols}})
        copy_on(graph, 1, "early", given.col_range(cols), x.col_range(cols));
      copy_on(graph, 1, "late", y.all(), x.col_range({kEarly, y.cols}));
      output(graph, "z", linear(graph, "long", x, weight(graph, "w", 128, kCols)));
    }
    return graph;
  }

  TableLayout layout_;
  AttentionPlan plan_;
  Rig rig_;
};

}  // namespace vdcores::testing
