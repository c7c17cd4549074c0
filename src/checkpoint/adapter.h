// PEFT's LoRA adapters, and their way into the pools of ops/lora/records.h.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/adapter_config.h"
#include "models/weights.h"
#include "ops/lora/records.h"

namespace vdcores {

/// A product that adapters may change.
struct Projection {
  std::string kind;   // what it has in common with its like in other layers, such as "gate_proj+up_proj"
  WeightSpec weight;  // its parts are named as modules

  int parts() const { return static_cast<int>(weight.parts.size()); }
  lora::PartMap part_map() const;
  Layout down_layout(int tiles) const;
  Layout up_layout(int tiles) const;
};

/// By name. Graphs declare a projection's pools under its name and these suffixes.
using Projections = std::map<std::string, Projection>;
constexpr auto kDownPool = ".lora_A", kUpPool = ".lora_B";

/// A PEFT folder that suits a model. Its weights stay in their file. Any thread may call any member.
class Adapter {
 public:
  /// Throws `InputError` unless every tensor in the folder will be applied as PEFT would apply it.
  Adapter(const std::filesystem::path& folder, const Projections& projections);

  /// The largest of any module.
  int rank() const { return rank_; }
  /// How many rank tiles it has in each projection of this kind.
  int tiles(const std::string& kind) const { return tiles_.at(kind); }

  /// Its tiles of a projection's pools, zero where a module has a lesser rank or none. B carries the scale.
  /// Throws `InputError` for a value that is not finite, or if the file has been written to.
  std::vector<bf16> pack_down(const Projection& projection) const;
  std::vector<bf16> pack_up(const Projection& projection) const;

 private:
  std::vector<bf16> read(const std::string& tensor, int rows, int cols, float scale) const;

  std::filesystem::path folder_;
  std::map<std::string, LoraSetting> settings_;  // of the modules that it changes
  Checkpoint weights_;
  std::map<std::string, int> tiles_;
  int rank_ = 0;
};

}  // namespace vdcores
