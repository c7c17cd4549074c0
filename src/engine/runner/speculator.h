// The passes of a draft network that come before and after the model's programs, and what a round costs.
#pragma once

#include <vector>

#include "engine/runner/patched_tables.h"
#include "engine/runner/prepared_run.h"
#include "engine/runner/program_cache.h"
#include "engine/speculation/draft_pages.h"

namespace vdcores {

/// The weights that a draft network reads for a step of one sequence with so many drafts.
int64_t bytes_of_drafting(const ServedModel& model, const DraftMethod& method, int drafts);

/// Sets the limits from `max_verified_rows` on, once the others stand.
void choose_speculation_limits(const ServedModel& model, const DraftMethod& method, const Schedule& schedule,
                               bool is_gpu, RunnerLimits& limits);

/// Turns the passes of a method's network into runs. Every step goes through `before` and then `after`.
class Speculator {
 public:
  Speculator(const DraftMethod* method, ProgramCache& programs, bool is_gpu);

  std::vector<PreparedRun> before(const Step& step, PatchedTables& patched);
  /// The step is settled by now.
  std::vector<PreparedRun> after(const Step& step);

 private:
  /// Returns those that have a row left.
  std::vector<DraftPass> without_gaps(std::vector<DraftPass> passes);
  std::vector<PreparedRun> prepare(std::vector<DraftPass> passes, PatchedTables& patched);
  PreparedRun prepare(const DraftPass& pass, PatchedTables& patched);

  const DraftMethod* method_;  // null without a network
  ProgramCache& programs_;
  bool is_gpu_;
  DraftPages pages_;
  bool was_unsettled_ = false;  // the step, in `before`
};

}  // namespace vdcores
