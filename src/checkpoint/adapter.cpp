#include "checkpoint/adapter.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "base/require.h"
#include "checkpoint/json_value.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/text_names.h"

namespace vdcores {
namespace {

namespace fs = std::filesystem;
using lora::kRankTile;

constexpr int kUnitCols = kUnitBytes / sizeof(bf16);

const std::string kPeftPrefix = "base_model.model.";

std::string down_name(const std::string& module) { return kPeftPrefix + module + ".lora_A.weight"; }
std::string up_name(const std::string& module) { return kPeftPrefix + module + ".lora_B.weight"; }

std::vector<std::string> modules_of(const Projections& projections) {
  std::vector<std::string> modules;
  for (const auto& [name, projection] : projections)
    for (const WeightPart& part : projection.weight.parts) modules.push_back(part.name);
  return modules;
}

/// Without those of other senses, which no text passes through.
std::vector<std::string> text_tensors(const Checkpoint& weights) {
  std::vector<std::string> tensors = weights.names();
  std::erase_if(tensors, [](const std::string& name) {
    return name.starts_with(kPeftPrefix) && is_ignorable(std::string_view(name).substr(kPeftPrefix.size()));
  });
  return tensors;
}

/// The configuration's patterns mean the modules' names as `stored_tensor` has them, in a language_model.
std::map<std::string, LoraSetting> nested_settings(const fs::path& folder, std::vector<std::string> modules,
                                                   const std::string& stored_tensor) {
  const bool is_outside = stored_tensor.starts_with(kPeftPrefix + "language_model.");
  for (std::string& module : modules) module.insert(is_outside ? 0 : module.find('.') + 1, "language_model.");
  std::map<std::string, LoraSetting> settings;
  for (const auto& [module, setting] : read_lora_settings(folder, modules))
    settings[text_name(module)] = setting;
  return settings;
}

size_t index_in(const Layout& layout, int row, int col) { return layout.offset(row, col) / sizeof(bf16); }

}  // namespace

lora::PartMap Projection::part_map() const {
  const auto begin_of = [&](int part) {
    int rows = 0;
    for (int before = 0; before < lesser(part, parts()); ++before) rows += weight.parts[before].rows;
    return rows / weight.runs;
  };
  return {begin_of(parts()), begin_of(1), begin_of(2)};
}

Layout Projection::down_layout(int tiles) const {
  return {DType::kBf16, tiles * parts() * kRankTile, weight.cols, kRankTile};
}

Layout Projection::up_layout(int tiles) const {
  return {DType::kBf16, tiles * kRankTile, weight.rows(), kRankTile};
}

Adapter::Adapter(const fs::path& folder, const Projections& projections)
    : folder_(folder),
      settings_(read_lora_settings(folder, modules_of(projections))),
      weights_(folder, "adapter_model") {
  const std::vector<std::string> tensors = text_tensors(weights_);
  require(!tensors.empty(), "{}: the adapter has no tensors for text", folder.string());
  const std::string& first = tensors.front();
  if (const std::string& stored = weights_.file_of(first).tensors().at(first).stored_name; stored != first)
    settings_ = nested_settings(folder, modules_of(projections), stored);
  std::set<std::string> applied;
  int deepest = -1, deepest_missing = -1;
  for (const auto& [name, projection] : projections) {
    int& tiles = tiles_[projection.kind];
    for (const WeightPart& part : projection.weight.parts) {
      const std::string& module = part.name;
      if (!settings_.contains(module)) continue;  // an earlier part of it had no tensors
      if (!weights_.contains(down_name(module)) && !weights_.contains(up_name(module))) {
        if (settings_.at(module).is_surely_targeted)
          deepest_missing = std::max(deepest_missing, layer_of(module));
        settings_.erase(module);
        continue;
      }
      if (const char* key = settings_.at(module).left_out_by)
        refuse("{}: the adapter has tensors for {}, but {} in its configuration leaves that module out",
               folder.string(), module, key);
      const int rank = settings_.at(module).rank;
      weights_.check(down_name(module), rank, projection.weight.cols);
      weights_.check(up_name(module), part.rows_of_tensor(), rank);
      applied.insert({down_name(module), up_name(module)});
      tiles = std::max(tiles, ceil_div(rank, kRankTile));
      rank_ = std::max(rank_, rank);
      deepest = std::max(deepest, layer_of(module));
    }
  }
  for (const std::string& tensor : tensors)
    require(
        applied.contains(tensor),
        "{}: tensor {} is not the lora_A or lora_B of a projection in one of this model's layers that takes "
        "an adapter; embeddings, heads, routers, routed experts and the gates of shared ones take none",
        folder.string(), printable(tensor));
  // Single modules may have been pruned.
  require(deepest_missing <= deepest,
          "{}: its configuration targets layer {}, but its tensors end at layer {}; was it made for another "
          "model?",
          folder.string(), deepest_missing, deepest);
}

std::vector<bf16> Adapter::read(const std::string& tensor, int rows, int cols, float scale) const {
  std::vector<bf16> values(size_t{1} * rows * cols);
  weights_.read_rows(tensor, rows, cols, 0, rows, values.data());
  for (bf16& value : values) value = bf16(value * scale);
  // Rows with other adapters multiply these by zero, so a NaN would reach them too.
  require(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }),
          "{}: tensor {} has a value that is not finite", folder_.string(), tensor);
  return values;
}

std::vector<bf16> Adapter::pack_down(const Projection& projection) const {
  const Layout layout = projection.down_layout(tiles(projection.kind));
  std::vector<bf16> packed(layout.bytes() / sizeof(bf16));
  for (int part = 0; part < projection.parts(); ++part) {
    const auto setting = settings_.find(projection.weight.parts[part].name);
    if (setting == settings_.end()) continue;
    const std::vector<bf16> plain = read(down_name(setting->first), setting->second.rank, layout.cols, 1);
    for (int rank = 0; rank < setting->second.rank; ++rank) {
      const int row = (rank / kRankTile * projection.parts() + part) * kRankTile + rank % kRankTile;
      for (int col = 0; col < layout.cols; col += kUnitCols)
        std::copy_n(&plain[size_t{1} * rank * layout.cols + col], kUnitCols,
                    &packed[index_in(layout, row, col)]);
    }
  }
  return packed;
}

std::vector<bf16> Adapter::pack_up(const Projection& projection) const {
  const Layout layout = projection.up_layout(tiles(projection.kind));
  std::vector<bf16> packed(layout.bytes() / sizeof(bf16));
  const int runs = projection.weight.runs, period = layout.cols / runs;
  int run_end = 0;  // within a period
  for (const WeightPart& part : projection.weight.parts) {
    const int run_size = part.rows / runs, run_begin = std::exchange(run_end, run_end + run_size);
    const auto setting = settings_.find(part.name);
    if (setting == settings_.end()) continue;
    const int ranks = setting->second.rank;
    const std::vector<bf16> plain =
        read(up_name(part.name), part.rows_of_tensor(), ranks, setting->second.scale);
    for (int row = 0; row < part.rows; ++row) {
      const int col = row / run_size * period + run_begin + row % run_size;
      for (int rank = 0; rank < ranks; ++rank)
        packed[index_in(layout, rank, col)] = plain[size_t{1} * (part.first_row + row) * ranks + rank];
    }
  }
  return packed;
}

}  // namespace vdcores
