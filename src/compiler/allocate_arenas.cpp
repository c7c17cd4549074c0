#include <algorithm>
#include <utility>

#include "compiler/passes.h"
#include "isa/order.h"

namespace vdcores::compiler {

void allocate_arenas(Program& program) {
  constexpr int64_t kAlignment = 256;
  const std::vector<Lifetime> lifetimes = trace_lifetimes(program);
  std::vector<size_t> placed;  // arena tensors, by offset
  const auto offset_of = [&](size_t id) { return program.tensors[id].offset; };

  for (size_t id = 0; id < program.tensors.size(); ++id) {
    Tensor& tensor = program.tensors[id];
    const int64_t bytes = round_up(tensor.layout.bytes(), kAlignment);
    // A polled buffer must be unwritten when its readers start, so it is never reused within a run.
    if (tensor.storage == Storage::kPolled)
      tensor.offset = std::exchange(program.polled_bytes, program.polled_bytes + bytes);
    if (tensor.storage != Storage::kArena) continue;

    // The lowest gap between the tensors that may be alive with this one.
    for (const size_t other : placed) {
      if (offset_of(other) >= tensor.offset + bytes) break;
      if (lifetimes[other].ends_before(lifetimes[id]) || lifetimes[id].ends_before(lifetimes[other]))
        continue;
      const int64_t end = offset_of(other) + program.tensors[other].layout.bytes();
      tensor.offset = std::max(tensor.offset, round_up(end, kAlignment));
    }
    placed.insert(std::ranges::upper_bound(placed, tensor.offset, {}, offset_of), id);
    program.arena_bytes = std::max(program.arena_bytes, tensor.offset + bytes);
  }
}

}  // namespace vdcores::compiler
