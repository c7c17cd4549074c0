// The graph of one step of a language model, while it is being built.
#pragma once

#include <map>
#include <string>

#include "graph/graph.h"
#include "models/config.h"
#include "models/weights.h"
#include "ops/attention/plan.h"

namespace vdcores {

/// The steps that one program can run.
struct StepShape {
  int rows = 1;  // a row is a token
  AttentionMode mode = AttentionMode::kDecode;
  bool splits = false;

  auto operator<=>(const StepShape&) const = default;
};

/// Where a step's facts go in its table.
struct StepFormat {
  TableLayout layout;
  int tokens = 0;                          // a word for each row
  std::map<int, AttentionPlan> attention;  // by window
};

// The names under which the runner binds what is not a weight.
constexpr auto kRopeFrequencies = "rope_frequencies";
std::string cache_name(int layer);

/// One layer's keys and values.
Layout cache_layout(const ModelConfig& config, int pages);
AttentionShape attention_shape(const ModelConfig& config, int layer);

/// What all scopes of one graph share.
class ModelGraph {
 public:
  ModelGraph(Graph& graph, const ModelConfig& config, StepShape shape, int pages);

  /// Declares a constant, once however often it is asked for.
  Value weight(const std::string& name, const WeightSpec& spec);
  const AttentionPlan& attention_plan(int layer);
  Value cache(int layer);
  Value rope_frequencies();

  Graph& graph() { return graph_; }
  const ModelConfig& config() const { return config_; }
  const StepShape& shape() const { return shape_; }
  StepFormat& format() { return format_; }
  const WeightSpecs& weights() const { return weights_; }

 private:
  Graph& graph_;
  const ModelConfig& config_;
  StepShape shape_;
  int pages_;
  StepFormat format_;
  WeightSpecs weights_;
  std::map<std::string, Value> constants_;
};

}  // namespace vdcores
