#pragma once

#include <string>
#include <vector>

#include "models/model_graph.h"
#include "ops/linear/linear.h"

namespace vdcores {

struct ProjectionOptions {
  Norm norm;
  bool bias = false;
  bool gate = false;  // silu(first part) * second part
  int runs = 1;       // the parts' rows alternate in this many runs
  Value add;
};

struct HeadNorms {
  Value q_gain, k_gain;
};

/// A module of a checkpoint, such as "model.layers.3.mlp". Its operators find their weights by name.
class Scope {
 public:
  explicit Scope(ModelGraph& model, std::string prefix = "") : model_(&model), prefix_(std::move(prefix)) {}

  Scope scope(const std::string& name) const { return Scope(*model_, prefix_ + name + "."); }
  Scope scope(const std::string& name, int index) const { return scope(name + "." + std::to_string(index)); }

  /// The step's tokens, looked up in an embedding table.
  Value embed(const WeightPart& table, int cols) const;

  /// The gain of an RMS norm.
  Value gain(const std::string& name, int size) const;
  Norm rms(const std::string& name) const {
    return {gain(name, model_->config().hidden), model_->config().eps};
  }

  /// One product for all of `parts`, which are modules of this one, with each row's adapter.
  Value linear(Value x, const std::vector<WeightPart>& parts, const ProjectionOptions& options = {}) const;

  /// Causal attention with RoPE, over the pages of `layer`. `qkv` has a run for each KV head.
  Value attention(Value qkv, int layer, const HeadNorms& norms = {}) const;

 private:
  Value weight(const std::vector<WeightPart>& parts, const char* suffix, int cols, int runs) const;
  std::string joined_name(const std::vector<WeightPart>& parts) const;

  ModelGraph* model_;
  std::string prefix_;
};

}  // namespace vdcores
