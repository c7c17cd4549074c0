#include "engine/runner/sizing.h"

#include <algorithm>
#include <map>

#include "base/require.h"
#include "engine/runner/program_cache.h"
#include "runtime/cpu/processors.h"

namespace vdcores {
namespace {

int or_default(int chosen, int fallback) { return chosen > 0 ? chosen : fallback; }

constexpr int64_t kMostPages = INT32_MAX / kPageTokens / 2;

int64_t asked_pages(const EngineOptions& options) {
  return std::min(ceil_div<int64_t>(options.kv_cache_tokens, kPageTokens), kMostPages);
}

/// What the sequences hold when all are as long as they may be.
int64_t usable_pages(const RunnerLimits& limits) {
  return std::min(kMostPages,
                  limits.max_sequences * (ceil_div<int64_t>(limits.max_model_len, kPageTokens) + 1));
}

/// The experts that one token passes in a layer; none in a dense model.
struct ChosenExperts {
  explicit ChosenExperts(const ModelConfig& config)
      : count(config.integer("num_experts_per_tok", config.integer("top_k_experts", 0))),
        inner(config.integer("moe_intermediate_size", config.inner)) {}

  int64_t count, inner;
};

/// A generous bound on what is allocated after the pool: programs, their arena, and logits.
int64_t working_bytes(const ModelConfig& config, const RunnerLimits& limits) {
  const ChosenExperts experts(config);
  const int64_t row_bytes =
      16 * (int64_t{config.inner} + 4 * config.hidden + experts.count * (experts.inner + config.hidden));
  const int64_t sample_bytes = 16 * int64_t{config.vocab};
  const int64_t layer_bytes = 24 << 20;
  return limits.max_rows * row_bytes + limits.max_sequences * sample_bytes + config.layers * layer_bytes;
}

/// What a model's state takes.
struct StateBytes {
  StateBytes(const SequenceStates& states, int max_model_len) {
    for (const SequenceState& state : states) {
      const int64_t bytes = state.layout(1).bytes();
      if (state.kind == SequenceState::Kind::kBlock) {
        block += bytes;
      } else if (state.window == 0 || state.window >= max_model_len) {
        whole_page += bytes;
      } else {
        window_pages[state.window] += bytes;
        window_page += bytes;
      }
    }
  }

