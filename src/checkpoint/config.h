#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "vdcores/family.h"

namespace vdcores {

/// What a family reads of a checkpoint's configuration, and what the engine does.
struct ModelConfig : graph::Config {
  std::shared_ptr<const graph::Family> family;
  int max_positions = 0;  // with what linear or YaRN scaling adds
  std::vector<int> eos_token_ids;

  /// Sequences that are longer than `max_positions` have other frequencies under LongRoPE, and growing
  /// queries in Ministral 3.
  struct LongContext {
    std::vector<float> rope_frequencies;
    int max_positions = 0;
    graph::QueryGrowth query_growth;
  };
  std::optional<LongContext> long_context;

  /// Takes those for every sequence if one may have so many positions, and says whether it did.
  bool extend_context(int positions);
};

/// Reads `config.json` and, if it is there, `generation_config.json`. Throws `InputError` for what no
/// family could compute as transformers does. A family checks its own keys when its graph is built.
ModelConfig read_config(const std::filesystem::path& folder);

/// The same for the content of a `config.json` alone. That of a draft model may name any class.
ModelConfig parse_config(const JsonValue& stated, bool is_draft = false);

/// The configuration of a well-known model, for use with random weights.
std::optional<ModelConfig> named_shape(std::string_view name);
std::vector<std::string> shape_names();

}  // namespace vdcores
