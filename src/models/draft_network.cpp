#include "models/draft_network.h"

#include <algorithm>
#include <utility>

#include "api/builder.h"
#include "base/require.h"
#include "compiler/graph/passes.h"

namespace vdcores {
namespace {

constexpr std::string_view kOfTarget = "target.", kOfDraft = "draft.";

void keep_only_attention(ir::Graph& graph) {
  graph.outputs.clear();
  for (ir::Id id = 0; id < graph.size(); ++id)
    if (graph[id].is<ir::Attention>()) graph.outputs.push_back({graph[id].name, id});
  graph.keep_outputs();
}

}  // namespace

DraftNetwork::DraftNetwork(DraftSetting setting, DraftFiles files, std::vector<int> target_layers,
                           int state_cols)
    : setting_(std::move(setting)),
      files_(std::move(files)),
      target_layers_(std::move(target_layers)),
      state_cols_(state_cols) {
  if (!files_.token_ids.empty()) literals_[kTokenIds] = files_.token_ids;
}

ir::Graph DraftNetwork::written(DraftRole role,
                                const std::function<DraftOutputs(const DraftInputs&)>& write) const {
  const auto builder = std::make_shared<graph::Builder>();
  builder->graph.is_model = true;
  const Layout indices{DType::kI32, 1, graph::kAnyRows};
  const graph::Module root = builder->root_module();
  DraftInputs in{root, root["target"], builder->append({"tokens", ir::Indices{}, {}, indices})};
  const graph::Value rows = builder->append({"rows", ir::Indices{}, {}, indices});
  // Each program gives these tables the rows that the engine has.
  const auto rows_of = [&](const std::string& table, int cols) {
    return gather(builder->append({table, ir::State{}, {}, {DType::kBf16, 1, cols}}), rows, table + ".rows");
  };
  for (size_t index = 0; index < target_layers_.size(); ++index)
    in.features.push_back(
        rows_of(std::string(kOfTarget) + ServedModel::features_name(index), feature_cols()));
  if (state_cols_ > 0) in.state = rows_of("state", state_cols_);

  const DraftOutputs out = write(in);
  ir::Graph graph = builder->graph;
  if (role == DraftRole::kFeeds && !out.logits) {
    keep_only_attention(graph);
    return graph;
  }
  for (const auto& [name, value] : {std::pair{"logits", out.logits}, {"state", out.state}})
    if (value) graph.outputs.push_back({name, builder->id_of(value, name)});
  graph.keep_outputs();
  return graph;
}

void DraftNetwork::name_apart(ir::Graph& graph) const {
  for (ir::Node& node : graph.nodes) {
    if (node.is_external() && node.name.starts_with(kOfTarget)) {
      node.name.erase(0, kOfTarget.size());
    } else {
      // A literal is numbered by its place in one graph.
      node.name = fmt::format("{}{}{}", kOfDraft,
                              node.is<ir::Literal>() ? fmt::format("{}.", graphs_.size()) : "", node.name);
    }
  }
}

int DraftNetwork::add(DraftRole role, const std::function<DraftOutputs(const DraftInputs&)>& write) {
  ir::Graph graph = written(role, write);
  const Quantization quantization(setting_.quantization, *files_.weights, setting_.is_gpu);
  quantization.keep_stored(graph);
  passes::fuse(graph, setting_.fusions);
  quantization.round_the_rest(graph, ir::kAbsent);
  name_apart(graph);
  states_ = states_of(graph);
  for (SequenceState& state : states_) state.window = 0;
  // Only now, so that its weights are merged and rounded as those of the other graphs are.
  if (role == DraftRole::kFeeds) keep_only_attention(graph);

  for (const ir::Node& node : graph.nodes) {
    if (const auto* literal = node.as<ir::Literal>()) literals_[node.name] = literal->values;
    if (node.is<ir::Weight>() && node.name.starts_with(kOfDraft))
      weights_[node.name] = node.as<ir::Weight>()->spec;
  }
  const auto reads = [&](std::string_view name) {
    return std::ranges::count(graph.nodes, name, &ir::Node::name) > 0;
  };
  graphs_.push_back({graph, role, reads("draft.tokens"), reads("draft.rows")});
  return static_cast<int>(graphs_.size()) - 1;
}

ir::Graph DraftNetwork::graph_beside(const ServedModel& target, int index) const {
  ir::Graph graph = graphs_[index].graph;
  for (ir::Node& node : graph.nodes) {
    if (!node.is<ir::Weight>()) continue;
    const WeightSpecs& weights = node.name.starts_with(kOfDraft) ? weights_ : target.weights;
    const auto found = weights.find(node.name);
    WeightSpec& spec = node.as<ir::Weight>()->spec;
    require(found != weights.end() && found->second.layout() == spec.layout(),
            "the draft does not fit the model, which has no tensor {} of {} x {} to share", node.name,
            node.layout.rows, node.layout.cols);
    spec = found->second;
  }
  return graph;
}

}  // namespace vdcores
