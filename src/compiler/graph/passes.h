// The passes over a graph, in the order in which they run. Each looks at one node, and has a file of its
// name that says what it does.
#pragma once

#include <optional>
#include <span>

#include "checkpoint/adapter.h"
#include "compiler/graph/rewriter.h"
#include "ops/attention/plan.h"

namespace vdcores::passes {

// Passes that fold a norm or an addend take experts for a product.
static_assert(int{ir::Experts::kX} == ir::Linear::kX && int{ir::Experts::kGain} == ir::Linear::kGain &&
              int{ir::Experts::kAdd} == ir::Linear::kAdd);

// These hold for any number of rows and any machine, so they run once and decide how weights are packed.
void fold_biases(Rewriter& graph, ir::Id id);
void fold_rope(Rewriter& graph, ir::Id id);
void fold_head_norms(Rewriter& graph, ir::Id id);
void fold_values(Rewriter& graph, ir::Id id);
void fold_output_gates(Rewriter& graph, ir::Id id);
void fold_gates(Rewriter& graph, ir::Id id);
void merge_siblings(Rewriter& graph, ir::Id id);
void fold_norms(Rewriter& graph, ir::Id id);
void join_norms(Rewriter& graph, ir::Id id);
void fold_residuals(Rewriter& graph, ir::Id id);
void fold_post_norms(Rewriter& graph, ir::Id id);

/// Runs those of them that `fusions` asks for.
void fuse(ir::Graph& graph, const Fusions& fusions, std::span<const Schedule::Rule> rules = {});

// These run for each program, once its rows are known.
/// `tiles` is the size of each pool.
void insert_adapters(ir::Graph& graph, int tiles);
void choose_tiles(ir::Graph& graph, const Machine& machine, const Schedule& schedule);
void split_norms(Rewriter& graph, ir::Id id);
void share_handlers(ir::Graph& graph);
void set_apart(ir::Graph& graph, const Machine& machine, const Schedule& schedule);

/// One product in place of `siblings`, whose columns alternate in `runs` runs; or nothing, if they are not
/// products that can share a weight.
std::optional<ir::Node> merged_product(Rewriter& graph, std::span<const ir::Id> siblings, int runs,
                                       std::span<const ir::Id> also_absorbed);

/// Of an attention whose result has so many columns.
inline AttentionShape shape_of(const ir::Attention& op, int cols) {
  return {
      op.heads,     op.kv_heads, cols / op.heads, op.window > 0 ? lesser(op.window, kNoWindow) : kNoWindow,
      op.fp8_cache, op.gated,    op.key_is_value, op.borrows_cache};
}

/// A product that takes adapters as they see it, and the name of its pools.
std::pair<std::string, Projection> projection_of(const ir::Graph& graph, const ir::Node& product);

}  // namespace vdcores::passes
