#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "engine/adapter_pool.h"
#include "engine/request_queue.h"
#include "engine/runner.h"
#include "engine/sequence.h"
#include "engine/speculation/draft_planner.h"
#include "engine/state_pool.h"

namespace vdcores {

/// What the host keeps of a step while it is in flight.
struct Batch {
  struct Entry {
    Sequence* sequence;
    int end;  ///< The position after its last row, but for drafts.
    int drafts;
    int unseen;  ///< After the step.
    int scored_rows;
    bool draws;
    bool masked;
  };

  std::vector<Entry> entries;
  int samples = 0;
  bool prepares_drafts = false;
  CostEstimate estimate;
};

/// Decides which tokens of which sequences make each step, and turns samples into outputs.
///
/// Every request finishes: each fits the pool alone, the queue starves nobody, and the sequence that has
/// run longest is never preempted.
class Scheduler {
 public:
  Scheduler(const RunnerLimits& limits, bool cache_prefixes, StatePool& state, AdapterPool& adapters,
            DraftMethod* draft_method);

  void add(Sequence sequence);
  void cancel(RequestId id);
  void set_paused(RequestId id, bool paused);
  void fail(Sequence& sequence, const std::string& error);

  /// Fills the next step, with at most one other in flight. Returns false if it must stay empty for now.
  bool plan(Step& step, Batch& batch);
  /// Takes the samples of the oldest step in flight.
  void complete(const Batch& batch, std::span<const Sample> samples, StepTime time);
  /// Brings the one step in flight up to date with the samples of the one before it.
  static void settle(Step& step, Batch& batch);
  /// The steps in flight were lost. Ends the running requests with `error`.
  void abandon_steps(const std::string& error);
  /// Frees what ended and paused sequences hold, once no step in flight names them.
  void retire();

  /// For benchmarks: every draft is as long as it may be, and so many of its tokens count as right.
  /// With `kNone`, for tests, only those do that are.
  void force_accepts(int count);

  std::vector<Output> take_outputs();
  [[nodiscard]] bool empty() const { return sequences_.empty(); }
  [[nodiscard]] bool has_work() const { return sequences_.size() > parked_.size(); }
  [[nodiscard]] int running() const;
  [[nodiscard]] int waiting() const { return waiting_.size() + static_cast<int>(parked_.size()); }
  [[nodiscard]] int64_t preemptions() const { return preemptions_; }

 private:
  /// What there was when a sequence last found too few pages.
  struct Shortage {
    RequestId id = 0;
    int available = 0;
    size_t running = 0;
  };

  // In admission.cpp.
  bool reserve_next_pages();
  void preempt();
  void admit();
  bool adapter_is_ready(Sequence& sequence, bool& slots_are_full);
  bool prefix_is_being_computed(Sequence& sequence) const;
  [[nodiscard]] bool still_lacks_pages(const Sequence& sequence) const;
  bool start(Sequence& sequence);

  void plan_drafts(Step& step, Batch& batch);
  [[nodiscard]] int most_rows_beside(int decodes) const;
  [[nodiscard]] int rows_for_prompts(int decodes) const;
  int plan_prefills(Step& step, Batch& batch);
  void append(Sequence& sequence, int rows, Step& step, Batch& batch);

  int take_samples(const Batch& batch, const Batch::Entry& entry, std::span<const Sample> samples);
  bool fails_on(Sequence& sequence, const Sample& sample);
  void record_score(Sequence& sequence, const Sample& sample);
  void emit(Sequence& sequence, const Sample& sample);
  Output& new_output(const Sequence& sequence);
  Output& end(Sequence& sequence, FinishReason reason, const std::string& error = {});
  void park(Sequence& sequence);
  void vacate(Sequence& sequence);

  const RunnerLimits& limits_;
  bool cache_prefixes_;
  StatePool& state_;
  AdapterPool& adapters_;
  DraftPlanner draft_planner_;

  std::unordered_map<RequestId, Sequence> sequences_;
  RequestQueue waiting_;
  std::unordered_set<RequestId> parked_;  // Paused, and holding nothing.
  Shortage shortage_;
  std::vector<StatePool::Demand> demands_;
  std::vector<Sequence*> running_;  // The oldest first.
  std::vector<Sequence*> ended_;    // Until no step in flight names them.
  std::vector<Sequence*> decodes_, prefills_;
  std::vector<int> free_slots_;
  std::vector<Output> outputs_;
  int steps_in_flight_ = 0;
  bool last_step_prepared_drafts_ = false;
  bool last_step_was_lengthened_ = false;  // Its prompts took tiles of their own.
  int forced_accepts_ = kNone;
  int64_t preemptions_ = 0;
};

}  // namespace vdcores
