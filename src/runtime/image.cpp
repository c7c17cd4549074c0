#include "runtime/image.h"

#include <algorithm>
#include <cstring>

namespace vdcores {
namespace {

struct Address {
  uint8_t base = code::kAbsolute;
  uint64_t offset = 0;
};

Address address_of(const Tensor& tensor, const Bindings& bindings) {
  const auto offset = static_cast<uint64_t>(tensor.offset);
  switch (tensor.storage) {
    case Storage::kArgument: return {static_cast<uint8_t>(code::kFirstArgument + offset), 0};
    case Storage::kArena: return {code::kArena, offset};
    case Storage::kPolled: return {code::kPolled, offset};
    case Storage::kLocal: return {code::kHeldMemory, offset};
    default: return {code::kAbsolute, reinterpret_cast<uintptr_t>(bindings(tensor))};
  }
}

class Encoder {
 public:
  Encoder(const Program& program, std::span<const std::string> handlers, const Bindings& bindings)
      : program_(program) {
    for (const Tensor& tensor : program.tensors) addresses_.push_back(address_of(tensor, bindings));
    for (const NodeInfo& node : program.nodes)
      handlers_.push_back(std::ranges::find(handlers, node.handler) - handlers.begin());
  }

  void add_core(const CoreStreams& streams, Image& image) const {
    code::CoreIndex& index = image.cores.emplace_back();
    for (int flow = 0; flow < kFlows; ++flow) {
      index.flows[flow] = extent(image.loads, streams.flows[flow]);
      for (const Load& load : streams.flows[flow]) image.loads.push_back(encode(load));
    }
    const Ring bulk = program_.bulk_ring_of(streams);
    index.bulk_slots = bulk.slots, index.bulk_slot_bytes = bulk.slot_bytes;
    index.tasks = extent(image.tasks, streams.tasks);
    std::array<uint8_t, kHeldBarriers> uses{};
    std::array<int, kFlows> next_load{};
    for (const Task& task : streams.tasks) {
      code::Task& encoded = image.tasks.emplace_back(encode(streams, task));
      for (size_t port = 0; port < task.inputs.size(); ++port) {
        const TaskInput& input = task.inputs[port];
        if (input.load < 0) continue;
        const int flow = static_cast<int>(input.flow);
        code::Load& load = image.loads[index.flows[flow].first + input.load];
        const bool is_first_use = input.load >= next_load[flow];
        if (is_first_use && load.barrier != code::kNoBarrier) load.parity = uses[load.barrier]++ % 2;
        encoded.inputs[port].parity = load.parity;
      }
      for (const TaskInput& input : task.inputs) {
        int& next = next_load[static_cast<int>(input.flow)];
        next = std::max(next, input.load + 1);
      }
    }
  }

 private:
  template <class All, class Added>
  static code::Extent extent(const All& all, const Added& added) {
    return {static_cast<uint32_t>(all.size()), static_cast<uint32_t>(added.size())};
  }

  code::Load encode(const Load& load) const {
    const Layout& source = program_.tensors[load.tensor].layout;
    const Layout chunk = program_.chunk_layout(load);
    const auto [rows, cols] = load.region;
    const Gather gather = load.gather.value_or(Gather{});
    code::Load encoded{};
    encoded.base = addresses_[load.tensor].base;
    encoded.address = addresses_[load.tensor].offset + source.offset(0, cols.begin);
    encoded.pitch = source.pitch();
    encoded.row_shift = chunk.group == source.group ? 0 : source.group_shift();
    encoded.column_bytes = size_of(source.dtype) * source.group;
    encoded.segment_bytes = Layout{chunk.dtype, 1, cols.size, chunk.group}.pitch();
    encoded.piece_bytes = chunk.pitch();
    encoded.first = load.is_listed() ? gather.list : gather.indexed ? rows.begin : rows.begin / chunk.group;
    encoded.segments = ceil_div(rows.size, chunk.group);
    encoded.chunk_segments = ceil_div(chunk.rows, chunk.group);
    encoded.last_segment = ceil_div(source.rows, chunk.group) - 1;
    encoded.flags =
        (load.is_listed() ? code::Load::kListed : 0) | (gather.indexed ? code::Load::kIndexed : 0) |
        (load.read_once ? code::Load::kEvictFirst : 0) | (load.table >= 0 ? code::Load::kInLocalTable : 0);
    if (load.is_paired) encoded.flags |= code::Load::kPaired;
    encoded.table_unit = load.table >= 0 ? program_.tensors[load.table].offset / kUnitBytes : 0;
    encoded.record_words = gather.record_words;
    encoded.run_word = gather.run_word;
    encoded.link = load.link;
    encoded.counter = load.counter;
    encoded.arrivals = load.link == Link::kCounter ? program_.counters[load.counter] : 0;
    encoded.after = load.after;
    encoded.urgent_at = load.urgent_at;
    encoded.held_offset = load.held_offset;
    encoded.barrier = load.is_held() ? load.barrier : code::kNoBarrier;
    return encoded;
  }

