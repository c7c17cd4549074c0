#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "isa/machine.h"
#include "isa/program.h"

namespace vdcores {

enum class Split : uint8_t { kAuto, kRows, kK };
enum class LinkChoice : uint8_t { kAuto, kLocal, kPolled, kCounter };

/// Which of the passes in compiler/graph run.
struct Fusions {
  bool fold_biases = true;
  bool fold_rope = true;
  bool fold_head_norms = true;
  bool fold_gates = true;
  bool merge_siblings = true;
  bool fold_norms = true;
  bool fold_residuals = true;
  bool split_norms = true;

  bool operator==(const Fusions&) const = default;
};

/// Choices that change a program's speed and not its meaning. docs/schedules.md explains each. A
/// size of 0 is derived from the shapes and the machine.
struct Schedule {
  // A rule can set these for some operators.
  std::vector<int> sms;  // empty: all
  int tile = 0;
  int tile_rows = 0;
  Split split = Split::kAuto;
  int k_splits = 0;
  LinkChoice link = LinkChoice::kAuto;  // of the operator's inputs
  bool run_ahead = true;
  bool poll_early = false;
  int small_chunk_bytes = 0;
  int narrow_rows = 0;
  int expert_rows = 0;
  bool sum_experts = true;
  bool pair_loads = true;

  bool polled_links = true;
  bool local_links = true;
  bool evict_first = true;
  bool prefetch = true;
  int polled_rows = -1;  // unless stated, both follow from the program's handlers
  int polled_kib = -1;
  Pacing pacing{.urgent_in_flight = 0};  // unless stated, that follows from the program's loads
  int bulk_slots = 0;
  int small_slots = 0;
  bool balance_attention = true;
  int split_above_kib = 0;
  int decode_rows = 0;
  /// A row's bits depend neither on the other rows, nor on their number, nor on how a prompt is cut.
  bool deterministic = false;
  Fusions fusions;

  // These imitate a lesser machine.
  int cores = 0;
  int shared_kib = 0;
  bool bulk_copies = true;

  struct Rule {
    std::string pattern;
    std::string options;

    /// `*` stands for any text, and a pattern that matches "a.b" matches "a.b.c" too.
    bool matches(std::string_view name) const;
  };
  std::vector<Rule> rules;  // later ones win

  /// Reads options and rules, such as "bulk_slots=8 [*.down_proj] sms=0-63", or else the file of that name.
  static Schedule parse(std::string_view text_or_path);
  /// The content of a schedule file, which `parse` takes too.
  std::string text() const;
  void save(const std::string& path) const;

  /// Adds a rule, such as `set("*.down_proj", "split=k k_splits=2")`.
  Schedule& set(std::string_view pattern, std::string_view options);
  /// What holds for the operator of this name.
  Schedule of(std::string_view name) const;
  /// The patterns that match none of these operators.
  std::vector<std::string> unmatched(const std::vector<NodeInfo>& nodes) const;

  /// The part of `machine` that this schedule uses.
  Machine narrowed(Machine machine) const;
  /// How many of the machine's cores are in `sms`.
  int cores_on(const Machine& machine) const {
    return sms.empty() ? machine.cores : static_cast<int>(sms.size());
  }
};

}  // namespace vdcores
