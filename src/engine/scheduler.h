#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/adapter_pool.h"
#include "engine/page_pool.h"
#include "engine/runner.h"
#include "engine/sequence.h"

namespace vdcores {

/// What the host keeps of a step while it is in flight.
struct Batch {
  struct Entry {
    Sequence* sequence;
    int end;  ///< The position after its last row.
    bool sampled;
  };

  std::vector<Entry> entries;
  int samples = 0;
};

/// Decides which tokens of which sequences make each step, and turns samples into outputs.
///
/// Every request finishes: each fits the pool alone, the queue is served in order, and the sequence that
/// has run longest is never preempted.
class Scheduler {
 public:
  Scheduler(const RunnerLimits& limits, bool cache_prefixes, PagePool& pages, AdapterPool& adapters);

  void add(Sequence sequence);
  void cancel(RequestId id);
  void fail(Sequence& sequence, const std::string& error);

  /// Fills the next step, with at most one other in flight. Returns false if it must stay empty for now.
  bool plan(Step& step, Batch& batch);
  /// Takes the samples of the oldest step in flight.
  void complete(const Batch& batch, std::span<const Sample> samples);
  /// The steps in flight were lost. Ends the running requests with `error`.
  void abandon_steps(const std::string& error);
  /// Frees what ended sequences hold, once no step in flight names them.
  void retire_ended();

  std::vector<Output> take_outputs();
  [[nodiscard]] bool empty() const { return sequences_.empty(); }
  [[nodiscard]] int running() const;
  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] int64_t preemptions() const { return preemptions_; }

 private:
  bool reserve_decode_pages();
  void preempt_youngest();
  void admit();
  bool adapter_is_ready(Sequence& sequence, bool& slots_are_full);
  [[nodiscard]] bool prefix_is_being_computed(const Sequence& sequence) const;
  bool start(Sequence& sequence);
  void plan_prefills(Step& step, Batch& batch);
  void append(Sequence& sequence, int rows, Step& step, Batch& batch);

  void publish_pages(Sequence& sequence, int computed_tokens);
  void emit(Sequence& sequence, const Sample& sample);
  Output& new_output(const Sequence& sequence);
  Output& end(Sequence& sequence, FinishReason reason, const std::string& error = {});
  void vacate(Sequence& sequence);

  const RunnerLimits& limits_;
  bool cache_prefixes_;
  PagePool& pages_;
  AdapterPool& adapters_;

  std::unordered_map<RequestId, Sequence> sequences_;
  std::deque<Sequence*> waiting_;
  std::vector<Sequence*> running_;  // The oldest first.
  std::vector<Sequence*> ended_;    // Until no step in flight names them.
  std::vector<Sequence*> prefills_;
  std::vector<int> free_slots_;
  std::vector<Output> outputs_;
  int steps_in_flight_ = 0;
  int64_t preemptions_ = 0;
};

}  // namespace vdcores
