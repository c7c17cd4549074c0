#pragma once

#include <string>
#include <string_view>

namespace vdcores {

/// What the compiler knows of a device.
struct Machine {
  std::string name;
  int cores = 1;             // SMs, or CPU threads
  int shared_bytes = 0;      // on each core, for rings, held ranges and scratch
  int architecture = 0;      // of a GPU, such as 90 for sm_90
  bool polling = true;       // polled links are quicker than counters here
  bool bulk_copies = true;   // else the memory core copies 16 bytes a thread
  bool tensor_cores = true;  // else products take plain rows of x, and any number of weight rows
  int cycles_per_kib = 64;   // in which memory delivers that to every core

  /// Whether two neighbouring cores can share a load.
  bool pairs_cores() const { return architecture == 90 && bulk_copies && cores % 2 == 0; }

  /// The GPU that has `sms` SMs and lets a block use `block_shared_bytes`.
  static Machine gpu(std::string name, int sms, int block_shared_bytes, int architecture);
  static Machine cpu(int threads);
  /// A known card, such as "h100". Any other name is refused with the list of those known.
  static Machine named(std::string_view name);
};

}  // namespace vdcores
