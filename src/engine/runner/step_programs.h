// The programs that make up a model's steps.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "compiler/graph/step_format.h"
#include "engine/speculation/method.h"
#include "isa/program.h"
#include "models/served_model.h"
#include "runtime/kernel_spec.h"
#include "vdcores/engine.h"

namespace vdcores {

enum class Stage : uint8_t {
  kWhole,   // tokens to chosen tokens, for a few rows that are all sampled
  kLayers,  // tokens to hidden states
  kHead,    // the hidden states that are sampled, to chosen tokens
  kDraft,   // a pass of the draft network
};

struct ProgramKey {
  Stage stage = Stage::kWhole;
  StepShape shape;
  int draft_graph = 0;

  auto operator<=>(const ProgramKey&) const = default;
};

/// The schedule that these options ask for.
Schedule schedule_of(const EngineOptions& options);

/// The model as an engine with these options runs it.
std::shared_ptr<ServedModel> served_model(const ModelSource& model, const EngineOptions& options, bool is_gpu,
                                          const DraftMethod* method = nullptr);

/// The tensors through which programs hand results to each other and to the host.
struct StepTensors {
  StepTensors(const ServedModel& model, int max_rows, int max_samples, const DraftMethod* method = nullptr);

  // State.
  static constexpr auto kHidden = "hidden", kLogits = "logits", kChosen = "chosen", kTally = "expert_tally";
  Layout hidden;
  Layout logits;
  Layout tally;   // a row for each `Mixture`, or none
  Layout chosen;  // each sample's token, which the next step can take without the host
  int first_computed;
  Layout
      carried;  // all of the state `kChosen`: those tokens, any drafts, and the indices that a step computes
  // The arguments of a program that chooses: `chosen` again, then this.
  Layout logprobs;
  /// More state, by name: what a draft network reads of the model, and what its passes hand on.
  std::map<std::string, Layout> for_drafts;
};

/// All that fixes a model's programs.
struct ProgramFacts {
  std::shared_ptr<const ServedModel> model;
  StepTensors tensors;
  Machine machine;
  Schedule schedule;
  StateCounts state;
  int drawable_tokens = 0;
  int lora_tiles = 0;     // in each of the adapters' pools
  int verified_rows = 0;  // at most, in a step with drafts
  std::shared_ptr<const DraftNetwork> draft;
  std::optional<MatchLengths> lookup;
  int longest_text = 0;  // of a sequence

  /// Sets all from `verified_rows` on.
  void speculate_with(const DraftMethod& method, const RunnerLimits& limits);
};

struct StepProgram {
  Program program;
  StepFormat format;  // for `Stage::kHead`, the "tokens" are the rows that are sampled
};

StepProgram compile_step(const ProgramFacts& facts, const ProgramKey& key);
/// The kernel that this program will need, found without compiling it.
KernelSpec kernel_of_step(const ProgramFacts& facts, const ProgramKey& key);

/// Tells of each rule of the schedule that has no part in a plain decode step, since it may be a typo.
void report_idle_rules(const ProgramFacts& facts, const std::function<void(const std::string&)>& on_notice);

}  // namespace vdcores
