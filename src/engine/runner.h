// The boundary between batching and the device. Above it are requests and page numbers; below it are
// programs, step tables and sampling.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "graph/sequence_state.h"
#include "vdcores/engine.h"

namespace vdcores {

inline constexpr int kMaxStepsInFlight = 2;
inline constexpr int kNone = -1;

/// Page 0 takes the KV of padding rows, and is never given to a sequence.
using PageId = int32_t;
/// Never reused by one runner.
using AdapterHandle = int64_t;

struct RunnerLimits {
  int pages = 0;          ///< Page 0 included.
  int max_rows = 0;       ///< Tokens in a step.
  int max_sequences = 0;  ///< Sequences in a step, and samples in a step.
  int max_model_len = 0;
  int adapter_slots = 0;
  int max_lora_rank = 0;
  std::string device;
  /// Tokens in a step that some sequence waits on for its next token. It bounds that wait.
  int max_rows_while_decoding = 512;
  /// For a pool whose memory is committed on first use: with this many idle pages in the prefix cache,
  /// one of them is reused before the pool grows.
  int max_idle_pages = std::numeric_limits<int>::max();
};

/// One sequence's part of a step.
struct StepSequence {
  std::span<const Token> tokens;  ///< The new tokens. Empty when `previous_sample` is set.
  int previous_sample = kNone;    ///< The sample of the step submitted just before that is the one new token.
  int position = 0;               ///< Of the first new token.
  std::span<const PageId> pages;  ///< Exactly those of positions [0, position + rows()).
  int adapter_slot = kNone;
  int sampled_rows = 0;  ///< How many of the last rows are sampled. Samples are numbered in step order.

  // The rest matters only when a row is sampled.
  const SamplingParams* sampling = nullptr;  ///< Checked. `top_k` is 0 or below the vocabulary's size.
  uint64_t seed = 0;
  int draw = 0;  ///< With `seed`, fixes the random numbers. It counts the tokens drawn before.
  bool masked = false;

  /// Names the penalty state, and is below `max_sequences`. When `slot_is_new`, the runner rebuilds the
  /// state from `history`, which is then complete. The runner adds each token that it samples.
  int slot = 0;
  bool slot_is_new = false;
  std::span<const Token> history;  ///< The prompt, then the generated tokens that the host has seen.
  int prompt_tokens = 0;

  [[nodiscard]] int rows() const { return previous_sample == kNone ? static_cast<int>(tokens.size()) : 1; }
};

struct Step {
  std::vector<StepSequence> sequences;
  bool has_masks = false;     ///< Some sequence is `masked`, so `submit_masks` follows.
  bool keeps_logits = false;  ///< `read_logits` follows.
};

struct Sample {
  Token token = 0;
  float logprob = 0;
  std::array<TokenLogprob, kMaxTopLogprobs> top;  ///< The first `top_logprobs`, likeliest first.
};

constexpr int mask_words(int vocab_size) { return (vocab_size + 31) / 32; }

/// Runs steps in the order submitted. One thread at a time calls it, except where noted.
///
/// Any method may throw `DeviceError`. Every step in flight is then lost, and the runner is clean again.
/// Adapters keep their slots. `submit`, `submit_masks` and `collect` throw nothing else, whatever the cause.
class Runner {
 public:
  /// Waits for the steps in flight.
  virtual ~Runner() = default;

  [[nodiscard]] virtual const RunnerLimits& limits() const = 0;

  /// Queues a step and copies what it needs. At most `kMaxStepsInFlight` are uncollected.
  virtual void submit(const Step& step) = 0;
  /// Lets the newest step sample. `masks` has `mask_words(vocab)` words for each masked sequence, in step
  /// order. It comes before the next `submit`, and usually after the `collect` of the step before.
  virtual void submit_masks(std::span<const uint32_t> masks) = 0;
  /// Waits for the oldest step. Its samples stay valid until the next `submit` or `collect`.
  virtual std::span<const Sample> collect() = 0;
  /// Copies one sample's logits from the last step collected. Nothing may be in flight.
  virtual void read_logits(int sample, std::span<float> logits) = 0;

  /// Checks a PEFT folder, or throws `InputError`. Any thread may call it, while steps run.
  virtual AdapterHandle register_adapter(const std::string& folder) = 0;
  /// Starts to copy an adapter into a slot that is not loading and that no step in flight names.
  virtual void begin_load(AdapterHandle adapter, int slot) = 0;
  /// Never waits. This and `begin_load` throw `InputError` if the copy failed, which empties the slot.
  virtual bool is_loaded(int slot) = 0;
  /// From any thread. No step in flight names the adapter, and a copy of it that has begun goes on.
  virtual void unregister(AdapterHandle adapter) = 0;

  // For benchmarks. Nothing may be in flight.

  /// Compiles later steps with these schedule options. Weights and KV stay.
  virtual void set_schedule(const std::string& schedule) = 0;
  /// The weights and KV that a decode step over these contexts must read, without adapters or padding.
  [[nodiscard]] virtual int64_t bytes_per_step(std::span<const int> contexts) const = 0;
  /// Times a plain read of that many bytes of device memory.
  virtual double read_roof_ms(int64_t bytes) = 0;
};

struct ModelSource;

/// Loads the weights onto the device that `options` names.
std::unique_ptr<Runner> make_runner(const ModelSource& model, const EngineOptions& options);

}  // namespace vdcores
