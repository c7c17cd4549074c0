// Generates tokens from a language model, for many requests at once. See docs/engine.md.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "vdcores/error.h"

namespace vdcores {

using Token = int32_t;
using RequestId = uint64_t;

inline constexpr int kMaxNumSeqs = 256;
inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kMaxLogitBiases = 300;
inline constexpr int kMaxLoraRank = 256;
inline constexpr int kMaxCacheSaltBytes = 1024;
inline constexpr int kMaxBadWordTokens = 16384;  ///< In all of a request's bad words of several tokens.
inline constexpr int kMaxSpeculativeTokens = 15;

/// Has each step verify drafted tokens too, which changes no reply. See docs/speculation.md.
struct SpeculativeConfig {
  /// "ngram", "draft_model", "eagle3", "mtp", "dflash" or "none". By default, the one that `model` is for,
  /// and "ngram" without a model.
  std::string method;
  std::string model;               ///< The draft's folder, or a shape.
  int num_speculative_tokens = 0;  ///< The most that are drafted for a sequence at once.
  int prompt_lookup_min = 0;       ///< The tokens that "ngram" must match at least,
  int prompt_lookup_max = 0;       ///< and those that it compares at most.

  bool operator==(const SpeculativeConfig&) const = default;
};

/// A number left at 0 takes a default that suits the model and the device.
struct EngineOptions {
  std::string device = "auto";  ///< "auto", "cpu", "cuda" or "cuda:N".
  /// How weights are held: "auto", "none", "packed12" or "fp8"; for a shape also "int4", "mxfp4" or "nvfp4".
  /// A quantized checkpoint keeps its own format, which may be named as in vLLM.
  std::string quantization = "auto";
  std::string kv_cache_dtype = "auto";  ///< "auto", which is "bfloat16", or "fp8".
  int max_model_len = 0;                ///< Tokens in one sequence, prompt and reply together.
  int max_num_seqs = 0;                 ///< Sequences that run at once.
  int max_num_batched_tokens = 0;       ///< Tokens in one step.
  int64_t kv_cache_tokens = 0;          ///< The size of the KV pool.
  double gpu_memory_utilization = 0.9;
  bool enable_prefix_caching = true;
  int threads = 0;    ///< Of the CPU back end.
  int max_loras = 0;  ///< Adapters on the device at once. Others wait in their files.
  int max_lora_rank = 0;
  bool enable_lora = false;     ///< Compiles adapters' kernels at the start, and not with the first adapter.
  int tokenizer_size = 0;       ///< Ids at or above it are never drawn.
  std::string schedule;         ///< Options of the compiler's schedule.
  double device_timeout_s = 0;  ///< The deadline of one wait on the device.
  bool poison_buffers = false;  ///< Fills buffers with NaN, so that a missed dependency shows.
  bool deterministic = false;   ///< A request gives the same bits alone and in any batch.
  SpeculativeConfig speculative_config;
  std::function<void(int64_t bytes_done, int64_t bytes_total)> on_progress;  ///< While weights load.
  std::function<void(const std::string&)> on_notice;  ///< What the user should be told, a line at a time.
  std::function<void(int kernels_done, int kernels_total)> on_compile;  ///< For those that the cache lacks.
};

struct SamplingParams {
  std::optional<int> max_tokens;  ///< Unset: until the context is full. 0: the prompt is only scored.
  float temperature = 1;          ///< 0 is greedy.
  int top_k = 0;                  ///< 0 or -1 keeps every token.
  float top_p = 1;                ///< 0 is greedy.
  float min_p = 0;
  std::optional<uint64_t> seed;
  float repetition_penalty = 1;  ///< Counts the prompt and the reply.
  float presence_penalty = 0;    ///< Counts the reply, as does `frequency_penalty`.
  float frequency_penalty = 0;
  std::map<Token, float> logit_bias;
  int top_logprobs = 0;
  std::vector<Token> stop_token_ids;
  bool ignore_eos = false;
  int min_tokens = 0;  ///< So many are drawn before an end token or one of `stop_token_ids` may be.
  std::optional<std::vector<Token>> allowed_token_ids;  ///< No other token is drawn.
  /// The last token of a word is not drawn when the reply ends with the word's other tokens.
  std::vector<std::vector<Token>> bad_words;
  std::vector<std::vector<Token>> bad_words_ids;  ///< The same, but a word may begin in the prompt.
  std::vector<Token> begin_suppress_tokens;       ///< The reply does not begin with one of these.
  std::optional<int>
      prompt_logprobs;  ///< Scores the prompt, with so many of the likeliest tokens at each place.
};

/// Chooses the tokens that may come next: token t is bit t % 32 of `allowed[t / 32]`, and every bit
/// starts clear. `generated` holds the request's tokens since the last call. It is called from
/// `Engine::step` while the layers run. If it throws or allows nothing, its request alone fails.
using TokenMask = std::function<void(std::span<const Token> generated, std::span<uint32_t> allowed)>;

struct Request {
  std::vector<Token> prompt_token_ids;
  SamplingParams sampling;
  std::string adapter;  ///< A name given to `Engine::load_adapter`, or empty for the base model.
  TokenMask token_mask;
  std::string cache_salt;  ///< Requests share KV only if their salts are equal.
  int priority = 0;        ///< The lowest starts first, but no request waits for ever.
};

/// Under the model's own distribution, before temperature, penalties, bias and mask.
struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
};

