// The vocabulary that programs, their encoding and handlers share.
#pragma once

#include <cstdint>

namespace vdcores {

/// A memory stream with its own order and its own ring of slots. Flows never block each other.
enum class Flow : uint8_t {
  kBulk,   // weights and state; runs ahead across operators
  kSmall,  // activations; can poll
};
constexpr int kFlows = 2;

/// How a consumer learns that its input has been written.
enum class Link : uint8_t {
  kNone,     // it was there before the run
  kLocal,    // an earlier task of this core left it in shared memory
  kPolled,   // the buffer starts as `kUnwritten`, and the consumer polls the data itself
  kCounter,  // the producers add to a counter
};

/// A NaN in fp32 and two in bf16. Stores to polled buffers never write it.
constexpr uint32_t kUnwritten = 0xFFFFFFFF;

/// How a handler receives an input.
enum class PortKind : uint8_t {
  kStream,   // chunk by chunk, through a ring
  kHeld,     // whole, outside the rings
  kRecords,  // entries of the step table
};

/// A record's size in a step table.
template <class Record>
constexpr int kWordsOf = sizeof(Record) / sizeof(int32_t);

/// A step table entry that points at a list of records, so that a repeat count is data.
struct ListHead {
  int32_t offset;  // in words
  int32_t count;
};

/// The part of a record that drives a gathered load.
struct Run {
  int32_t first;   // a row or row group; in an indexed gather, the word offset of their indices
  int32_t count;   // rows or row groups
  int32_t column;  // added to the load's first column
};

constexpr int kMaxInputs = 6;
constexpr int kMaxOutputs = 3;
constexpr int kMaxStores = 4;  // of one task: an output has one for each form in which it is read
constexpr int kMaxArgBytes = 32;
constexpr int kMaxArguments = 12;  // tensors bound at launch
constexpr int kMaxSlots = 16;      // of a ring
constexpr int kHeldBarriers = 16;

}  // namespace vdcores
