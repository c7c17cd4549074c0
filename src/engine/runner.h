// The boundary between batching and the device. Above it are requests and page numbers; below it are
// programs, step tables and sampling.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/sequence_state.h"
#include "vdcores/engine.h"

namespace vdcores {

inline constexpr int kMaxStepsInFlight = 2;
/// Beyond so many rows, one more costs about what it gives.
inline constexpr int kMostVerifiedRows = 64;
inline constexpr int kNone = -1;

/// Page 0 takes the KV of padding rows, and is never given to a sequence.
using PageId = int32_t;
/// Never reused by one runner.
using AdapterHandle = int64_t;

constexpr int pages_for(int tokens) { return (tokens + kPageTokens - 1) / kPageTokens; }

/// The first page that the token at `position` reads. A window of 0 is none.
constexpr int first_page_in_window(int window, int position) {
  return window == 0 ? 0 : std::max(0, position + 1 - window) / kPageTokens;
}

/// The most pages that one token reads.
constexpr int pages_in_window(int window) { return pages_for(window - 1) + 1; }

/// Estimates of what a step takes, in reads of the model's weights.
struct StepCosts {
  std::vector<float> of_rows;    ///< By their number, without attention.
  float of_position = 0;         ///< That a sequence attends to.
  float of_position_again = 0;   ///< That a draft's row does.
  std::vector<float> of_drafts;  ///< Of making and accepting them, by the length of the longest.
  float of_preparing = 0;        ///< Of what follows a step without drafts, if the next is to have some.
  float of_feeding = 0;          ///< Of a pass that only keeps a draft network's KV. 0 without one.
  float of_fed_row = 0;          ///< What each row adds to that.
};

/// What a step took by the clock, in seconds. Zeros if it was not timed.
struct StepTime {
  float whole = 0;
  float of_model = 0;  ///< Its own programs and the sampler, without drafting and accepting.
};

struct RunnerLimits {
  int pages = 0;          ///< Of the layers without a window, page 0 included.
  int max_rows = 0;       ///< Tokens in a step.
  int max_sequences = 0;  ///< Sequences in a step, and samples in a step without drafts.
  int max_model_len = 0;
  int adapter_slots = 0;
  int max_lora_rank = 0;
  std::string device;
  std::string weight_format;
  /// Tokens in a step that up to half a tile of sequences wait on for their next token. It bounds that wait.
  int max_rows_while_decoding = 1024;
  /// A step of more rows than this takes as long as one of the next multiple.
  int tile_rows = 1;
  /// For a pool whose memory is committed on first use: with this many idle pages in the prefix cache,
  /// one of them is reused before the pool grows.
  int max_idle_pages = std::numeric_limits<int>::max();

  std::vector<WindowPool> windows;
  bool keeps_every_position = true;  ///< If not, `pages` take no memory and only name prefixes.
  bool has_blocks = false;           ///< Each slot has state of a fixed size.
  int block_copies = 0;              ///< Room for so many copies of a slot's blocks, numbered from 1.

  int max_verified_rows = 0;     ///< In a step with drafts, and its samples. 0 without speculation.
  bool runs_beside_host = true;  ///< If not, nothing is gained by queueing a step early.
  StepCosts costs;               ///< Of steps up to that size.

  [[nodiscard]] int max_samples() const { return std::max(max_sequences, max_verified_rows); }
};

/// One sequence's part of a step.
struct StepSequence {
  std::span<const Token> tokens;  ///< The new tokens. Empty when `previous_sample` is set.
  int previous_sample = kNone;    ///< The sample of the step submitted just before that is the one new token.
  int position = 0;               ///< Of the first new token.
  /// Its drafts in the step before, if that is in flight. Each that is accepted adds one to
  /// `previous_sample`, `position` and `draw`, on the device.
  int unsettled = 0;
  std::span<const PageId> pages;  ///< Exactly those of positions [0, end()).
  int adapter_slot = kNone;
  int sampled_rows = 0;  ///< How many of the last rows are sampled. Samples are numbered in step order.

  /// For each window, the pages from the first that `position` reads to the last of `pages`.
  std::vector<std::span<const PageId>> window_pages;
  /// The slot's blocks are zeroed at position 0. Otherwise they go on from the step before, or from a copy.
  PageId copy_to_restore = kNone;
  PageId copy_to_save = kNone;  ///< After the step.

  // The rest, but for `slot`, matters only when a row is sampled.
  /// The first sampled rows draw nothing, but score these tokens. The others follow them.
  std::span<const Token> scored_tokens;
  const SamplingParams* sampling = nullptr;  ///< Checked. `top_k` is 0 or below the vocabulary's size.
  uint64_t seed = 0;
  int draw = 0;  ///< With `seed`, fixes the random numbers. It counts the tokens before the first draw.
  bool masked = false;

  /// Names the blocks and the penalty state, and is below `max_sequences`. When `slot_is_new`, the runner
  /// rebuilds the state from `history`, which is then complete. The runner adds each token that stands.
  int slot = 0;
  bool slot_is_new = false;
  std::span<const Token> history;  ///< The prompt, then the generated tokens that the host has seen.
  int prompt_tokens = 0;

  /// From `DraftMethod::place_of`. Each has a sampled row after that of the one new token. The rows of those
  /// that are not accepted leave no trace once the next step starts at the first of them.
  std::span<const Token> drafts;
  Token next_token = 0;  ///< The one after `tokens`, if their last row draws none.
  int unseen = 0;        ///< The last positions before `position`, which a draft model has yet to run.

