#include "engine/runner/step_programs.h"

#include "compiler/compiler.h"
#include "models/families/families.h"
#include "ops/gather_rows.h"
#include "ops/greedy.h"

namespace vdcores {

StepTensors::StepTensors(const ModelConfig& config, int max_rows, int max_samples)
    : hidden{DType::kBf16, max_rows, config.hidden},
      logits{DType::kF32, max_samples, config.vocab},
      chosen{DType::kI32, 1, max_samples},
      logprobs{DType::kF32, max_samples, 2} {}

namespace {

StepFormat add_step(Graph& graph, const ProgramFacts& facts, const ProgramKey& key) {
  const StepTensors& tensors = facts.tensors;
  graph.mark_as_tuned();
  ModelGraph model(graph, facts.config, key.shape, facts.state, facts.lora_tiles);
  const Scope root(model);
  const Value saved = graph.state(StepTensors::kHidden, tensors.hidden);
  const Value chosen = graph.state(StepTensors::kChosen, tensors.chosen);
  graph.carry_indices_in(chosen);

  const Value hidden = key.stage == Stage::kHead
                           ? gather_rows(graph, "sampled_rows", saved, model.format().tokens, key.shape.rows)
                           : hidden_states(root, facts.config);
  if (key.stage == Stage::kLayers) {
    graph.export_to(hidden, saved);
  } else {
    const Value logits = language_head(root, facts.config, hidden);
    const GreedyChoice choice = choose_greedily(graph, "greedy", logits, facts.drawable_tokens);
    graph.export_to(logits, graph.state(StepTensors::kLogits, tensors.logits));
    graph.export_to(choice.tokens, chosen);
    graph.export_to(choice.tokens, graph.argument("tokens", tensors.chosen));
    graph.export_to(choice.logprobs, graph.argument("logprobs", tensors.logprobs));
  }
  return model.format();
}

}  // namespace

StepProgram compile_step(const ProgramFacts& facts, const ProgramKey& key) {
  Graph graph(facts.machine, facts.schedule);
  StepFormat format = add_step(graph, facts, key);
  return {compile(graph), std::move(format)};
}

KernelSpec kernel_of_step(const ProgramFacts& facts, const ProgramKey& key) {
  Graph graph(facts.machine, facts.schedule);
  add_step(graph, facts, key);
  return KernelSpec::of(graph.nodes(), graph.machine());
}

void report_idle_rules(const ProgramFacts& facts, const std::function<void(const std::string&)>& on_notice) {
  if (facts.schedule.rules.empty() || !on_notice) return;
  for (const std::string& pattern : facts.schedule.unmatched(compile_step(facts, {}).program.nodes))
    on_notice(fmt::format("The schedule's [{}] matches no operator of a plain decode step.", pattern));
}

SequenceStates states_of(const ModelConfig& config) {
  SequenceStates states;
  states.reserve(config.layers);
  for (int layer = 0; layer < config.layers; ++layer) states.push_back(cache_state(config, layer));
  return states;
}

WeightSpecs weights_of(const ModelConfig& config) {
  Graph graph(Machine::cpu(1));
  ModelGraph model(graph, config, {}, {});
  const Scope root(model);
  language_head(root, config, hidden_states(root, config));
  return model.weights();
}

Projections projections_of(const ModelConfig& config) {
  Graph graph(Machine::cpu(1));
  ModelGraph model(graph, config, {}, {});
  hidden_states(Scope(model), config);
  return model.projections();
}

}  // namespace vdcores
