#include "isa/tenancy.h"

#include <array>

namespace vdcores {

std::vector<Tenancy> tenancies(const Program& program, const CoreStreams& streams) {
  std::vector<Tenancy> all;
  // Places in `all`.
  std::vector<int> of_tensor(program.tensors.size(), -1);
  std::array<std::vector<int>, kFlows> of_load;
  for (int flow = 0; flow < kFlows; ++flow) of_load[flow].assign(streams.flows[flow].size(), -1);
  for (int index = 0; index < std::ssize(streams.tasks); ++index) {
    const auto touch = [&](int tensor, Flow flow, int load, int64_t bytes) {
      int& place = load < 0 ? of_tensor[tensor] : of_load[static_cast<int>(flow)][load];
      if (place < 0) {
        place = static_cast<int>(all.size());
        all.push_back({tensor, flow, load, static_cast<int>(lesser<int64_t>(bytes, INT32_MAX / 64)), index});
      }
      all[place].last_task = index;
    };
    const auto touch_local = [&](int tensor) {
      touch(tensor, {}, -1, program.tensors[tensor].layout.bytes());
    };

    for (const TaskInput& input : streams.tasks[index].inputs) {
      if (input.local >= 0) touch_local(input.local);
      const Load* load = streams.load_of(input);
      if (load != nullptr && load->link == Link::kLocal) touch_local(load->tensor);
      if (load != nullptr && load->is_held())
        touch(load->tensor, input.flow, input.load, program.bytes_of(*load));
    }
    for (const TaskOutput& output : streams.tasks[index].outputs)
      for (const Store& store : output.stores)
        if (program.tensors[store.tensor].storage == Storage::kLocal) touch_local(store.tensor);
  }
  return all;
}

}  // namespace vdcores