  int64_t block = 0;
  int64_t whole_page = 0;   // in all the states that keep every position
  int64_t window_page = 0;  // in all the others
  std::map<int, int64_t> window_pages;
};

/// The memory that the state may take.
int64_t room_for_state(const ModelConfig& config, const EngineOptions& options, const Backend& backend,
                       const RunnerLimits& limits) {
  const int64_t total = backend.total_bytes(), free = backend.free_bytes();
  // A CPU's pool takes memory only as it fills, and the machine has other work too.
  if (!backend.is_gpu()) return total / 4;
  const auto share = static_cast<int64_t>(static_cast<double>(total) * options.gpu_memory_utilization);
  return std::min(free, share - (total - free)) - working_bytes(config, limits);
}

/// Blocks get half the room, or all that the pages cannot use, unless an option asks for more sequences.
/// Returns what they take.
int64_t choose_blocks(const StateBytes& bytes, int64_t room, const EngineOptions& options,
                      RunnerLimits& limits) {
  constexpr int64_t kUsualCopies = 32;
  limits.has_blocks = bytes.block > 0;
  if (!limits.has_blocks) return 0;
  const int64_t pages = options.kv_cache_tokens > 0 ? asked_pages(options) : usable_pages(limits);
  const int64_t for_pages = std::min(room / 2, (pages + 1) * (bytes.whole_page + bytes.window_page));
  const int64_t affordable = (room - for_pages) / bytes.block - 1;  // block 0 is the runner's
  if (options.max_num_seqs == 0)
    limits.max_sequences = static_cast<int>(std::clamp<int64_t>(affordable * 3 / 4, 1, limits.max_sequences));
  if (options.enable_prefix_caching) {
    // Without a copy no prefix is ever reused, so copies may take a quarter of what the sequences leave.
    const int64_t left = room / bytes.block - 1 - limits.max_sequences;
    const int64_t copies = std::max(affordable - limits.max_sequences, std::min(left / 4, kUsualCopies));
    limits.block_copies = static_cast<int>(
        std::clamp<int64_t>(copies, 0, std::max<int64_t>(kUsualCopies, limits.max_sequences)));
  }
  return (1 + limits.max_sequences + limits.block_copies) * bytes.block;
}

/// Twice what the running sequences and the steps in flight can hold, so that prefixes stay cached too.
int64_t pages_worth_having(int window, const RunnerLimits& limits) {
  return 2 * (int64_t{limits.max_sequences} * (pages_in_window(window) + 1) +
              int64_t{kMaxStepsInFlight} * pages_for(limits.max_rows));
}

/// The pages of each window, before `pages_worth_having` cuts them. Short sequences need as many of them as
/// of the others, but those others first get one longest sequence, or else half the room.
int64_t window_pages_in(int64_t room, const StateBytes& bytes, const RunnerLimits& limits) {
  if (bytes.window_page == 0) return 0;
  const int64_t set_aside =
      std::min(room / 2, ceil_div<int64_t>(limits.max_model_len, kPageTokens) * bytes.whole_page);
  return std::min(room / (bytes.whole_page + bytes.window_page), (room - set_aside) / bytes.window_page);
}

}  // namespace

int choose_threads(const ModelConfig& config, const EngineOptions& options) {
  const ChosenExperts experts(config);
  const int64_t inner = std::max<int64_t>(config.inner, experts.count * experts.inner);
  const int64_t layer_rows = 3 * inner + 2 * (config.heads + config.kv_heads) * config.head_dim;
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
  // With experts a further step costs more than padding, since even a few rows choose most of them.
  if (is_gpu && ChosenExperts(config).count == 0) limits.tile_rows = kWidestTile;
  return limits;
}

int64_t room_for_weights(const ModelConfig& config, const EngineOptions& options, const Backend& backend,
                         const RunnerLimits& limits) {
  if (!backend.is_gpu() || asked_pages(options) > 0) return backend.free_bytes();
  return std::max<int64_t>(0, room_for_state(config, options, backend, limits));
}

void choose_pool_sizes(const ModelConfig& config, const SequenceStates& states, const EngineOptions& options,
                       const Backend& backend, RunnerLimits& limits) {
  constexpr int64_t kMostIdleBytes = 512 << 20;
  const StateBytes bytes(states, limits.max_model_len);
  const int64_t free = backend.free_bytes();
  int64_t room = room_for_state(config, options, backend, limits);
  const int64_t block_bytes = choose_blocks(bytes, room, options, limits);
  const int64_t asked = asked_pages(options), usable = usable_pages(limits);
  const int64_t for_blocks = std::max<int64_t>(0, asked > 0 ? free : std::min(free, room));
  if (block_bytes > for_blocks)
    refuse(
        "too little memory: the state of max_num_seqs={} sequences takes {} MiB, and {} has {} MiB for it, "
        "which is enough for {}",
        limits.max_sequences, block_bytes >> 20, backend.description(), for_blocks >> 20,
        std::max<int64_t>(0, for_blocks / bytes.block - 1));
  room -= block_bytes;

  const auto counted = [&](int64_t pages) {
    require(pages > 0,
            "too little memory: the weights and other programs leave {} MiB of {}, and at "
            "gpu_memory_utilization={} none of that is left for the KV cache",
            free >> 20, backend.description(), options.gpu_memory_utilization);
    return static_cast<int>(pages) + 1;  // page 0 is the runner's
  };

  limits.keeps_every_position = bytes.whole_page > 0;
  const int64_t most = asked > 0 ? asked : std::min(usable, window_pages_in(room, bytes, limits));
  int64_t taken = 0;
  for (const auto& [window, page_bytes] : bytes.window_pages) {
    const int64_t pages =
        limits.keeps_every_position ? std::min(most, pages_worth_having(window, limits)) : most;
    limits.windows.push_back({window, counted(pages)});
    taken += pages * page_bytes;
  }
  if (!limits.keeps_every_position) {
    limits.pages = counted(usable);
  } else {
    limits.pages = counted(asked > 0 ? asked : std::min(usable, (room - taken) / bytes.whole_page));
    taken += limits.pages * bytes.whole_page;
  }

  require(asked == 0 || taken + block_bytes <= free,
          "too little memory: kv_cache_tokens={} takes {} MiB, and {} has {} MiB", options.kv_cache_tokens,
          (taken + block_bytes) >> 20, backend.description(), free >> 20);
  if (const int64_t page_bytes = bytes.whole_page + bytes.window_page;
      asked == 0 && !backend.is_gpu() && page_bytes > 0)
    limits.max_idle_pages = static_cast<int>(ceil_div(kMostIdleBytes, page_bytes));
}

}  // namespace vdcores
