// The files of a network that was trained to draft from one model's hidden states. They come from its
// authors, with the layers' settings at the top of config.json, or from the `speculators` package.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/json_value.h"
#include "engine/speculation/methods.h"

namespace vdcores {

/// The method that a folder, or the name of a shape, was made for.
std::string method_of_files(const std::string& model);

class DraftCheckpoint {
 public:
  /// Throws `InputError` if its vocabulary or the hidden states that it reads are not the target's.
  explicit DraftCheckpoint(const MethodSetting& setting);

  [[nodiscard]] const JsonValue& json() const { return json_; }
  /// Of its own layers.
  [[nodiscard]] const ModelConfig& config() const { return config_; }
  [[nodiscard]] const DraftFiles& files() const { return files_; }
  /// Those whose inputs it reads, from a list of numbers that lie `offset` below them.
  [[nodiscard]] std::vector<int> target_layers(const JsonValue& list, int offset = 0) const;

  // The parts that such networks share. A table that the files lack is the target's.
  [[nodiscard]] graph::Value embed(const DraftInputs& in) const;
  [[nodiscard]] graph::Value attention(const graph::Module& layer, const graph::Value& x,
                                       int window = 0) const;
  /// x plus the layer's MLP of it.
  [[nodiscard]] graph::Value with_mlp(const graph::Module& layer, const graph::Value& x) const;
  [[nodiscard]] graph::Value head(const DraftInputs& in, const graph::Value& x) const;

 private:
  ModelConfig target_;
  JsonValue json_;
  ModelConfig config_;
  int head_rows_;
  DraftFiles files_;
};

}  // namespace vdcores
