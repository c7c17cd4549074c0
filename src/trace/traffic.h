// What a program's micro-ops move, and the names under which reports show them.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "isa/program.h"

namespace vdcores::trace {

/// What a load reads from global memory in a run with this step table. Without a table, lists are empty.
int64_t bytes_read(const Program& program, const Load& load, std::span<const int32_t> table);

/// Calls `visit(input, load)` for the loads that a task is the first to take. `taken` starts as zeros,
/// and follows one core's tasks in order.
template <class Visit>
void each_new_load(const CoreStreams& streams, const Task& task, std::array<int, kFlows>& taken,
                   Visit visit) {
  const std::array<int, kFlows> before = taken;
  for (const TaskInput& input : task.inputs) {
    const int flow = static_cast<int>(input.flow);
    if (input.load < before[flow]) continue;
    taken[flow] = greater(taken[flow], input.load + 1);
    visit(input, *streams.load_of(input));
  }
}

/// With control characters and broken UTF-8 escaped, so that a terminal or a parser takes it as text.
std::string shown(std::string_view name);

/// The name with `*` for its numbers, as in "layers.*.mlp". Reports add up the operators that share it,
/// and a schedule takes it as a pattern.
std::string family_of(std::string_view name);

/// Such as "12.3 MB".
std::string in_bytes(double bytes);

}  // namespace vdcores::trace
