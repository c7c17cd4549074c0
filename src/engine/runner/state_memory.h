#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/runner.h"
#include "runtime/backend.h"

namespace vdcores {

/// Block 0 is for padding rows. The slots' blocks follow, and then the copies.
constexpr int block_of_slot(int slot) { return slot + 1; }

/// The device's memory for the state that a model declares.
class StateMemory {
 public:
  /// With `poison`, whatever is read before it has been written is NaN.
  StateMemory(const SequenceStates& states, const RunnerLimits& limits, Backend& backend, bool poison);

  [[nodiscard]] const StateCounts& counts() const { return counts_; }
  /// Null for an unknown name.
  [[nodiscard]] std::byte* find(const std::string& name) const;

  // These queue their copies in order with the runs.
  /// Before a step: zeroes or restores the blocks of the sequences that start.
  void prepare_blocks(const Step& step);
  /// After it.
  void save_blocks(const Step& step);

 private:
  struct Blocks {
    std::byte* first;
    int64_t bytes;  // of each

    [[nodiscard]] std::byte* at(int block) const { return first + block * bytes; }
  };

  [[nodiscard]] int block_of_copy(PageId copy) const;
  void copy_blocks(int to, int from);

  Backend& backend_;
  int slots_, copies_;
  StateCounts counts_;
  std::map<std::string, Buffer> buffers_;
  std::vector<Blocks> blocks_;
  Buffer zeros_;  // as large as any block
};

}  // namespace vdcores
