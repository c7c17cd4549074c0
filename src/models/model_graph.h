// The graph of one step of a language model, while it is being built.
#pragma once

#include <map>
#include <string>

#include "checkpoint/adapter.h"
#include "checkpoint/config.h"
#include "graph/graph.h"
#include "graph/sequence_state.h"
#include "models/weights.h"
#include "ops/attention/plan.h"
#include "ops/lora/lora.h"

namespace vdcores {

/// The steps that one program can run.
struct StepShape {
  int rows = 1;  // a row is a token
  AttentionMode mode = AttentionMode::kDecode;
  bool splits = false;
  int lora_depth = 0;  // see `LoraPlan`; 0 without adapters

  auto operator<=>(const StepShape&) const = default;
};

/// Where a step's facts go in its table.
struct StepFormat {
  TableLayout layout;
  int tokens = 0;                          // a word for each row
  std::map<int, AttentionPlan> attention;  // by window
  std::map<std::string, LoraPlan> lora;    // by kind of projection
};

// The names under which the runner binds what is not a weight.
constexpr auto kRopeFrequencies = "rope_frequencies";

/// One layer's keys and values.
SequenceState cache_state(const ModelConfig& config, int layer);
AttentionShape attention_shape(const ModelConfig& config, int layer);

/// What all scopes of one graph share.
class ModelGraph {
 public:
  /// `lora_tiles` is the size of the adapters' pools.
  ModelGraph(Graph& graph, const ModelConfig& config, StepShape shape, StateCounts state, int lora_tiles = 0);

  /// Declares a constant, once however often it is asked for.
  Value weight(const std::string& name, const WeightSpec& spec);
  /// A product that adapters may change; they do if the step's shape has any.
  Value project(const std::string& name, const Projection& projection, Value x, Value weight,
                const LinearOptions& options);
  const AttentionPlan& attention_plan(int layer);
  Value cache(int layer);
  Value rope_frequencies();

  Graph& graph() { return graph_; }
  const ModelConfig& config() const { return config_; }
  const StepShape& shape() const { return shape_; }
  StepFormat& format() { return format_; }
  const WeightSpecs& weights() const { return weights_; }
  const Projections& projections() const { return projections_; }

 private:
  Graph& graph_;
  const ModelConfig& config_;
  StepShape shape_;
  StateCounts state_;
  int lora_tiles_;
  StepFormat format_;
  WeightSpecs weights_;
  Projections projections_;
  std::map<std::string, Value> constants_;
};

}  // namespace vdcores
