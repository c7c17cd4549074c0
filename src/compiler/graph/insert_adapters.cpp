// linear(x, w)  ->  linear(x, w, lora_A=a, lora_B=b)
//
// The two pools hold every loaded adapter, and each step's table says which rows use which.

#include <map>

#include "compiler/graph/passes.h"

namespace vdcores::passes {

using ir::Linear;

std::pair<std::string, Projection> projection_of(const ir::Graph& graph, const ir::Node& product) {
  const auto module_of = [](const std::string& tensor) { return tensor.substr(0, tensor.rfind('.')); };
  const ir::Node& weight = graph[product.inputs[Linear::kWeight]];
  Projection projection{.weight = weight.as<ir::Weight>()->spec};
  for (WeightPart& part : projection.weight.parts) {
    part.name = module_of(part.name);
    projection.kind.append(projection.kind.empty() ? "" : "+").append(part.name, part.name.rfind('.') + 1);
  }
  return {module_of(weight.name), projection};
}

void insert_adapters(ir::Graph& graph, int tiles) {
  std::map<std::string, ir::Id> pools;  // products that share a weight share its adapters
  const auto pool = [&](const std::string& name, const Layout& layout) {
    const auto [entry, is_new] = pools.try_emplace(name);
    if (is_new) entry->second = graph.add({name, ir::Constant{}, {}, layout});
    return entry->second;
  };
  Rewriter::run(graph, {}, [&](const Rewriter& /*rewriter*/, ir::Id id) {
    const auto* linear = graph[id].as<Linear>();
    if (linear == nullptr || !linear->takes_adapters) return;
    const auto [name, projection] = projection_of(graph, graph[id]);
    const ir::Id down = pool(name + kDownPool, projection.down_layout(tiles)),
                 up = pool(name + kUpPool, projection.up_layout(tiles));
    graph[id].inputs[Linear::kDownPool] = down;
    graph[id].inputs[Linear::kUpPool] = up;
  });
}

}  // namespace vdcores::passes
