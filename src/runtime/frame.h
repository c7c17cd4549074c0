// What a run hands to its virtual cores, on any back end.
#pragma once

#include <cstdint>

#include "isa/ports.h"

namespace vdcores {

enum class WaitCause : uint32_t {
  kNone,
  kPolledData,
  kCounter,
  kEarlierTask,  // a load waits for held memory, or for its turn to poll
  kSlot,         // a load waits for room in its ring
  kPartner,      // a paired load waits for room in the partner's ring
  kLastTask,     // a flow that has ended waits for the compute core to end
};

/// Whether a wait is for another core. The others follow from those, so they get longer deadlines.
VD_SHARED constexpr bool crosses_cores(WaitCause cause) {
  return cause == WaitCause::kPolledData || cause == WaitCause::kCounter;
}

/// The first wait that passed its deadline.
struct Fault {
  WaitCause cause;
  uint32_t core;
  int32_t flow;    // -1 for the compute core
  uint32_t index;  // of the micro-op in its stream
};

/// Times in nanoseconds.
struct TaskStamp {
  uint64_t begin, end;
  uint32_t held_wait;
  uint32_t chunk_wait[kFlows];
};

struct LoadStamp {
  uint64_t reached;  // by its flow
  uint64_t ready;    // its dependencies were met
  uint64_t issued;   // its last chunk was on its way
};

/// A ring's place in shared memory.
struct RingFrame {
  uint32_t offset, slots, slot_bytes;
};

struct Frame {
  const code::CoreIndex* cores;
  const code::Task* tasks;
  const code::Load* loads;
  const int32_t* table;
  const int32_t* carried;
  Bases bases;

  uint32_t* counters;
  uint32_t epoch;  // counters are never reset: run n waits for n times their arrivals

  uint32_t deadline_us;
  uint32_t* aborted;  // sticky, so that queued runs leave at once
  Fault* fault;

  TaskStamp* task_stamps;  // optional, parallel to `tasks`
  LoadStamp* load_stamps;

  RingFrame rings[kFlows];
  uint32_t held_offset, scratch_offset, shared_bytes;
  uint32_t ahead_in_flight, urgent_in_flight, prefetched, cycles_per_kib;
  bool bulk_copies;
  bool has_pairs;  // so blocks must be launched in clusters of two
};

VD_DEVICE uint32_t* counter_word(const Frame& frame, uint32_t counter) {
  return frame.counters + size_t{counter} * code::kCounterWords;
}

VD_DEVICE uint32_t counter_target(const Frame& frame, const code::Load& load) {
  return frame.epoch * load.arrivals;
}

/// Right across the wrap of 32 bits.
VD_DEVICE bool has_reached(uint32_t count, uint32_t target) {
  return static_cast<int32_t>(count - target) >= 0;
}

/// Of a load that has no list.
VD_DEVICE Run only_run(const code::Load& load) {
  return {static_cast<int32_t>(load.first), static_cast<int32_t>(load.segments), 0};
}

/// The runs that are left of a listed load or stream. It is two words, since registers are scarce.
class RunList {
 public:
  RunList() = default;
  VD_DEVICE RunList(const int32_t* table, uint32_t head, int run_word)
      : next_(table[head] + run_word), left_(table[head + 1]) {}

  VD_DEVICE bool empty() const { return left_ == 0; }
  VD_DEVICE Run pop(const int32_t* table, int record_words) {
    const int32_t* words = table + next_;
    next_ += record_words;
    --left_;
    return {words[0], words[1], words[2]};
  }

 private:
  int next_ = 0;
  int left_ = 0;
};

VD_DEVICE bool is_in_local_table(const code::Load& load) {
  return (load.flags & code::Load::kInLocalTable) != 0;
}

/// The words that direct a load, on the core whose held memory this is.
VD_DEVICE const int32_t* table_of(const Frame& frame, const std::byte* held_memory, const code::Load& load) {
  return is_in_local_table(load)
             ? reinterpret_cast<const int32_t*>(held_memory + load.table_unit * kUnitBytes)
             : frame.table;
}

/// Calls `visit(run)` for each run of a load while it returns true, and returns whether it always did.
template <class Visit>
VD_DEVICE bool each_run(const int32_t* table, const code::Load& load, Visit visit) {
  const bool listed = (load.flags & code::Load::kListed) != 0;
  RunList runs = listed ? RunList(table, load.first, load.run_word) : RunList();
  Run run = only_run(load);
  for (bool pending = !listed; pending || !runs.empty(); pending = false) {
    if (listed) run = runs.pop(table, load.record_words);
    if (!visit(run)) return false;
  }
  return true;
}

/// The row or row group that a word of the table names.
VD_DEVICE uint32_t looked_up(const Frame& frame, const int32_t* table, const code::Load& load, int word) {
  int32_t index = table[word];
  if (index < 0) index = frame.carried[~index];
  // A carried index was made on the device, where the host could not check it.
  return lesser(static_cast<uint32_t>(index), load.last_segment);
}

/// For a local link this is an offset into held memory, which each core has its own of.
VD_DEVICE const std::byte* segment_address(const Frame& frame, const int32_t* table, const code::Load& load,
                                           const Run& run, int segment) {
  const bool indexed = (load.flags & code::Load::kIndexed) != 0;
  const int row =
      indexed ? static_cast<int>(looked_up(frame, table, load, run.first + segment)) : run.first + segment;
  const uint64_t offset = byte_offset(row, 0, load.row_shift, uint64_t{load.pitch}) +
                          static_cast<uint64_t>(run.column) * load.column_bytes;
  return reinterpret_cast<const std::byte*>(reinterpret_cast<uintptr_t>(frame.bases.of[load.base]) +
                                            load.address + offset);
}

}  // namespace vdcores