/// How likely a token of the prompt was, given those before it.
struct PromptLogprob {
  float logprob = 0;
  int rank = 0;                            ///< 1 if no token was likelier.
  std::vector<TokenLogprob> top_logprobs;  ///< The likeliest first.
};

enum class FinishReason : uint8_t { kStop, kLength, kCancelled, kError };

/// One token of a request, or its end, or both. A request's last output has a `finish_reason`.
struct Output {
  RequestId request_id = 0;
  std::optional<Token> token;  ///< Unset when the request was cancelled, failed or asked for none.
  float logprob = 0;
  std::vector<TokenLogprob> top_logprobs;  ///< The likeliest first.
  std::optional<FinishReason> finish_reason;
  std::string error;
  bool device_fault = false;  ///< The error is the device's, and not that of the request or its adapter.
  int cached_tokens = 0;      ///< Prompt tokens whose KV was reused.
  /// In the first output of a request that asked: one for each token of the prompt but the first.
  std::vector<PromptLogprob> prompt_logprobs;
  int drafted_tokens = 0;   ///< For the request so far.
  int accepted_tokens = 0;  ///< Those of them that were right.
};

struct ModelInfo {
  int vocab_size = 0;
  int max_model_len = 0;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  int64_t kv_cache_tokens = 0;
  int max_loras = 0;
  int max_lora_rank = 0;
  std::vector<Token> eos_token_ids;
  std::string device;         ///< In words, such as "cuda:0 (NVIDIA H100)".
  std::string weight_format;  ///< That of most of the weights, such as "bf16" or "packed12".
};

struct EngineStats {
  int running = 0;
  int waiting = 0;
  int pages_used = 0;
  int pages_free = 0;  ///< Includes pages that only the prefix cache holds.
  int pages_total = 0;
  int64_t preemptions = 0;
  int64_t device_faults = 0;
  bool healthy = true;  ///< False from a device fault until a step succeeds.
};

class EngineCore;

/// Every method may be called from any thread. `step` and `logits` take turns, and no other method
/// waits for them.
class Engine {
 public:
  /// `model` is a Hugging Face folder, or the name of a shape to fill with random weights.
  explicit Engine(const std::string& model, const EngineOptions& options = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  /// Queues a request, or throws `InputError` with the reason that it can never run.
  RequestId add(Request request);
  /// The next step ends the request. An id that has ended already is ignored.
  void cancel(RequestId id);
  /// A paused request gives back its pages and waits, as for a reader that is slow. It then goes on with
  /// the same reply. Tokens that are on their way still come out. An id that has ended is ignored.
  void set_paused(RequestId id, bool paused);
  /// Waits for one step of the batch, and leaves the next one running. With speculation, a request may have
  /// several outputs, in order. A device fault is not thrown: it ends the running requests with an error.
  std::vector<Output> step();
  /// True until every request has ended or paused, and given back what it held. Call `step` while it is.
  [[nodiscard]] bool has_work() const;

  /// Checks the PEFT adapter in `folder` and names it. It moves to the device when a request needs it.
  void load_adapter(const std::string& name, const std::string& folder);
  /// Frees the name. Requests that were added with the adapter still finish with it.
  void unload_adapter(const std::string& name);
  [[nodiscard]] std::vector<std::string> adapters() const;

  /// Teacher forcing: for each sequence, its logits at every position, as [length][vocab_size]. The
  /// sequences run together, at most `rows_per_step` tokens of each in a step. `adapters` is empty or
  /// has a name for each sequence. No request may be running.
  std::vector<std::vector<float>> logits(const std::vector<std::vector<Token>>& sequences, int rows_per_step,
                                         const std::vector<std::string>& adapters = {});

  [[nodiscard]] const ModelInfo& info() const;
  [[nodiscard]] EngineStats stats() const;

 private:
  friend class EngineCore;
  explicit Engine(std::unique_ptr<EngineCore> core);

  std::unique_ptr<EngineCore> core_;
};

}  // namespace vdcores
