#include "engine/runner/sizing.h"

#include <algorithm>

#include "base/require.h"
#include "runtime/cpu/processors.h"

namespace vdcores {
namespace {

int or_default(int chosen, int fallback) { return chosen > 0 ? chosen : fallback; }

/// A generous bound on what is allocated after the pool: programs, their arena, and logits.
int64_t working_bytes(const ModelConfig& config, const RunnerLimits& limits) {
  const int64_t row_bytes = 16 * (int64_t{config.inner} + 4 * config.hidden);
  const int64_t sample_bytes = 16 * int64_t{config.vocab};
  const int64_t layer_bytes = 24 << 20;
  return limits.max_rows * row_bytes + limits.max_sequences * sample_bytes + config.layers * layer_bytes;
}

}  // namespace

int64_t kv_bytes_per_token(const ModelConfig& config) {
  return int64_t{2} * config.layers * config.kv_heads * config.head_dim * int{sizeof(bf16)};
}

int choose_threads(const ModelConfig& config, const EngineOptions& options) {
  const int64_t layer_rows =
      3 * int64_t{config.inner} + 2 * (config.heads + config.kv_heads) * config.head_dim;
  return or_default(options.threads,
                    cpu::default_threads_for(layer_rows * config.hidden * int{sizeof(bf16)}));
}

RunnerLimits choose_step_limits(const ModelConfig& config, const EngineOptions& options, bool is_gpu) {
  require(options.max_model_len <= config.max_positions,
          "max_model_len is {}, but the model has only {} positions", options.max_model_len,
          config.max_positions);
  RunnerLimits limits;
  limits.max_model_len = or_default(options.max_model_len, config.max_positions);
  limits.max_sequences = or_default(options.max_num_seqs, is_gpu ? kMaxNumSeqs : 32);
  limits.max_rows = or_default(options.max_num_batched_tokens, is_gpu ? 2048 : 256);
  limits.max_sequences = std::min(limits.max_sequences, limits.max_rows);
  if (!is_gpu) limits.max_rows_while_decoding = std::max(64, 2 * limits.max_sequences);
  return limits;
}

void choose_pool_size(const ModelConfig& config, const EngineOptions& options, const Backend& backend,
                      RunnerLimits& limits) {
  const int64_t page_bytes = kv_bytes_per_token(config) * kPageTokens;
  const int64_t total = backend.total_bytes(), free = backend.free_bytes();
  int64_t pages = ceil_div<int64_t>(options.kv_cache_tokens, kPageTokens);
  if (pages > 0) {
    require(pages < free / page_bytes,
            "too little memory: kv_cache_tokens={} takes {} MiB, and {} has {} MiB", options.kv_cache_tokens,
            pages / 1024 * page_bytes >> 10, backend.description(), free >> 20);
  } else {
    // A CPU's pool takes memory only as it fills, and the machine has other work too.
    const int64_t allowed =
        std::min(free, static_cast<int64_t>(static_cast<double>(total) * options.gpu_memory_utilization) -
                           (total - free));
    const int64_t room = backend.is_gpu() ? allowed - working_bytes(config, limits) : total / 4;
    pages = std::min(room / page_bytes,
                     int64_t{limits.max_sequences} * (ceil_div(limits.max_model_len, kPageTokens) + 1));
    require(pages > 0,
            "too little memory: the weights and other programs leave {} MiB of {}, and at "
            "gpu_memory_utilization={} none "
            "of that is left for the KV cache",
            free >> 20, backend.description(), options.gpu_memory_utilization);
    constexpr int64_t kMostIdleBytes = 512 << 20;
    if (!backend.is_gpu()) limits.max_idle_pages = static_cast<int>(ceil_div(kMostIdleBytes, page_bytes));
  }
  constexpr int64_t kMostPages = INT32_MAX / kPageTokens / 2;
  limits.pages = static_cast<int>(std::min(pages, kMostPages)) + 1;  // page 0 is the runner's
}

}  // namespace vdcores
