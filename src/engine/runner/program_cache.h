#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <vector>

#include "engine/runner/step_programs.h"
#include "ops/linear/linear.h"
#include "runtime/backend.h"

namespace vdcores {

struct LoadedProgram {
  std::shared_ptr<Executable> executable;
  StepFormat format;
};

/// The rows of the smallest program that takes `rows`. A GPU has few sizes, so that all can be compiled
/// ahead. A CPU pays for every padding row, and compiles in milliseconds.
int row_bucket(int rows, bool is_gpu);

/// The most sequences of one token each that run as one program, with decoding's attention.
int most_decode_rows(const Machine& machine, const Schedule& schedule);
/// Whether steps with adapters can too. Their narrow products sum in an order of their own.
inline bool decodes_with_adapters(const Schedule& schedule) { return !schedule.deterministic; }
/// The attention of all other steps.
AttentionMode prompt_mode(const Schedule& schedule);

/// Split attention is worth its partial results only where few rows leave cores idle.
constexpr int kMostSplitRows = 256;

/// For so many rows of one of the draft network's graphs, without split attention.
ProgramKey draft_key(const ProgramFacts& facts, int graph, int rows, bool is_gpu);

/// Every program that a GPU's steps of up to these sizes can need without adapters, the slowest to compile
/// first.
std::vector<ProgramKey> gpu_program_keys(const ProgramFacts& facts, int max_rows, int max_samples);
/// Those that take the place of `plain` for adapters of up to this rank.
std::vector<ProgramKey> with_adapters(const std::vector<ProgramKey>& plain, int rank,
                                      const Schedule& schedule);

/// A model's programs, each compiled, verified and loaded once.
class ProgramCache {
 public:
  ProgramCache(Backend& backend, ProgramFacts facts, Bindings bindings)
      : backend_(backend), facts_(std::move(facts)), bindings_(std::move(bindings)) {}

  const ProgramFacts& facts() const { return facts_; }
  const LoadedProgram& get(const ProgramKey& key);

  /// Loads every program that steps of up to these sizes can need without adapters.
  void load_all(int max_rows, int max_samples, const std::stop_token& stop = {});

  /// Loads what `load_all` did, for adapters of up to this rank, so that no step waits for a compiler. Any
  /// thread may call it, while steps run.
  void load_for_adapters(int rank);

  void set_schedule(const Schedule& schedule);

 private:
  LoadedProgram load(const ProgramKey& key) const;
  /// Those that are not loaded yet, side by side.
  void load_missing(std::vector<ProgramKey> keys, const std::stop_token& stop = {});

  Backend& backend_;
  ProgramFacts facts_;
  Bindings bindings_;
  std::vector<ProgramKey> base_keys_;  // of `load_all`
  std::mutex compiling_;               // held throughout `load_missing`, and to change the schedule
  std::mutex mutex_;                   // guards the map, and is held only briefly
  std::map<ProgramKey, LoadedProgram> programs_;
};

}  // namespace vdcores
