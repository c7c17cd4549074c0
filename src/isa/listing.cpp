#include "isa/listing.h"

#include <fmt/format.h>

#include <set>

namespace vdcores {
namespace {

std::string slice(Span span, int limit) {
  return span == Span{0, limit} ? ":" : fmt::format("{}:{}", span.begin, span.end());
}

std::string rows_of(const Load& load, int limit) {
  if (!load.gather) return slice(load.region.rows, limit);
  const char* whose = load.table >= 0 ? "local " : "";
  if (load.is_listed()) return fmt::format("{}list@{}", whose, load.gather->list);
  return fmt::format("{}table[{}:{}]", whose, load.region.rows.begin, load.region.rows.end());
}

std::string describe(const Program& program, const CoreStreams& streams, const TaskInput& input) {
  if (input.local >= 0) return fmt::format("local  {}", program.tensors[input.local].name);
  if (input.records)
    return input.records->count < 0
               ? fmt::format("table  list@{}", input.records->offset)
               : fmt::format("table  {} at {}", input.records->count, input.records->offset);
  const Load* load = streams.load_of(input);
  if (load == nullptr) return "";
  return fmt::format("{}  {}", input.flow == Flow::kBulk ? "bulk " : "small", describe(program, *load));
}

std::string describe(const Program& program, const TaskOutput& output, const Store& store) {
  const Tensor& tensor = program.tensors[store.tensor];
  const Region region = output.region(store);
  if (tensor.storage == Storage::kLocal) return fmt::format("{} local", tensor.name);
  const std::string where = output.scattered ? "scattered"
                                             : fmt::format("{}, {}", slice(region.rows, tensor.layout.rows),
                                                           slice(region.cols, tensor.layout.cols));
  return fmt::format("{}[{}] {}{}", tensor.name, where, name_of(tensor.layout.dtype),
                     tensor.storage == Storage::kPolled ? " polled" : "");
}

}  // namespace

std::string describe(const Program& program, const Load& load) {
  const Tensor& tensor = program.tensors[load.tensor];
  std::string text = fmt::format("{}[{}, {}]", tensor.name, rows_of(load, tensor.layout.rows),
                                 slice(load.region.cols, tensor.layout.cols));
  text += load.is_held() ? " held" : fmt::format(" by {}x{}", load.chunk_rows, load.chunk_cols);
  if (load.link == Link::kLocal) text += " local";
  if (load.link == Link::kPolled) text += " polled";
  if (load.link == Link::kCounter) text += fmt::format(" counter {}", load.counter);
  if (load.is_paired) text += " paired";
  if (load.after > 0) text += fmt::format(" after {}", load.after);
  return text;
}

std::string listing(const Program& program, int core) {
  const CoreStreams& streams = program.cores[core];
  std::string text = fmt::format("core {}\n", core);
  for (int index = 0; const Task& task : streams.tasks) {
    const NodeInfo& node = program.nodes[task.node];
    text += fmt::format("{:4} {} {}\n", index++, node.handler, node.name);
    for (const TaskInput& input : task.inputs)
      if (const std::string line = describe(program, streams, input); !line.empty())
        text += fmt::format("       {}\n", line);
    for (const TaskOutput& output : task.outputs)
      for (const Store& store : output.stores)
        text += fmt::format("       store  {}\n", describe(program, output, store));
    if (task.signal >= 0) text += fmt::format("       signal counter {}\n", task.signal);
  }
  return text;
}

std::string memory_plan(const Program& program) {
  std::set<std::pair<int, int>> bulk_rings;
  for (const CoreStreams& streams : program.cores) {
    const Ring ring = program.bulk_ring_of(streams);
    bulk_rings.emplace(ring.slots, ring.slot_bytes);
  }
  std::string bulk;
  for (const auto& [slots, bytes] : bulk_rings)
    bulk += fmt::format("{}{}x{}", bulk.empty() ? "" : " or ", slots, bytes);
  const Ring& small = program.shared.rings[static_cast<int>(Flow::kSmall)];
  return fmt::format(
      "{}: {} cores, each with bulk ring {}, small ring {}x{}, held {}, scratch {}; arena {}, polled {}\n",
      program.machine.name, program.cores.size(), bulk, small.slots, small.slot_bytes,
      program.shared.held_bytes, program.shared.scratch_bytes, program.arena_bytes, program.polled_bytes);
}

std::string listing(const Program& program) {
  std::string text = memory_plan(program);
  for (int core = 0; core < std::ssize(program.cores); ++core) text += listing(program, core);
  return text;
}

}  // namespace vdcores
