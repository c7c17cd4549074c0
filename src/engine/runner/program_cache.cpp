#include "engine/runner/program_cache.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/parallel.h"
#include "ops/linear/linear.h"

namespace vdcores {

int row_bucket(int rows, bool is_gpu) {
  constexpr int kWidestTile = 256;
  if (!is_gpu) return rows <= kNarrowRows ? rows : round_up(rows, 4);
  return rows <= kWidestTile ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)))
                             : round_up(rows, kWidestTile);
}

LoadedProgram ProgramCache::load(const ProgramKey& key) const {
  StepProgram step = compile_step(facts_, key);
  return {backend_.load(VerifiedProgram(std::move(step.program)), bindings_), std::move(step.format)};
}

const LoadedProgram& ProgramCache::get(const ProgramKey& key) {
  const auto found = programs_.find(key);
  return found != programs_.end() ? found->second : programs_.emplace(key, load(key)).first->second;
}

void ProgramCache::load_all(int max_rows, int max_samples) {
  std::vector<ProgramKey> keys;
  const bool is_gpu = backend_.is_gpu();
  const int most_rows = row_bucket(greater(max_rows, kNarrowRows + 1), is_gpu);
  for (int rows = 1; rows <= most_rows; rows = row_bucket(rows + 1, is_gpu)) {
    const bool is_sampled = rows <= row_bucket(max_samples, is_gpu);
    if (is_sampled) keys.push_back({Stage::kHead, {rows}});
    for (const bool splits : {false, true}) {
      if (rows <= kNarrowRows && is_sampled)
        keys.push_back({Stage::kWhole, {rows, AttentionMode::kDecode, splits}});
      if (rows > kNarrowRows && (!splits || rows <= kMostSplitRows))
        keys.push_back({Stage::kLayers, {rows, AttentionMode::kCausal, splits}});
    }
  }
  std::ranges::reverse(keys);  // the slowest first
  std::vector<LoadedProgram> loaded(keys.size());
  parallel_for(keys.size(), [&](size_t index) { loaded[index] = load(keys[index]); });
  for (size_t index = 0; index < keys.size(); ++index) {
    backend_.reserve_arena(*loaded[index].executable);
    programs_[keys[index]] = std::move(loaded[index]);
  }
}

void ProgramCache::set_schedule(const Schedule& schedule) {
  schedule.narrowed(facts_.machine);  // refuses what the machine cannot do
  facts_.schedule = schedule;
  programs_.clear();
}

}  // namespace vdcores
