#include "isa/program.h"

#include <fmt/format.h>

namespace vdcores {

Layout Program::chunk_layout(const Load& load) const {
  const Layout& source = tensors[load.tensor].layout;
  const bool row_by_row = load.gather && !load.gather->whole_groups;
  return {source.dtype, load.chunk_rows, load.chunk_cols, row_by_row ? 1 : source.group};
}

int64_t Program::bytes_of(const Load& load) const {
  Layout moved = chunk_layout(load);
  moved.rows = load.is_listed() && load.table < 0 ? moved.group : load.region.rows.size;
  moved.cols = load.region.cols.size;
  return moved.bytes();
}

std::string Program::describe(int core, int task) const {
  const NodeInfo& node = nodes[cores[core].tasks[task].node];
  return fmt::format("task {} of core {} ({} '{}')", task, core, node.handler, node.name);
}

}  // namespace vdcores
