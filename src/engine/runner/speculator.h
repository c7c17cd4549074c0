// The device's side of speculation: the programs that come before and after the model's own in a round.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/runner/program_cache.h"
#include "engine/runner/sampler.h"
#include "engine/speculation/draft_pages.h"

namespace vdcores {

/// A run whose table has been written.
struct PreparedRun {
  std::shared_ptr<Executable> executable;
  StepTable table;
  std::vector<std::byte*> arguments;
};

/// The weights that a draft network reads for a step of one sequence with so many drafts.
int64_t bytes_of_drafting(const ServedModel& model, const DraftMethod& method, int drafts);

/// Sets `max_verified_rows` and `costs`, once the other limits stand.
void choose_speculation_limits(const ServedModel& model, const DraftMethod& method, const Schedule& schedule,
                               bool is_gpu, RunnerLimits& limits);

/// Nothing if no row is left to run.
std::optional<PreparedRun> prepare_draft_pass(DraftPass pass, DraftPages& pages, ProgramCache& programs,
                                              bool is_gpu);

/// Counts the drafts of a step that equal what the model drew, and adds them to the penalties' counts.
class Acceptor {
 public:
  Acceptor(Backend& backend, const ProgramFacts& facts, const Sampler& sampler);

  static KernelSpec kernel(const ProgramFacts& facts);

  /// The run comes after the step's draws. It writes `Sample::accepted` for each sample to `accepted`.
  [[nodiscard]] PreparedRun prepare(const Step& step, std::byte* accepted) const;

 private:
  std::shared_ptr<Executable> program_;
};

}  // namespace vdcores
