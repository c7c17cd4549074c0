#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/adapter_pool.h"
#include "engine/runner.h"
#include "engine/speculation/draft_record.h"
#include "engine/state_pool.h"
#include "engine/token_filter.h"

namespace vdcores {

/// A place in the queue. The default one comes before all others.
struct Turn {
  static constexpr int64_t kFront = INT64_MIN;

  int64_t rank = kFront;  ///< The priority, or `kFront`.
  RequestId id = 0;

  auto operator<=>(const Turn&) const = default;
};

/// A request inside the engine. It outlives its last output until no step in flight names it.
struct Sequence {
  RequestId id = 0;
  std::vector<Token> tokens;  ///< The prompt, then the generated tokens that have reached the host.
  int prompt_tokens = 0;
  int max_length = 0;       ///< Of `tokens`.
  SamplingParams sampling;  ///< `stop_token_ids` is sorted, and includes the model's own.
  uint64_t seed = 0;
  AdapterRef adapter;
  std::string cache_salt;
  int priority = 0;
  TokenFilter filter;
  int cached_tokens = 0;
  bool paused = false;
  bool ended = false;

  Turn turn;
  RequestId leader = 0;  ///< A running sequence that computes a prefix of this one.
  int tokens_like_leader = 0;
  bool has_started = false;
  bool was_preempted = false;

  int adapter_slot = kNone;  ///< Pinned from its turn in the queue to its end.
  int slot = kNone;          ///< Set while it runs.
  bool slot_is_new = false;
  Holdings holdings;
  int position = 0;   ///< Tokens whose state exists, or will when the steps in flight have run.
  int unsettled = 0;  ///< Its drafts in the newest of those steps. Each that is accepted adds to `position`.
  int steps_in_flight = 0;
  int last_sample = kNone;  ///< Its index in the last step that sampled it, of its newest token.

  int scored_rows = 0;  ///< Those of the steps in flight included. Row i scores token i + 1.
  std::vector<PromptLogprob> prompt_logprobs;  ///< Until the first output takes them.

  std::vector<Token> drafts;  ///< For the step that is being planned.
  int unseen = 0;             ///< See `StepSequence::unseen`.
  DraftRecord draft_record;

  [[nodiscard]] int length() const { return static_cast<int>(tokens.size()); }
  /// Known tokens that a step has yet to take. The last token of all is never run. At 0 the next token, if
  /// there is one, is still on the device.
  [[nodiscard]] int backlog() const { return std::min(length(), max_length - 1) - position; }
  /// Where its next row ends, at most.
  [[nodiscard]] int next_end() const { return position + unsettled + 1; }
  [[nodiscard]] bool needs_step() const { return !ended && !paused && position + 1 < max_length; }
  [[nodiscard]] bool has_rows_to_score() const {
    return sampling.prompt_logprobs && scored_rows < prompt_tokens - 1;
  }
  /// The first row whose logits are still needed. It must be run, whatever the cache holds.
  [[nodiscard]] int first_sampled_row() const { return has_rows_to_score() ? scored_rows : length() - 1; }
};

}  // namespace vdcores
