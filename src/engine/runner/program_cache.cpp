#include "engine/runner/program_cache.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/heap.h"
#include "base/parallel.h"
#include "models/draft_network.h"
#include "ops/linear/linear.h"

namespace vdcores {

int row_bucket(int rows, bool is_gpu) {
  if (!is_gpu) return rows <= kNarrowRows ? rows : round_up(rows, 4);
  return rows <= kWidestTile ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)))
                             : round_up(rows, kWidestTile);
}

int most_decode_rows(const Machine& machine, const Schedule& schedule) {
  // The most that was measured, on sm_90. Elsewhere those kernels spill.
  const int usual = machine.architecture == 90 ? kWidestTile : narrow_rows(machine, schedule);
  const auto rows = static_cast<unsigned>(schedule.decode_rows > 0 ? schedule.decode_rows : usual);
  return static_cast<int>(std::bit_floor(rows));
}

AttentionMode prompt_mode(const Schedule& schedule) {
  return schedule.deterministic ? AttentionMode::kOrdered : AttentionMode::kCausal;
}

// Each size is another kernel to compile, so a GPU has few. A usual chain has four rows.
ProgramKey draft_key(const ProgramFacts& facts, int graph, int rows, bool is_gpu) {
  using enum DraftRole;
  const DraftRole role = facts.draft->graphs()[graph].role;
  const int fewest = !is_gpu || role == kDraftsFromOneRow ? 1 : role == kDrafts ? 4 : kNarrowRows;
  const int bucket = row_bucket(std::max(rows, std::min(fewest, facts.tensors.logits.rows)), is_gpu);
  const AttentionMode mode = role == kDraftsFromOneRow                ? AttentionMode::kDecode
                             : role == kDrafts                        ? AttentionMode::kVerify
                             : role == kFeeds && bucket > kNarrowRows ? AttentionMode::kCausal
                                                                      : AttentionMode::kTokens;
  return {Stage::kDraft, {bucket, mode}, graph};
}

std::vector<ProgramKey> gpu_program_keys(const ProgramFacts& facts, int max_rows, int max_samples) {
  std::vector<ProgramKey> keys;
  const int most_rows = row_bucket(greater(max_rows, kNarrowRows + 1), true);
  for (int rows = 1; rows <= most_rows; rows = row_bucket(rows + 1, true)) {
    const bool is_sampled = rows <= row_bucket(max_samples, true);
    const bool is_verified = facts.verified_rows > 0 && rows <= row_bucket(facts.verified_rows, true);
    for (int graph = 0; facts.draft && graph < std::ssize(facts.draft->graphs()); ++graph) {
      const DraftRole role = facts.draft->graphs()[graph].role;
      const bool is_needed =
          role == DraftRole::kFeeds ||
          (is_verified && (role != DraftRole::kDraftsFromOneRow || rows < facts.verified_rows));
      ProgramKey key = draft_key(facts, graph, rows, true);
      if (!is_needed || key.shape.rows != rows) continue;
      keys.push_back(key);
      key.shape.splits = rows <= kMostVerifiedRows && !facts.schedule.deterministic;
      if (key.shape.splits) keys.push_back(key);
    }
    if (is_sampled) keys.push_back({Stage::kHead, {rows}});
    for (const bool splits : {false, true}) {
      if (splits && facts.schedule.deterministic) continue;
      if (rows <= most_decode_rows(facts.machine, facts.schedule) && is_sampled)
        keys.push_back({Stage::kWhole, {rows, AttentionMode::kDecode, splits}});
      if (rows > 1 && rows <= most_decode_rows(facts.machine, facts.schedule) && is_verified)
        keys.push_back({Stage::kWhole, {rows, AttentionMode::kVerify, splits}});
      if (rows > kNarrowRows && (!splits || rows <= kMostSplitRows))
        keys.push_back({Stage::kLayers, {rows, prompt_mode(facts.schedule), splits}});
    }
  }
  std::ranges::reverse(keys);
  return keys;
}

std::vector<ProgramKey> with_adapters(const std::vector<ProgramKey>& plain, int rank,
                                      const Schedule& schedule) {
  std::vector<ProgramKey> keys;
  for (ProgramKey key : plain) {
    if (key.stage == Stage::kHead || key.stage == Stage::kDraft) continue;
    if (key.stage == Stage::kWhole && !decodes_with_adapters(schedule)) continue;
    for (const int depth : LoraPlan::depths_for(key.shape.rows, ceil_div(rank, lora::kRankTile))) {
      key.shape.lora_depth = depth;
      keys.push_back(key);
    }
  }
  return keys;
}

LoadedProgram ProgramCache::load(const ProgramKey& key) const {
  StepProgram step = compile_step(facts_, key);
  return {backend_.load(VerifiedProgram(std::move(step.program)), bindings_), std::move(step.format)};
}

const LoadedProgram& ProgramCache::get(const ProgramKey& key) {
  std::unique_lock lock(mutex_);
  if (const auto found = programs_.find(key); found != programs_.end()) return found->second;
  lock.unlock();
  LoadedProgram loaded = load(key);
  lock.lock();
  return programs_.try_emplace(key, std::move(loaded)).first->second;
}

void ProgramCache::load_missing(std::vector<ProgramKey> keys, const std::stop_token& stop) {
  constexpr size_t kMostAtOnce = 8;  // each takes some 100 MB of the host's memory
  const std::scoped_lock compiling(compiling_);
  std::erase_if(keys, [&](const ProgramKey& key) {
    const std::scoped_lock lock(mutex_);
    return programs_.contains(key);
  });
  const auto load_one = [&](size_t index) {
    if (!stop.stop_requested()) get(keys[index]);
  };
  parallel_for(keys.size(), load_one, {}, kMostAtOnce);
}

void ProgramCache::load_all(int max_rows, int max_samples, const std::stop_token& stop) {
  base_keys_ = gpu_program_keys(facts_, max_rows, max_samples);
  load_missing(base_keys_, stop);
  if (stop.stop_requested()) return;
  for (const ProgramKey& key : base_keys_) backend_.reserve_arena(*get(key).executable);
  give_back_freed_memory();
}

void ProgramCache::load_for_adapters(int rank) {
  load_missing(with_adapters(base_keys_, rank, facts_.schedule));
}

void ProgramCache::set_schedule(const Schedule& schedule) {
  schedule.narrowed(facts_.machine);  // refuses what the machine cannot do
  require(
      schedule.fusions == facts_.schedule.fusions,
      "schedule: the passes decide how weights are packed, so they cannot change once the model is loaded");
  const std::scoped_lock lock(compiling_, mutex_);
  facts_.schedule = schedule;
  programs_.clear();
}

}  // namespace vdcores
