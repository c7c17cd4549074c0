#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "engine/adapter_pool.h"
#include "engine/page_pool.h"
#include "engine/runner.h"

namespace vdcores {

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
  TokenMask token_mask;
  int tokens_shown_to_mask = 0;  ///< The prompt counts as shown.
  int cached_tokens = 0;
  bool ended = false;

  int adapter_slot = kNone;  ///< Pinned from its turn in the queue to its end.
  int slot = kNone;          ///< Set while it runs.
  bool slot_is_new = false;
  std::vector<PageId> pages;
  int position = 0;  ///< Tokens whose KV exists, or will when the steps in flight have run.
  int published_pages = 0;
  PrefixId prefix{};  ///< Of the published pages.
  int steps_in_flight = 0;
  int last_sample = kNone;  ///< Its index in the last step that sampled it.

  [[nodiscard]] int length() const { return static_cast<int>(tokens.size()); }
  /// Known tokens that no step has taken. At 0, the next token is still on the device.
  [[nodiscard]] int backlog() const { return length() - position; }
  /// The last token is drawn but never run.
  [[nodiscard]] bool needs_step() const { return !ended && position + 1 < max_length; }
};

}  // namespace vdcores
