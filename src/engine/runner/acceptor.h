#pragma once

#include <array>
#include <memory>
#include <optional>

#include "engine/runner/patched_tables.h"
#include "engine/runner/prepared_run.h"
#include "engine/runner/sampler.h"
#include "engine/runner/step_programs.h"
#include "engine/runner/stored_texts.h"

namespace vdcores {

/// Owns the program that follows a step's draws. It counts the drafts that equal them, and does all that
/// depends on that: it updates the penalties' counts, patches the next step's tables, and looks up that
/// step's drafts.
class Acceptor {
 public:
  /// What the program leaves for the host, by sample.
  struct Outcomes {
    std::array<int32_t, kMaxNumSeqs> accepted, matched;
  };

  Acceptor(Backend& backend, const ProgramFacts& facts, const Sampler& sampler);

  static KernelSpec kernel(const ProgramFacts& facts);

  /// For every step, once it is settled. Nothing if it needs no run.
  std::optional<PreparedRun> prepare(const Step& step, std::byte* outcomes);
  /// Copies the next step's tables to the device, for the run to patch. They last until the second call after
  /// this.
  const int32_t* add_patches(const PatchedTables& next, PreparedRun& run);

 private:
  struct Tables {
    Buffer memory;
    int64_t bytes = 0;
  };

  Backend& backend_;
  std::optional<StoredTexts> texts_;  // if the method looks drafts up
  Buffer text_memory_;
  std::shared_ptr<Executable> program_;
  std::array<Tables, kMaxStepsInFlight> tables_;
  size_t patched_steps_ = 0;
};

}  // namespace vdcores
