#include "models/served_model.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "api/builder.h"
#include "base/require.h"
#include "compiler/graph/passes.h"
#include "ops/experts/experts.h"
#include "ops/linear/linear.h"

namespace vdcores {
namespace {

using ir::Id;

/// A step's rows are tokens of many sequences, so only the operators that know sequences may mix rows.
void check_rows_stay_apart(const ir::Graph& graph, const std::string& family) {
  for (const ir::Node& node : graph.nodes) {
    require(!node.is<ir::Attention, ir::Rope>() || node.layout.rows == graph::kAnyRows,
            "the family '{}' must give '{}' a row for each token", family, node.name);
    const auto follows_rows = [&](Id id) { return id != ir::kAbsent && graph[id].follows_rows(); };
    if (node.is<ir::Result>() && graph[node.inputs[0]].is<ir::Attention>()) continue;  // its cache
    if (std::ranges::none_of(node.inputs, follows_rows)) continue;
    const bool is_row_wise = node.is<ir::Argmax>() || (node.layout.rows < 0 && node.layout.cols > 0);
    const bool stacks_rows = node.is<ir::Concat>() && node.as<ir::Concat>()->axis == 0;
    require(is_row_wise && !stacks_rows && !(node.is<ir::Gather>() && follows_rows(node.inputs[0])),
            "the family '{}' cannot be served: '{}' mixes the rows of a step, which belong to different "
            "sequences",
            family, node.name);
  }
}

/// The last product, after which the logits may depend on nothing earlier but its input.
Id find_head(const ir::Graph& graph, const std::string& family) {
  Id head = graph.size() - 1;
  while (head >= 0 && !(graph[head].is<ir::Linear>() && graph[head].follows_rows())) --head;
  require(head >= 0, "the family '{}' has no product that gives the logits", family);
  const Id hidden = graph[head].inputs[ir::Linear::kX];
  require(graph[hidden].layout.rows == graph::kAnyRows,
          "the family '{}' must give its last product a row for each token", family);
  std::vector<bool> is_needed(graph.nodes.size());
  is_needed[graph.outputs.front().value] = true;
  for (Id id = graph.size() - 1; id >= 0; --id) {
    if (!is_needed[id] || id == hidden) continue;
    require(!graph[id].is<ir::Indices, ir::Attention, ir::Rope, ir::Previous, ir::DeltaRule>(),
            "the family '{}' cannot be served: its logits depend on '{}' other than through its last "
            "product, '{}'",
            family, graph[id].name, graph[head].name);
    for (const Id input : graph[id].inputs)
      if (input != ir::kAbsent) is_needed[input] = true;
  }
  return head;
}

/// PEFT adapts a module's `weight`, and the adapters' handlers take whole tiles. An adapter that has tensors
/// for any other product is refused.
bool can_take_adapters(const ir::Graph& graph, const ir::Node& product) {
  const WeightSpec& spec = graph[product.inputs[ir::Linear::kWeight]].as<ir::Weight>()->spec;
  return product.layout.rows == graph::kAnyRows && spec.rows() % kWeightGroup == 0 &&
         std::ranges::all_of(spec.parts, [&](const WeightPart& part) {
           return part.name.ends_with(".weight") && part.rows / spec.runs % kGateRun == 0;
         });
}

Id input_of_layer(const ir::Graph& graph, const ModelConfig& config, int layer) {
  const std::string norm =
      layer < config.layers ? fmt::format("model.layers.{}.input_layernorm", layer) : "model.norm";
  const auto node = std::ranges::find(graph.nodes, norm, &ir::Node::name);
  require(node != graph.nodes.end() && node->is<ir::RmsNorm>(),
          "the draft does not fit the model: it reads the input of {}, which the family '{}' does not have",
          norm, config.family->model_type);
  return node->inputs.front();
}

int64_t bytes_of_weight(const ir::Node& weight) {
  const Layout layout = weight.as<ir::Weight>()->spec.stored_layout();
  return int64_t{layout.rows} * layout.cols * size_of(layout.dtype);
}

std::map<WeightFormat, int64_t> streamed_by_format(const ir::Graph& graph) {
  std::set<Id> streamed;
  for (const ir::Node& node : graph.nodes)
    for (const Id input : node.inputs)
      if (input != ir::kAbsent && graph[input].is<ir::Weight>() && !node.is<ir::Gather>())
        streamed.insert(input);
  std::map<WeightFormat, int64_t> bytes{{WeightFormat::kBf16, 0}};
  for (const Id id : streamed) bytes[graph[id].format()] += bytes_of_weight(graph[id]);
  return bytes;
}

}  // namespace

ir::Graph graph_of(const ModelConfig& config) {
  const auto builder = std::make_shared<graph::Builder>();
  builder->graph.is_model = true;
  const graph::Value tokens =
      builder->append({"tokens", ir::Indices{}, {}, {DType::kI32, 1, graph::kAnyRows}});
  const graph::Value logits = config.family->logits(builder->root_module(), config, tokens);
  const std::string& family = config.family->model_type;
  require(logits && logits.rows() == graph::kAnyRows && logits.cols() == config.vocab,
          "the family '{}' must return a row of {} logits for each token", family, config.vocab);
  ir::Graph graph = builder->graph;
  graph.outputs = {{"logits", builder->id_of(logits, family)}};
  graph.keep_outputs();
  check_rows_stay_apart(graph, family);
  return graph;
}

SequenceStates states_of(const ir::Graph& graph) {
  SequenceStates states;
  for (const ir::Node& node : graph.nodes) {
    if (!node.is<ir::Attention, ir::Previous, ir::DeltaRule>()) continue;
    const ir::Node& state = graph[node.inputs[1]];
    if (!state.is<ir::State>()) continue;  // it is borrowed
    const auto* attention = node.as<ir::Attention>();
    states.push_back(
        {.name = state.name,
         .kind = attention != nullptr ? SequenceState::Kind::kPaged : SequenceState::Kind::kBlock,
         .dtype = state.layout.dtype,
         .cols = state.layout.cols,
         .window = attention != nullptr && attention->window < kNoWindow ? attention->window : 0,
         .rows = attention != nullptr ? 1 : state.layout.rows});
  }
  return states;
}

ServedModel::ServedModel(const ModelConfig& config, const Fusions& fusions, const Quantization& quantization,
                         std::span<const int> read_layers)
    : graph(graph_of(config)) {
  for (size_t index = 0; const int layer : read_layers)
    graph.outputs.push_back({features_name(index++), input_of_layer(graph, config, layer)});
  quantization.keep_stored(graph);
  passes::fuse(graph, fusions);
  const Id head = find_head(graph, config.family->model_type);
  hidden = graph[head].inputs[ir::Linear::kX];
  quantization.round_the_rest(graph, graph[head].inputs[ir::Linear::kWeight]);
  weights = graph.weights();
  states = states_of(graph);
  std::set<Id> routers;
  for (const ir::Node& node : graph.nodes)
    if (node.is<ir::Experts>()) routers.insert(node.inputs[ir::Experts::kLogits]);
  // What follows may run apart, on the sampled rows alone and without adapters.
  for (Id id = 0; id <= hidden; ++id) {
    ir::Node& node = graph[id];
    if (auto* linear = node.as<ir::Linear>();
        linear != nullptr && !routers.contains(id) && can_take_adapters(graph, node)) {
      linear->takes_adapters = true;
      projections.insert(passes::projection_of(graph, node));
    }
    if (const auto* attention = node.as<ir::Attention>()) {
      const AttentionShape shape = passes::shape_of(*attention, node.layout.cols);
      if (widest_attention.heads == 0 || shape.window > widest_attention.window) widest_attention = shape;
    }
  }
}

void ServedModel::cache_in_fp8() {
  for (ir::Node& node : graph.nodes)
    if (auto* attention = node.as<ir::Attention>()) {
      attention->fp8_cache = widest_attention.fp8_cache = true;
      graph[node.inputs[ir::Attention::kCache]].layout.cols /= 2;
    }
  states = states_of(graph);
}

void ServedModel::make_room_for_drafts(int most) {
  for (ir::Node& node : graph.nodes) {
    if (auto* previous = node.as<ir::Previous>()) {
      previous->most_drafts = most;
      graph[node.inputs[1]].layout.rows = most + 1;
    } else if (auto* rule = node.as<ir::DeltaRule>()) {
      require(most <= delta::kMostDrafts, "a recurrent layer can take back up to {} drafted tokens, not {}",
              delta::kMostDrafts, most);
      rule->shape.most_drafts = static_cast<int16_t>(most);
      graph[node.inputs[1]].layout.cols = rule->shape.block_floats();
    }
  }
  states = states_of(graph);
}

void ServedModel::keep_in_bf16(const std::string& weight) {
  for (ir::Node& node : graph.nodes)
    if (node.is<ir::Weight>() && node.name == weight)
      node.as<ir::Weight>()->spec.format = weights.at(weight).format = WeightFormat::kBf16;
}

ir::Graph ServedModel::layers() const {
  ir::Graph part = graph;
  part.outputs.front() = {"hidden", hidden};
  part.keep_outputs();
  return part;
}

ir::Graph ServedModel::head(const std::string& saved, const Layout& layout) const {
  ir::Graph part = graph;
  part.outputs.resize(1);
  const Id table = part.add({saved, ir::State{}, {}, layout});
  const auto rows =
      static_cast<Id>(std::ranges::find_if(part.nodes, &ir::Node::is<ir::Indices>) - part.nodes.begin());
  part[hidden] = {"sampled_rows", ir::Gather{}, {table, rows}, graph[hidden].layout};
  part.keep_outputs();
  return part;
}

std::vector<Mixture> mixtures_of(const ir::Graph& graph) {
  using enum ir::Experts::Place;
  std::vector<Mixture> mixtures;
  for (const ir::Node& node : graph.nodes) {
    if (!node.is<ir::Experts>()) continue;
    Mixture& mixture = mixtures.emplace_back(
        Mixture{graph[node.inputs[kLogits]].layout.cols, node.as<ir::Experts>()->chosen});
    for (const auto place : {kGateUp, kGateUpBias, kDown, kDownBias})
      if (node.inputs[place] != ir::kAbsent)
        mixture.expert_bytes += bytes_of_weight(graph[node.inputs[place]]) / mixture.experts;
  }
  return mixtures;
}

double Mixture::distinct_if_uniform(int rows) const {
  return vdcores::distinct_if_uniform(experts, chosen, rows);
}

int64_t streamed_bytes_of(const ir::Graph& graph, int rows) {
  int64_t total = 0;
  for (const auto& [format, bytes] : streamed_by_format(graph)) total += bytes;
  for (const Mixture& mixture : mixtures_of(graph))
    total -= std::llround((mixture.experts - mixture.distinct_if_uniform(rows)) *
                          static_cast<double>(mixture.expert_bytes));
  return total;
}

const char* ServedModel::main_format() const {
  const auto bytes = streamed_by_format(graph);
  return FormatInfo::of(
             std::ranges::max_element(bytes, {}, [](const auto& one) { return one.second; })->first)
      .name;
}

}  // namespace vdcores
