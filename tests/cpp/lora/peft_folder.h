// Adapters as PEFT saves them, and models into which they are merged.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace vdcores::testing {

/// A random adapter in a temporary folder.
class PeftFolder {
 public:
  struct Module {
    int rank = 0;  // 0 leaves the module out
    float scale = 1;
  };
  struct Matrix {
    int rows = 0, cols = 0;
    std::vector<bf16> values;
  };

  /// `settings` are the members of its configuration. `module_of` says what they mean for a name such as
  /// "model.layers.0.mlp.up_proj".
  PeftFolder(const ModelConfig& config, const std::string& settings,
             const std::function<Module(const std::string&)>& module_of);
  /// On all seven projections.
  PeftFolder(const ModelConfig& config, int rank);
  PeftFolder(const PeftFolder&) = delete;
  PeftFolder& operator=(const PeftFolder&) = delete;
  ~PeftFolder();

  std::string path() const { return folder_.string(); }
  std::map<std::string, Matrix>& tensors() { return tensors_; }
  void write_tensors() const;
  void write_config(const std::string& settings) const;

  /// `base` with scale * B * A added to its weights, which then are rounded to bf16.
  ModelSource merged_into(const ModelSource& base) const;

 private:
  std::filesystem::path folder_;
  std::map<std::string, Matrix> tensors_;
  std::map<std::string, float> scales_;  // by module
};

}  // namespace vdcores::testing