  code::Input encode(const CoreStreams& streams, const TaskInput& input) const {
    code::Input encoded{};
    encoded.flow = input.flow;
    encoded.load = input.load < 0 ? code::kNoLoad : input.load;
    encoded.barrier = code::kNoBarrier;
    encoded.chunk_rows = encoded.chunk_cols = 1;
    if (input.records) {
      encoded.rows = input.records->count;
      encoded.offset = input.records->offset;
    } else if (input.local >= 0) {
      const Tensor& tensor = program_.tensors[input.local];
      encoded.rows = tensor.layout.rows;
      encoded.cols = tensor.layout.cols;
      encoded.offset = tensor.offset;
      encoded.group_shift = tensor.layout.group_shift();
    } else if (const Load* load = streams.load_of(input)) {
      encoded.rows = load->region.rows.size;
      encoded.cols = load->region.cols.size;
      encoded.group_shift = program_.chunk_layout(*load).group_shift();
      encoded.in_bulk = program_.machine.bulk_copies && load->link != Link::kPolled &&
                        load->link != Link::kLocal && (!load->gather || load->gather->whole_groups);
      encoded.is_paired = load->is_paired;
      encoded.chunk_rows = load->chunk_rows;
      encoded.chunk_cols = load->chunk_cols;
      if (load->is_held()) {
        encoded.offset = load->held_offset;
        encoded.barrier = load->barrier;
      } else if (load->gather && load->is_listed()) {
        encoded.rows = load->table >= 0 ? ~load->gather->list : -1;
        encoded.offset = load->table >= 0 ? program_.tensors[load->table].offset : load->gather->list;
        encoded.record_words = load->gather->record_words;
        encoded.run_word = load->gather->run_word;
      } else {
        encoded.offset = ceil_div(encoded.rows, load->chunk_rows) * ceil_div(encoded.cols, load->chunk_cols);
      }
    }
    return encoded;
  }

  code::Task encode(const CoreStreams& streams, const Task& task) const {
    code::Task encoded{};
    std::memcpy(encoded.args, task.args.data(), sizeof encoded.args);
    encoded.handler = handlers_[task.node];
    encoded.signal = task.signal < 0 ? code::kNoCounter : task.signal;
    for (size_t port = 0; port < kMaxInputs; ++port)
      encoded.inputs[port] = encode(streams, port < task.inputs.size() ? task.inputs[port] : TaskInput{});
    uint8_t stores = 0;
    for (size_t port = 0; port < task.outputs.size(); ++port) {
      const TaskOutput& output = task.outputs[port];
      encoded.outputs[port] = {output.rows, output.cols, stores, static_cast<uint8_t>(output.stores.size())};
      for (const Store& store : output.stores) {
        const Layout& layout = program_.tensors[store.tensor].layout;
        const Address& address = addresses_[store.tensor];
        encoded.stores[stores++] = {
            address.offset, static_cast<uint32_t>(layout.pitch()),     store.row, store.col, address.base,
            layout.dtype,   static_cast<uint8_t>(layout.group_shift())};
      }
    }
    return encoded;
  }

  const Program& program_;
  std::vector<Address> addresses_;  // by tensor
  std::vector<uint32_t> handlers_;  // by node
};

}  // namespace

Image encode(const VerifiedProgram& program, std::span<const std::string> handlers,
             const Bindings& bindings) {
  const Encoder encoder(*program, handlers, bindings);
  size_t tasks = 0, loads = 0;
  for (const CoreStreams& streams : program->cores) {
    tasks += streams.tasks.size();
    for (const std::vector<Load>& flow : streams.flows) loads += flow.size();
  }
  Image image;
  image.tasks.reserve(tasks);
  image.loads.reserve(loads);
  for (const CoreStreams& streams : program->cores) encoder.add_core(streams, image);
  return image;
}

}  // namespace vdcores
