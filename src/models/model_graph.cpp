#include "models/model_graph.h"

#include "ops/plugin.h"

namespace vdcores {

SequenceState cache_state(const ModelConfig& config, int layer) {
  return {.name = fmt::format("kv.{}", layer),
          .cols = 2 * config.kv_heads * config.head_dim,
          .window = config.windows[layer]};
}

AttentionShape attention_shape(const ModelConfig& config, int layer) {
  const int window = config.windows[layer];
  return {config.heads, config.kv_heads, config.head_dim, window > 0 ? lesser(window, kNoWindow) : kNoWindow};
}

ModelGraph::ModelGraph(Graph& graph, const ModelConfig& config, StepShape shape, StateCounts state,
                       int lora_tiles)
    : graph_(graph), config_(config), shape_(shape), state_(std::move(state)), lora_tiles_(lora_tiles) {
  format_.tokens = format_.layout.reserve(shape.rows);
}

Value ModelGraph::weight(const std::string& name, const WeightSpec& spec) {
  Value& value = constants_[name];
  if (weights_.try_emplace(name, spec).second) value = graph_.constant(name, spec.layout());
  return value;
}

Value ModelGraph::project(const std::string& name, const Projection& projection, Value x, Value weight,
                          const LinearOptions& options) {
  projections_.emplace(name, projection);
  if (shape_.lora_depth == 0) return plugin().linear(graph_, name, x, weight, options);
  const LoraPlan& plan = format_.lora
                             .try_emplace(projection.kind, shape_.rows, shape_.lora_depth, projection.parts(),
                                          graph_.machine().cores, format_.layout)
                             .first->second;
  return adapted_linear(
      graph_, name, x, weight, options, plan,
      {graph_.constant(name + kDownPool, projection.down_layout(lora_tiles_)),
       graph_.constant(name + kUpPool, projection.up_layout(lora_tiles_)), projection.part_map()});
}

const AttentionPlan& ModelGraph::attention_plan(int layer) {
  const AttentionShape heads = attention_shape(config_, layer);
  return format_.attention
      .try_emplace(heads.window, heads, shape_.mode, shape_.rows, shape_.splits, graph_.machine().cores,
                   format_.layout)
      .first->second;
}

Value ModelGraph::cache(int layer) {
  const SequenceState state = cache_state(config_, layer);
  return graph_.state(state.name, state_.layout_of(state));
}

Value ModelGraph::rope_frequencies() {
  Value& value = constants_[kRopeFrequencies];
  if (!value) value = graph_.constant(kRopeFrequencies, {DType::kF32, 1, config_.head_dim / 2});
  return value;
}

}  // namespace vdcores
