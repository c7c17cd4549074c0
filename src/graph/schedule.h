#pragma once

#include <string_view>

#include "isa/machine.h"
#include "isa/program.h"

namespace vdcores {

/// Choices that change a program's speed and not its meaning. docs/schedules.md explains each. A
/// size of 0 is derived from the shapes and the machine.
struct Schedule {
  bool run_ahead = true;
  bool polled_links = true;
  bool local_links = true;
  bool poll_early = false;
  bool evict_first = true;
  int polled_rows = 8;
  Pacing pacing;
  int bulk_slots = 0;
  int small_slots = 0;
  int small_chunk_bytes = 0;
  int k_splits = 0;
  bool balance_attention = true;
  int split_above_kib = 0;

  // These imitate a lesser machine.
  int cores = 0;
  int shared_kib = 0;
  bool bulk_copies = true;

  /// Reads "key=value" pairs with commas between them.
  static Schedule parse(std::string_view text);

  /// The part of `machine` that this schedule uses.
  Machine narrowed(Machine machine) const;
};

}  // namespace vdcores
