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

int Program::slot_bytes_for(const std::vector<Load>& loads) const {
  constexpr int64_t kBeyondAnyCard = 1 << 24;
  int64_t largest = kSharedAlignment;
  for (const Load& load : loads)
    if (!load.is_held()) largest = greater(largest, chunk_layout(load).bytes());
  return round_up(static_cast<int>(lesser(largest, kBeyondAnyCard)), kSharedAlignment);
}

Ring Program::bulk_ring_of(const CoreStreams& core) const {
  const Ring& all = shared.rings[static_cast<int>(Flow::kBulk)];
  const int slot_bytes = slot_bytes_for(core.flow(Flow::kBulk));
  const int slots = lesser(all.bytes() / slot_bytes, lesser(shared.most_bulk_slots, kMaxSlots));
  return slots > all.slots ? Ring{slots, slot_bytes} : all;
}

bool Program::can_pair(const Load& load, const Load& twin) const {
  const auto is_plain = [&](const Load& one) {
    const int group = tensors[one.tensor].layout.group;
    return !one.is_held() && !one.gather && one.region.rows.size <= one.chunk_rows &&
           (one.link == Link::kNone || one.link == Link::kCounter) && one.chunk_rows <= group && group > 1;
  };
  return is_plain(load) && is_plain(twin) && load.tensor == twin.tensor && load.region == twin.region &&
         load.chunk_rows == twin.chunk_rows && load.chunk_cols == twin.chunk_cols;
}

std::string Program::describe(int core, int task) const {
  const NodeInfo& node = nodes[cores[core].tasks[task].node];
  return fmt::format("task {} of core {} ({} '{}')", task, core, node.handler, node.name);
}

}  // namespace vdcores
