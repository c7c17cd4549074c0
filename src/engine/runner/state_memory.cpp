#include "engine/runner/state_memory.h"

#include <algorithm>

#include "base/require.h"

namespace vdcores {

StateMemory::StateMemory(const SequenceStates& states, const RunnerLimits& limits, Backend& backend,
                         bool poison)
    : backend_(backend),
      slots_(limits.max_sequences),
      copies_(limits.block_copies),
      counts_{limits.pages, limits.windows, block_of_slot(slots_) + copies_} {
  for (const SequenceState& state : states) {
    const int64_t bytes = counts_.layout_of(state).bytes();
    std::byte* address = (buffers_[state.name] = backend.allocate(bytes)).get();
    if (poison) backend.fill(address, 0xFF, bytes);
    if (state.kind == SequenceState::Kind::kBlock) blocks_.push_back({address, state.layout(1).bytes()});
  }
  if (!blocks_.empty()) zeros_ = backend.allocate(std::ranges::max(blocks_, {}, &Blocks::bytes).bytes);
}

std::byte* StateMemory::find(const std::string& name) const {
  const auto entry = buffers_.find(name);
  return entry == buffers_.end() ? nullptr : entry->second.get();
}

void StateMemory::prepare_blocks(const Step& step) {
  if (blocks_.empty()) return;
  for (const StepSequence& sequence : step.sequences) {
    require(sequence.slot >= 0 && sequence.slot < slots_, "a step's sequence has a slot out of range");
    const int block = block_of_slot(sequence.slot);
    if (sequence.copy_to_restore != kNone) copy_blocks(block, block_of_copy(sequence.copy_to_restore));
    if (sequence.position > 0) continue;
    for (const Blocks& blocks : blocks_) backend_.copy_in_order(blocks.at(block), zeros_.get(), blocks.bytes);
  }
}

void StateMemory::save_blocks(const Step& step) {
  if (blocks_.empty()) return;
  for (const StepSequence& sequence : step.sequences)
    if (sequence.copy_to_save != kNone)
      copy_blocks(block_of_copy(sequence.copy_to_save), block_of_slot(sequence.slot));
}

int StateMemory::block_of_copy(PageId copy) const {
  require(copy >= 1 && copy <= copies_, "a step names copy {} of the blocks, and there are {}", copy,
          copies_);
  return slots_ + copy;
}

void StateMemory::copy_blocks(int to, int from) {
  for (const Blocks& blocks : blocks_) backend_.copy_in_order(blocks.at(to), blocks.at(from), blocks.bytes);
}

}  // namespace vdcores
