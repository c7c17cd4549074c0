// What vdcores-bench measures, and what it finds.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/runner.h"

namespace vdcores::bench {

struct Case {
  std::string schedule;
  std::vector<int> contexts;  ///< For each sequence, the tokens in KV before the first timed step.
  int adapters = 0;           ///< Dealt over the sequences in turn.
  std::string sampling;
  bool churn = false;  ///< The last sequence is replaced on every step.
  int prefill = 0;     ///< The prompt whose first token is timed, if any.
};

struct Plan {
  std::vector<std::string> models;
  std::vector<std::string> quantizations = {"auto"};  ///< Each model is loaded with each.
  std::string kv_cache_dtype = "auto";
  bool deterministic = false;
  std::string speculative_config;  ///< JSON, or empty.
  std::optional<int> accept;       ///< So many drafts of each round count as right.
  std::vector<Case> cases;
  std::vector<int> ranks = {16};  ///< Dealt over the adapters in turn.
  int steps = 64;
  int repeats = 1;
  int stall = 0;  ///< The prompt that prefills beside each case's batch, if any.
  std::string device = "auto";
  std::string host_only;  ///< A card to plan for without running anything, if any.
  int threads = 0;
  int max_num_batched_tokens = 0;
  bool json = false;

  [[nodiscard]] int rank_of(int adapter) const { return ranks[adapter % ranks.size()]; }
};

struct Result {
  std::string model;
  std::string device;
  std::string weight_format;
  std::vector<int> contexts;  ///< As they really were.
  double ms_per_step = 0;
  double tokens_per_step = 1;  ///< Of each sequence.
  int64_t bytes_per_step = 0;
  double roof_ms = 0;
  int64_t host_bytes = 0;  ///< By how much the heap had grown since the model was loaded.
  std::optional<ExpertUse> experts;
  std::optional<double> ttft_ms;
  std::optional<double> stall_ms;
};

/// Returns nothing if the flags ask only for help or the version. Throws `InputError` for bad usage.
std::optional<Plan> parse_flags(int argc, const char* const* argv);

/// Prints a row of the table, or a line of JSON. `first` is true for a model's first case.
void report(const Plan& plan, const Case& measured, const Result& result, bool first);

}  // namespace vdcores::bench
