// The methods of drafting, and what they are made from.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "engine/speculation/method.h"
#include "models/draft_network.h"

namespace vdcores {

/// Null if the options ask for none. Throws `InputError` for a draft that does not fit the target.
std::shared_ptr<DraftMethod> open_draft_method(const ModelSource& target, const EngineOptions& options,
                                               bool is_gpu);

/// For benchmarks and listings, which are of plain steps whatever an engine's default is.
SpeculativeConfig none_unless_asked(SpeculativeConfig config);

struct MethodSetting {
  const SpeculativeConfig& config;
  DraftSetting network;

  [[nodiscard]] const ModelConfig& target() const { return network.target.config; }
  [[nodiscard]] int drafts_or(int usual) const {
    return config.num_speculative_tokens > 0 ? config.num_speculative_tokens : usual;
  }
  /// Throws `InputError` unless the two are equal.
  void require_fit(std::string_view key, int of_draft, int of_target) const;
};

// Each has a file of its own.
std::shared_ptr<DraftMethod> open_ngram(const MethodSetting& setting);
std::shared_ptr<DraftMethod> open_draft_model(const MethodSetting& setting);
std::shared_ptr<DraftMethod> open_eagle3(const MethodSetting& setting);
std::shared_ptr<DraftMethod> open_mtp(const MethodSetting& setting);
std::shared_ptr<DraftMethod> open_dflash(const MethodSetting& setting);

}  // namespace vdcores
