#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace vdcores {

/// What PEFT makes of its configuration for one module.
struct LoraSetting {
  int rank = 0;
  float scale = 0;
  const char* left_out_by = nullptr;  // the key for which PEFT would skip the module's tensors
  bool is_surely_targeted = false;
};

/// Reads `adapter_config.json`, and resolves it for modules such as "model.layers.0.mlp.up_proj". Throws
/// `InputError` for an adapter that is more than a low-rank term added to unchanged weights.
std::map<std::string, LoraSetting> read_lora_settings(const std::filesystem::path& folder,
                                                      const std::vector<std::string>& modules);

/// The first part of a module's name that is a number, or -1.
int layer_of(const std::string& module);

}  // namespace vdcores
