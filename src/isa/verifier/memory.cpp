#include <algorithm>

#include "isa/tenancy.h"
#include "isa/verifier/checks.h"

namespace vdcores::verifier {
namespace {

/// A tenancy as allocated. A load may start before its first task does.
struct Lease {
  int tensor = -1;
  Span bytes;
  int barrier = -1;
  int from_task = 0;
  int last_task = 0;
};

std::vector<Lease> leases(const Program& program, const CoreStreams& streams) {
  std::vector<Lease> all;
  for (const auto& [tensor, flow, load_index, bytes, first_task, last_task] : tenancies(program, streams)) {
    if (load_index < 0) {
      all.push_back(
          {tensor, {static_cast<int>(program.tensors[tensor].offset), bytes}, -1, first_task, last_task});
    } else {
      const Load& load = streams.flow(flow)[load_index];
      all.push_back({tensor, {load.held_offset, bytes}, load.barrier, load.after, last_task});
    }
  }
  std::ranges::sort(all, {}, &Lease::from_task);
  return all;
}

}  // namespace

void check_held_memory(const Program& program) {
  for (int core = 0; core < std::ssize(program.cores); ++core) {
    const std::vector<Lease> all = leases(program, program.cores[core]);
    for (auto one = all.begin(); one != all.end(); ++one)
      for (auto other = one + 1; other != all.end() && other->from_task <= one->last_task; ++other)
        TaskCheck{program, {core, one->last_task}}(
            one->bytes.overlap(other->bytes) == 0 && (one->barrier < 0 || one->barrier != other->barrier),
            "still holds '{}' when '{}' takes its place", program.tensors[one->tensor].name,
            program.tensors[other->tensor].name);
  }
}

void check_arenas(const Program& program) {
  const std::vector<Lifetime> lifetimes = trace_lifetimes(program);
  for (const Storage storage : {Storage::kArena, Storage::kPolled}) {
    std::vector<size_t> ids;
    for (size_t id = 0; id < program.tensors.size(); ++id)
      if (program.tensors[id].storage == storage) ids.push_back(id);
    std::ranges::sort(ids, {}, [&](size_t id) { return program.tensors[id].offset; });
    for (auto id = ids.begin(); id != ids.end(); ++id) {
      const Tensor& one = program.tensors[*id];
      for (auto other_id = id + 1; other_id != ids.end(); ++other_id) {
        const Tensor& other = program.tensors[*other_id];
        if (other.offset >= one.offset + one.layout.bytes()) break;
        const Lifetime &life = lifetimes[*id], &other_life = lifetimes[*other_id];
        require(storage == Storage::kArena && (life.ends_before(other_life) || other_life.ends_before(life)),
                "'{}' and '{}' share memory while both may be in use", one.name, other.name);
      }
    }
  }
}

}  // namespace vdcores::verifier
