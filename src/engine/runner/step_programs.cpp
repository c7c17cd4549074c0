#include "engine/runner/step_programs.h"

#include <algorithm>

#include "compiler/compiler.h"
#include "compiler/graph/expand.h"
#include "ops/greedy.h"

namespace vdcores {
namespace {

ir::Graph graph_of_stage(const ProgramFacts& facts, Stage stage) {
  const ServedModel& model = *facts.model;
  if (stage == Stage::kHead) return model.head(StepTensors::kHidden, facts.tensors.hidden);
  ir::Graph graph = stage == Stage::kLayers ? model.layers() : model.graph;
  for (ir::Node& node : graph.nodes)
    if (node.is<ir::State>())
      node.layout = facts.state.layout_of(*std::ranges::find(model.states, node.name, &SequenceState::name));
  return graph;
}

Expansion expand_step(const ProgramFacts& facts, const ProgramKey& key) {
  const StepTensors& tensors = facts.tensors;
  Expansion step(facts.machine, facts.schedule, key.shape);
  step.carry_indices_in(StepTensors::kChosen, tensors.carried, tensors.chosen.cols);
  const Value result = expand(graph_of_stage(facts, key.stage), step, facts.lora_tiles).front();
  Graph& graph = step.tasks;
  if (key.stage == Stage::kLayers) {
    graph.export_to(result, graph.state(StepTensors::kHidden, tensors.hidden));
    return step;
  }
  const GreedyChoice choice = choose_greedily(graph, "greedy", result, facts.drawable_tokens);
  graph.export_to(result, graph.state(StepTensors::kLogits, tensors.logits));
  graph.export_to(choice.tokens, step.carried);
  graph.export_to(choice.tokens, graph.argument("tokens", tensors.chosen));
  graph.export_to(choice.logprobs, graph.argument("logprobs", tensors.logprobs));
  return step;
}

}  // namespace

Schedule schedule_of(const EngineOptions& options) {
  Schedule schedule = Schedule::parse(options.schedule);
  schedule.deterministic |= options.deterministic;
  return schedule;
}

std::shared_ptr<ServedModel> served_model(const ModelSource& model, const EngineOptions& options,
                                          bool is_gpu) {
  const std::string& kv = options.kv_cache_dtype;
  const bool is_fp8 = kv == "fp8" || kv == "fp8_e4m3";
  require(is_fp8 || kv == "auto" || kv == "bfloat16",
          "kv_cache_dtype must be auto, bfloat16 or fp8, not '{}'", kv);
  auto served = std::make_shared<ServedModel>(model.config, schedule_of(options).fusions,
                                              Quantization(options.quantization, *model.weights, is_gpu));
  if (is_fp8) served->cache_in_fp8();
  return served;
}

StepTensors::StepTensors(const ServedModel& model, int max_rows, int max_samples)
    : hidden{DType::kBf16, max_rows, model.hidden_cols()},
      logits{DType::kF32, max_samples, model.vocab()},
      chosen{DType::kI32, 1, max_samples},
      carried{DType::kI32, 1, max_samples + model.graph.computed_indices(std::max(max_rows, max_samples))},
      logprobs{DType::kF32, max_samples, 2} {}

StepProgram compile_step(const ProgramFacts& facts, const ProgramKey& key) {
  Expansion step = expand_step(facts, key);
  return {compile(step.tasks), std::move(step.format)};
}

KernelSpec kernel_of_step(const ProgramFacts& facts, const ProgramKey& key) {
  const Graph graph = expand_step(facts, key).tasks;
  return KernelSpec::of(graph.nodes(), graph.machine());
}

void report_idle_rules(const ProgramFacts& facts, const std::function<void(const std::string&)>& on_notice) {
  if (facts.schedule.rules.empty() || !on_notice) return;
  for (const std::string& pattern : facts.schedule.unmatched(compile_step(facts, {}).program.nodes))
    on_notice(fmt::format("The schedule's [{}] matches no operator of a plain decode step.", pattern));
}

}  // namespace vdcores
