#pragma once

#include <gmock/gmock.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "engine/engine_core.h"
#include "engine/fake_runner.h"
#include "engine/toy_model.h"
#include "vdcores/engine.h"

namespace vdcores {

struct Sizes {
  int pages = 200;  ///< Usable ones.
  int max_rows = 64;
  int max_rows_while_decoding = 32;
  int tile_rows = 1;
  int max_sequences = 8;
  int max_model_len = 1024;
  int adapter_slots = 2;
  int max_idle_pages = 1000;
  std::vector<WindowPool> windows;
  bool keeps_every_position = true;
  bool has_blocks = false;
  int block_copies = 0;
  int most_drafts = 0;  ///< They are the reply's own tokens, but for those that `Harness::spoils` picks.
  bool runs_beside_host = true;
  bool looks_up = false;  ///< Their chances are then those of `ngram`, after `FakeRunner::match_before`.
};

inline std::vector<Token> random_tokens(int count, uint64_t seed) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>((seed = toy::mix(seed, 0)) % toy::kVocab);
  return tokens;
}

inline std::vector<Token> joined(std::vector<Token> head, const std::vector<Token>& tail) {
  head.insert(head.end(), tail.begin(), tail.end());
  return head;
}

inline Request request_of(std::vector<Token> prompt, int max_tokens, std::string adapter = {}) {
  return {.prompt_token_ids = std::move(prompt),
          .sampling = {.max_tokens = max_tokens, .ignore_eos = true},
          .adapter = std::move(adapter)};
}

/// Allows a third of the tokens, chosen by all that it has been shown, as a grammar would.
inline TokenMask stateful_mask() {
  return [state = uint64_t{0}](std::span<const Token> generated, std::span<uint32_t> allowed) mutable {
    for (const Token token : generated) state = toy::mix(state, token);
    for (uint64_t token = state % 3; token < toy::kVocab; token += 3) allowed[token / 32] |= 1U << token % 32;
  };
}

inline auto refused_with(const std::string& text) {
  return testing::ThrowsMessage<InputError>(testing::HasSubstr(text));
}

/// An engine on the fake runner. It checks every token and score against the reply that the request gets
/// alone.
class Harness {
 public:
  struct Reply {
    std::vector<Token> expected;
    std::vector<Token> tokens;
    Output last;
    std::vector<float> expected_scores;
    std::vector<PromptLogprob> scores;
    int ended_at_step = 0;
  };

  explicit Harness(const Sizes& sizes = {}, const EngineOptions& options = {});

  void load_adapter(const std::string& name, const std::string& folder);
  RequestId add(Request request);
  void step(int count = 1);
  /// Steps until the engine has no work. Every request must then have ended, and every page be free.
  void finish();
  /// Runs one request to its end.
  const Reply& run(Request request);

  FakeRunner* runner = nullptr;
  Engine engine;
  std::map<RequestId, Reply> replies;
  int steps = 0;
  /// Whether `finish` lets requests have ended by an error.
  bool expects_errors = false;
  /// Whether the draft of a request's token with this index is wrong.
  std::function<bool(RequestId id, int index)> spoils = [](RequestId id, int index) {
    return toy::mix(id, index) % 4 == 0;
  };

 private:
  std::map<std::string, std::string> folders_;
};

inline int cached_tokens(Harness& h, const std::vector<Token>& prompt, const std::string& adapter = {}) {
  return h.run(request_of(prompt, 1, adapter)).last.cached_tokens;
}

}  // namespace vdcores
