#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/runner.h"
#include "engine/speculation/method.h"

namespace vdcores {

/// Runs the toy model through real pages, each step as late as it may: when it is collected. A breach of
/// `Runner`'s contract fails the test. Windows and blocks hold what the whole pages imply, and every row
/// checks that they do.
class FakeRunner final : public Runner {
 public:
  struct StepShape {
    int rows = 0;
    int sequences = 0;
    int device_tokens = 0;
    int steps_ahead = 0;  ///< In flight when it was submitted.
    int drafts = 0;
    int unsettled = 0;
    bool prepares_drafts = false;
  };

  /// An adapter's folder is any string, but these fail.
  static constexpr const char* kUnsupportedFolder = "unsupported";
  static constexpr const char* kUnreadableFolder = "unreadable";
  static constexpr const char* kFaultingFolder = "faulting";

  explicit FakeRunner(RunnerLimits limits, std::shared_ptr<DraftMethod> method = nullptr);

  const RunnerLimits& limits() const override { return limits_; }
  DraftMethod* draft_method() const override { return method_.get(); }
  void submit(const Step& step) override;
  void submit_draws(const Step& step, std::span<const uint32_t> masks) override;
  std::span<const Sample> collect() override;
  StepTime step_time() const override { return step_time_; }
  void read_logits(int sample, std::span<float> logits) override;
  AdapterHandle register_adapter(const std::string& folder) override;
  void begin_load(AdapterHandle adapter, int slot) override;
  bool is_loaded(int slot) override;
  void unregister(AdapterHandle adapter) override;
  void set_schedule(const std::string& schedule) override;
  int64_t bytes_per_step(std::span<const int> contexts) const override;
  double read_roof_ms(int64_t bytes) override;

  int registered_adapters() const;

  bool fault_next_collect = false;
  bool fault_next_submit = false;
  int polls_per_load = 3;
  int adapter_loads = 0;
  PageId highest_page = 0;
  std::vector<StepShape> shapes;
  /// What the device drafts for the token with this index in the reply of a slot, and the match that a lookup
  /// finds before it.
  std::function<Token(int slot, int index)> draft_of;
  std::function<int(int index)> match_before = [](int /*index*/) { return 0; };
  std::function<StepTime(const StepShape&)> time_of = [](const StepShape& /*shape*/) { return StepTime{}; };

 private:
  struct Part {
    StepSequence fields;  // Less its spans, which end with `submit`.
    std::vector<Token> tokens;
    std::vector<PageId> pages;
    std::vector<Token> history;
    int rows = 0;
    int top_logprobs = 0;
    int prompt_logprobs = 0;
    std::vector<Token> scored_tokens;
    std::vector<std::vector<PageId>> window_pages;
    int drafts = 0;
    int first_position = 0;  // As submitted.
  };
  struct QueuedStep {
    std::vector<Part> parts;
    std::vector<uint32_t> masks;
    bool awaits_draws = false;
    bool keeps_logits = false;
    StepShape shape;
  };
  struct AdapterSlot {
    AdapterHandle adapter = kNone;
    std::string folder;
    int polls_left = 0;
  };

  void check_part(const StepSequence& part) const;
  void check_unsettled(const StepSequence& part) const;
  void check_writes_are_private(const QueuedStep& step) const;
  bool is_in_flight(int adapter_slot) const;
  void run_other_state(const Part& part, int position, uint64_t context_before);
  uint64_t& entry(const Part& part, int position);
  void run(const Part& part, std::span<const Sample> previous, std::span<const uint32_t>& masks);

  RunnerLimits limits_;
  std::shared_ptr<DraftMethod> method_;
  std::vector<uint64_t> kv_;
  std::vector<std::vector<uint64_t>> window_kv_;
  std::vector<uint64_t> blocks_, block_copies_;
  std::vector<uint64_t> penalties_;
  std::vector<AdapterSlot> adapter_slots_;
  std::deque<QueuedStep> queue_;
  std::vector<Sample> samples_;
  StepTime step_time_;
  std::vector<uint64_t> sampled_contexts_;

  mutable std::mutex mutex_;
  std::map<AdapterHandle, std::string> folders_;
  AdapterHandle next_handle_ = 0;
};

}  // namespace vdcores
