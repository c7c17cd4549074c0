// A program: for every virtual core, one stream of compute micro-ops and two of memory micro-ops.
// It is plain data in tensor coordinates, and holds no address.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "base/layout.h"
#include "isa/machine.h"
#include "isa/terms.h"

namespace vdcores {

enum class Storage : uint8_t {
  kConstant,  // bound by name when the program is loaded; never written
  kState,     // bound by name too, and kept between runs
  kArgument,  // bound at every launch; `offset` is its position among the arguments
  kArena,     // lives within a run, at `offset` in memory that tensors take in turn
  kPolled,    // lives within a run, at `offset` in the polled arena
  kLocal,     // lives on one core, at `offset` in its held memory
};

struct Tensor {
  std::string name;
  Layout layout;
  Storage storage = Storage::kArena;
  int64_t offset = 0;

  bool is_external() const { return storage <= Storage::kArgument; }
};

/// Makes a load take its rows from the step table. Without a list, the load's own rows are its
/// single `Run`.
struct Gather {
  int list = -1;  // the word offset of a `ListHead`
  int record_words = 0;
  int run_word = 0;           // where the `Run` lies in a record
  bool indexed = false;       // a negative index i stands for element ~i of `Program::carried`
  bool whole_groups = false;  // rows are counted in row groups, as pages are
  /// If this run computes the indices: the element of `Program::carried` that holds the first. The others
  /// follow it, and the step table must point at them.
  int computed_at = -1;
  /// The task's `LocalTable` stands in for the step table. The rows of such a load with a list are only an
  /// estimate of how many it moves.
  bool in_local_table = false;
};

/// A memory micro-op: brings a region of a tensor into ring slots or held memory. With a local link,
/// the tensor is in this core's held memory, and complete `after` so many tasks.
struct Load {
  int tensor = -1;
  Region region;
  std::optional<Gather> gather;
  int table = -1;  // the local tensor, for a gather that is `in_local_table`

  Link link = Link::kNone;
  int counter = -1;
  int after = 0;      // tasks that this core must have finished first
  int urgent_at = 0;  // small loads that must have begun before the compute core can want this one

  // Chunks go down the rows first, then across the columns.
  int chunk_rows = 0;
  int chunk_cols = 0;

  bool read_once = false;  // so it need not stay in the cache
  /// The core whose number differs in bit 0 has the same load, and each reads half of every chunk for both.
  bool is_paired = false;

  int held_offset = -1;  // or -1 for the ring
  int barrier = -1;      // tells that a held load has landed

  bool is_held() const { return held_offset >= 0; }
  bool is_listed() const { return gather && gather->list >= 0; }
};

/// Records of the step table: a list, or `count` of them at a fixed place.
struct TableSlice {
  int offset = 0;
  int count = -1;  // -1: `offset` is that of a `ListHead`
};

/// What a handler's input port is connected to. With none of the three, the port is empty.
struct TaskInput {
  PortKind kind = PortKind::kHeld;
  Flow flow = Flow::kBulk;
  int load = -1;   // in that flow of this core
  int local = -1;  // a local tensor
  std::optional<TableSlice> records;
  bool comes_later = false;  // a stream that is opened once the task's others have ended
};

/// One place to which an output goes.
struct Store {
  int tensor = -1;
  int row = 0;
  int col = 0;
};

struct TaskOutput {
  int rows = 0;
  int cols = 0;
  bool scattered = false;  // the step table says which part of it this task writes
  std::vector<Store> stores;

  Region region(const Store& store) const { return {{store.row, rows}, {store.col, cols}}; }
};

using ArgBytes = std::array<std::byte, kMaxArgBytes>;

/// A compute micro-op: runs a handler on its ports.
struct Task {
  int node = 0;
  ArgBytes args{};
  std::vector<TaskInput> inputs;
  std::vector<TaskOutput> outputs;
  int signal = -1;  // a counter to add to at the end
};

/// An operator of the graph, as far as its tasks need it.
struct NodeInfo {
  std::string name;
  std::string handler;
  int scratch_bytes = 0;
  int fewest_bulk_slots = 1;
};

struct CoreStreams {
  std::vector<Task> tasks;
  std::array<std::vector<Load>, kFlows> flows;

  std::vector<Load>& flow(Flow which) { return flows[static_cast<int>(which)]; }
  const std::vector<Load>& flow(Flow which) const { return flows[static_cast<int>(which)]; }
  const Load* load_of(const TaskInput& input) const {
    return input.load < 0 ? nullptr : &flow(input.flow)[input.load];
  }
};

constexpr int kSharedAlignment = 128;

struct Ring {
  int slots = 0;
  int slot_bytes = 0;

  int bytes() const { return slots * slot_bytes; }
};

/// How a core's shared memory is divided.
struct SharedPlan {
  std::array<Ring, kFlows> rings;
  int most_bulk_slots = 0;  // see `Program::bulk_ring_of`
  int held_bytes = 0;
  int scratch_bytes = 0;

  int bytes() const { return rings[0].bytes() + rings[1].bytes() + held_bytes + scratch_bytes; }
};

/// How hard the bulk flow pulls, in chunks. Whatever is in flight delays every poll.
struct Pacing {
  int ahead_in_flight = 3;   // while running ahead of the compute core; 0 turns that off
  int urgent_in_flight = 7;  // while the compute core waits for them
  int prefetched = 0;        // into L2, beyond a ring that stands full
};

struct Program {
  Machine machine;
  SharedPlan shared;
  Pacing pacing;
  std::vector<Tensor> tensors;
  std::vector<NodeInfo> nodes;
  std::vector<std::string> spare_handlers;  // never called; with them, it shares another program's kernel
  std::vector<CoreStreams> cores;
  std::vector<int> counters;  // the signals that complete each
  int carried = -1;           // an i32 state tensor through which one run hands indices to the next
  int64_t arena_bytes = 0;
  int64_t polled_bytes = 0;

  /// The layout of a load's chunks, or of all of it if it is held.
  Layout chunk_layout(const Load& load) const;
  /// What a load moves; for a list in the step table, what each row or row group of a run does.
  int64_t bytes_of(const Load& load) const;
  /// The size of a slot that takes any chunk of these loads.
  int slot_bytes_for(const std::vector<Load>& loads) const;
  /// The bulk ring's room in slots of a core's own largest chunk. Weights in 12 bits come in smaller chunks
  /// than KV does, and few cores may read KV.
  Ring bulk_ring_of(const CoreStreams& core) const;
  /// Whether one copy of each chunk can serve both loads.
  bool can_pair(const Load& load, const Load& twin) const;
  /// Names a task in messages.
  std::string describe(int core, int task) const;
};

}  // namespace vdcores
