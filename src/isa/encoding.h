// Micro-ops as the runtimes read them: fixed in size, with bytes where programs have coordinates.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "isa/terms.h"

namespace vdcores::code {

/// Shared memory that the GPU runtime keeps for barriers and fetched micro-ops.
constexpr int kControlBytes = 3200;

/// An address counts from one of these. Argument i is `kFirstArgument + i`.
enum Base : uint8_t { kAbsolute, kArena, kPolled, kHeldMemory, kFirstArgument };
constexpr int kBases = kFirstArgument + kMaxArguments;

constexpr uint8_t kNoBarrier = 0xFF;
constexpr uint32_t kNoLoad = 0xFFFFFFFF;
constexpr uint32_t kNoCounter = 0xFFFFFFFF;
constexpr int kCounterWords = 8;  // a sector each, so that polls of one do not queue behind another

/// Copies segments: some columns of one row group or, in a gather, of one row.
struct alignas(16) Load {
  enum Flags : uint8_t { kListed = 1, kIndexed = 2, kEvictFirst = 4, kInLocalTable = 8, kPaired = 16 };

  uint64_t address;        // of the first column in row 0
  uint32_t pitch;          // between the source's row groups
  uint32_t segment_bytes;  // all of a segment
  uint32_t piece_bytes;    // what one chunk takes of a segment
  uint32_t first;          // as `Run::first`; in a listed load, the offset of the `ListHead`
  uint32_t segments;
  uint32_t last_segment;  // of the source; indices are clamped to it
  uint32_t after;
  uint32_t urgent_at;
  uint32_t counter;
  uint32_t held_offset;
  uint16_t arrivals;
  uint16_t chunk_segments;
  uint16_t column_bytes;  // what one of `Run::column` adds to the address
  uint16_t table_unit;    // where a local table begins in held memory
  uint8_t base;
  Link link;
  uint8_t flags;
  uint8_t row_shift;  // nonzero where single rows are picked out of groups of `1 << row_shift`
  uint8_t barrier;    // `kNoBarrier` for the ring
  uint8_t parity;
  uint8_t record_words;
  uint8_t run_word;
};
static_assert(sizeof(Load) == 64);

struct Input {
  int32_t rows;  // or records; -1 for a list in the step table, and ~i for one at word i of a local table
  int32_t cols;
  uint32_t offset;  // into held memory or the step table; of a plain stream, its count of chunks
  uint32_t load;    // its place in `flow`
  uint16_t chunk_rows;
  uint16_t chunk_cols;
  uint8_t group_shift;
  Flow flow;
  uint8_t barrier;
  uint8_t parity;
  uint8_t record_words;
  uint8_t run_word;
  bool in_bulk;  // it comes by bulk copies, and not through threads
  bool is_paired;
};

struct Store {
  uint64_t address;  // of the tensor
  uint32_t pitch;
  int32_t row;
  int32_t col;
  uint8_t base;
  DType dtype;
  uint8_t group_shift;
};

struct Output {
  int32_t rows;
  int32_t cols;
  uint8_t first_store;
  uint8_t stores;
};

struct alignas(16) Task {
  std::byte args[kMaxArgBytes];
  Store stores[kMaxStores];
  Input inputs[kMaxInputs];
  Output outputs[kMaxOutputs];
  uint32_t handler;
  uint32_t signal;
};
static_assert(sizeof(Task) == 352);

/// Where a stream lies in the array of all cores' streams.
struct Extent {
  uint32_t first;
  uint32_t count;
};

struct CoreIndex {
  Extent tasks;
  Extent flows[kFlows];
  uint32_t bulk_slots, bulk_slot_bytes;
};

}  // namespace vdcores::code