  [[nodiscard]] int rows() const {
    return static_cast<int>((previous_sample == kNone ? tokens.size() : 1) + drafts.size());
  }
  /// The position after its last row, at most.
  [[nodiscard]] int end() const { return position + unsettled + rows(); }
  [[nodiscard]] int draws() const { return sampled_rows - static_cast<int>(scored_tokens.size()); }
};

/// One with drafts has only sequences of one token and their drafts.
struct Step {
  std::vector<StepSequence> sequences;
  /// `submit_draws` follows. It must for masks and unsettled sequences, and if a step that `prepares_drafts`
  /// takes a `previous_sample`.
  bool draws_later = false;
  bool keeps_logits = false;        ///< `read_logits` follows.
  bool prepares_drafts = false;     ///< The next step may have drafts. Every row of this one draws.
  bool defers_draft_model = false;  ///< Its rows stay `unseen`, until a later step runs many at once.
  bool rests_network = false;       ///< The draft network leaves out its rows for good.
  int forced_accepts = kNone;       ///< For benchmarks: so many of each sequence's drafts count as right.

  [[nodiscard]] int longest_draft() const {
    size_t longest = 0;
    for (const StepSequence& sequence : sequences) longest = std::max(longest, sequence.drafts.size());
    return static_cast<int>(longest);
  }
};

struct Sample {
  Token token = 0;
  float logprob = 0;
  std::array<TokenLogprob, kMaxTopLogprobs> top;  ///< As many as were asked for, likeliest first.
  int rank = 0;                                   ///< Of a scored token.
  /// In the first of a sequence that has drafts: how many equal the token drawn before them, from the first
  /// on.
  int accepted = 0;
  int matched = 0;  ///< In the same, if drafts were looked up after the step: the length of their match.
};

constexpr int mask_words(int vocab_size) { return (vocab_size + 31) / 32; }

class DraftMethod;

struct ExpertUse {
  double distinct = 0;  // experts that a layer's rows chose
  double uniform = 0;   // as many as they would have chosen at random
  int64_t bytes = 0;    // of the chosen ones, in all layers
};

/// Runs steps in the order submitted. One thread at a time calls it, except where noted.
///
/// Any method may throw `DeviceError`. Unless it is `is_loaded`, every step in flight is then lost, and the
/// runner is clean again. Adapters keep their slots. `submit`, `submit_draws` and `collect` throw nothing
/// else, whatever the cause.
class Runner {
 public:
  /// Waits for the steps in flight.
  virtual ~Runner() = default;

  [[nodiscard]] virtual const RunnerLimits& limits() const = 0;
  /// Null without speculation.
  [[nodiscard]] virtual DraftMethod* draft_method() const = 0;

  /// Queues a step and copies what it needs. At most `kMaxStepsInFlight` are uncollected.
  virtual void submit(const Step& step) = 0;
  /// Lets the newest step sample, once the one before it has been collected and while its own layers run.
  /// `step` is the same again, but settled: no sequence has a `previous_sample`. `masks` has
  /// `mask_words(vocab)` words for each draw of a masked sequence, in step order.
  virtual void submit_draws(const Step& step, std::span<const uint32_t> masks) = 0;
  /// Waits for the oldest step. Its samples stay valid until the next `submit` or `collect`.
  virtual std::span<const Sample> collect() = 0;
  /// Of the last step collected.
  [[nodiscard]] virtual StepTime step_time() const = 0;
  /// Copies one sample's logits from the last step collected. Nothing may be in flight.
  virtual void read_logits(int sample, std::span<float> logits) = 0;

  /// Checks a PEFT folder, or throws `InputError`. Any thread may call it, while steps run.
  virtual AdapterHandle register_adapter(const std::string& folder) = 0;
  /// Starts to copy an adapter into a slot that is not loading and that no step in flight names.
  virtual void begin_load(AdapterHandle adapter, int slot) = 0;
  /// Never waits. This and `begin_load` throw if the copy failed, which empties the slot: `DeviceError` if
  /// the device was the cause, and otherwise `InputError`.
  virtual bool is_loaded(int slot) = 0;
  /// From any thread. No step in flight names the adapter, and a copy of it that has begun goes on.
  virtual void unregister(AdapterHandle adapter) = 0;

  // For benchmarks. Nothing may be in flight.

  /// Compiles later steps with these schedule options. Weights and KV stay.
  virtual void set_schedule(const std::string& schedule) = 0;
  /// The weights and KV that a decode step over these contexts must read, without experts, adapters or
  /// padding.
  [[nodiscard]] virtual int64_t bytes_per_step(std::span<const int> contexts) const = 0;
  /// Averages over the steps since the last call, which had `rows` rows each. Nothing for a model without
  /// experts.
  virtual std::optional<ExpertUse> take_expert_use(int /*rows*/) { return {}; }
  /// Leaves the steps submitted so far out of that, even those that have not ended.
  virtual void forget_expert_use() {}
  /// The weights that a draft network reads for a round with so many drafts.
  [[nodiscard]] virtual int64_t bytes_per_draft(int /*drafts*/) const { return 0; }
  /// Times a plain read of that many bytes of device memory.
  virtual double read_roof_ms(int64_t bytes) = 0;
};

struct ModelSource;

/// Loads the weights onto the device that `options` names.
std::unique_ptr<Runner> make_runner(const ModelSource& model, const EngineOptions& options);

}  // namespace vdcores
