#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cases.h"
#include "vdcores/engine.h"

namespace vdcores::bench {

inline std::string adapter_name(int index) { return std::to_string(index); }

int most_tokens_per_step(const Plan& plan);
/// Tokens that a sequence may add to its context during one measurement.
int growth_of(const Plan& plan);

/// Puts one case's requests to an idle engine and times them by the wall clock. Each measurement leaves
/// the engine idle again.
class Workload {
 public:
  /// `next_prompt_seed` counts the prompts that must miss the prefix cache, across workloads.
  Workload(Engine& engine, const Case& measured, const Plan& plan, uint64_t& next_prompt_seed);

  /// Only decoding steps of the batch are submitted after `before_timing`.
  double ms_per_step(const std::function<void()>& before_timing);
  double ttft_ms();
  /// The longest that the batch waits for a token while a prompt prefills beside it.
  double stall_ms(int prompt_tokens);

  /// Where the sequences stood when `ms_per_step` started its clock.
  [[nodiscard]] const std::vector<int>& contexts() const { return contexts_; }
  /// What each sequence got from those steps, on average.
  [[nodiscard]] double tokens_per_step() const { return tokens_per_step_; }
  /// The process's heap when `ms_per_step` stopped its clock.
  [[nodiscard]] int64_t heap_while_running() const { return heap_while_running_; }

 private:
  [[nodiscard]] Request request(int sequence, int prompt_tokens, uint64_t prompt_seed) const;
  Request new_prompt(int tokens);
  void start_batch(bool churn);
  std::vector<Output> step();
  void drain();
  void stop_batch();

  Engine& engine_;
  const Case& case_;
  const Plan& plan_;
  uint64_t& next_prompt_seed_;
  std::vector<RequestId> batch_;
  std::optional<Request> visitor_;  // Joins before each step, for one token.
  std::vector<int> contexts_;
  double tokens_per_step_ = 1;
  int64_t heap_while_running_ = 0;
};

}  // namespace vdcores::bench
