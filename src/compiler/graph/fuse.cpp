#include "compiler/graph/passes.h"

namespace vdcores::passes {

void fuse(ir::Graph& graph, const Fusions& fusions, std::span<const Schedule::Rule> rules) {
  const auto run = [&](bool is_wanted, void (*pass)(Rewriter&, ir::Id)) {
    if (is_wanted) Rewriter::run(graph, rules, pass);
  };
  run(fusions.fold_biases, fold_biases);
  run(fusions.fold_rope, fold_rope);
  run(fusions.fold_head_norms, fold_head_norms);
  run(fusions.fold_head_norms, fold_values);
  run(fusions.fold_gates, fold_output_gates);
  run(fusions.fold_gates, fold_gates);
  run(fusions.merge_siblings, merge_siblings);
  run(fusions.fold_norms, fold_norms);
  run(fusions.fold_norms, join_norms);
  run(fusions.fold_residuals, fold_residuals);
  run(fusions.fold_residuals, fold_post_norms);
}

}  // namespace vdcores::passes
