#include "engine/runner/step_programs.h"

#include <algorithm>
#include <utility>

#include "compiler/compiler.h"
#include "compiler/graph/expand.h"
#include "models/draft_network.h"
#include "ops/attention/handlers.h"
#include "ops/greedy.h"
#include "ops/speculation/speculation.h"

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

/// The table begins with a `DraftChoice` for each row. What a draft says changes no reply, so it need not be
/// deterministic.
Expansion expand_draft(const ProgramFacts& facts, const ProgramKey& key) {
  const StepTensors& tensors = facts.tensors;
  const DraftNetwork& network = *facts.draft;
  ir::Graph pass = network.graph_beside(*facts.model, key.draft_graph);
  for (ir::Node& node : pass.nodes) {
    if (!node.is<ir::State>()) continue;
    const auto cache = std::ranges::find(network.states(), node.name, &SequenceState::name);
    node.layout =
        cache != network.states().end() ? facts.state.layout_of(*cache) : tensors.for_drafts.at(node.name);
  }
  Schedule schedule = facts.schedule;
  schedule.deterministic = false;
  Expansion step(facts.machine, schedule, key.shape);
  step.carry_indices_in(StepTensors::kChosen, tensors.carried, tensors.first_computed);
  const bool drafts = network.graphs()[key.draft_graph].role != DraftRole::kFeeds;
  if (drafts) step.format.layout.reserve(key.shape.rows * kWordsOf<speculation::DraftChoice>);
  step.format.tokens = step.format.layout.words();
  const std::vector<Value> results = expand(std::move(pass), step);
  if (!drafts) return step;

  Graph& graph = step.tasks;
  const Value logits = results.front();
  const Value ids = network.files().token_ids.empty()
                        ? Value{}
                        : graph.constant(DraftNetwork::kTokenIds, {DType::kF32, 1, logits.cols});
  speculation::choose_drafts(graph, logits, ids, 0, facts.drawable_tokens, step.carried);
  graph.export_to(logits, graph.state(StepTensors::kLogits, tensors.logits));
  if (results.size() > 1)
    graph.export_to(results[1],
                    graph.state(DraftNetwork::kState, tensors.for_drafts.at(DraftNetwork::kState)));
  return step;
}

Expansion expand_step(const ProgramFacts& facts, const ProgramKey& key) {
  if (key.stage == Stage::kDraft) return expand_draft(facts, key);
  const StepTensors& tensors = facts.tensors;
  Expansion step(facts.machine, facts.schedule, key.shape);
  step.carry_indices_in(StepTensors::kChosen, tensors.carried, tensors.first_computed);
  if (tensors.tally.rows > 0 && key.stage != Stage::kHead)
    step.expert_tally = step.tasks.state(StepTensors::kTally, tensors.tally);
  const std::vector<Value> results = expand(graph_of_stage(facts, key.stage), step, facts.lora_tiles);
  const Value result = results.front();
  Graph& graph = step.tasks;
  for (size_t index = 1; index < results.size(); ++index) {
    const std::string name = ServedModel::features_name(index - 1);
    graph.export_to(results[index], graph.state(name, tensors.for_drafts.at(name)));
  }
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

/// Each program has a twin for long contexts, which also merges their pieces. With that handler in both, they
/// share a kernel, and a first start compiles a third fewer.
std::vector<std::string> spare_handlers(const ProgramFacts& facts, const ProgramKey& key) {
  if (key.stage == Stage::kHead || facts.schedule.deterministic) return {};
  return {handler_name<MergeAttention>()};
}

// What the tasks hold grows with the rows, until a core's shared memory is too small.
Program compile_or_advise(const Graph& tasks, const ProgramFacts& facts, ProgramKey key) {
  try {
    return compile(tasks);
  } catch (const InputError& error) {
    const int rows = std::exchange(key.shape.rows, kWidestTile);
    if (rows <= kWidestTile) throw;
    compile(expand_step(facts, key).tasks);  // refuses what fewer rows would not mend
    refuse("{}. That is in a step of {} rows; a smaller max_num_batched_tokens needs less", error.what(),
           rows);
  }
}

}  // namespace

Schedule schedule_of(const EngineOptions& options) {
  Schedule schedule = Schedule::parse(options.schedule);
  schedule.deterministic |= options.deterministic;
  return schedule;
}

std::shared_ptr<ServedModel> served_model(const ModelSource& model, const EngineOptions& options, bool is_gpu,
                                          const DraftMethod* method) {
  const DraftNetwork* draft = network_of(method);
  const std::string& kv = options.kv_cache_dtype;
  const bool is_fp8 = kv == "fp8" || kv == "fp8_e4m3";
  require(is_fp8 || kv == "auto" || kv == "bfloat16",
          "kv_cache_dtype must be auto, bfloat16 or fp8, not '{}'", kv);
  auto served = std::make_shared<ServedModel>(model.config, schedule_of(options).fusions,
                                              Quantization(options.quantization, *model.weights, is_gpu),
                                              draft != nullptr ? draft->target_layers() : std::vector<int>{});
  if (is_fp8) served->cache_in_fp8();
  if (method != nullptr) served->make_room_for_drafts(method->traits().most_drafts);
  return served;
}

StepTensors::StepTensors(const ServedModel& model, int max_rows, int max_samples, const DraftMethod* method)
    : hidden{DType::kBf16, max_rows, model.hidden_cols()},
      logits{DType::kF32, max_samples, model.vocab()},
      tally{DType::kI32, static_cast<int>(mixtures_of(model.graph).size()), 2},
      chosen{DType::kI32, 1, max_samples},
      first_computed(method != nullptr ? kDraftPlacesEnd : max_samples),
      carried{DType::kI32, 1, first_computed + model.graph.computed_indices(std::max(max_rows, max_samples))},
      logprobs{DType::kF32, max_samples, 2} {
  const DraftNetwork* draft = network_of(method);
  if (draft == nullptr) return;
  for (size_t index = 0; index < draft->target_layers().size(); ++index)
    for_drafts[ServedModel::features_name(index)] = {DType::kBf16, max_rows, draft->feature_cols()};
  if (draft->state_cols() > 0)
    for_drafts[DraftNetwork::kState] = {DType::kBf16, max_samples, draft->state_cols()};
  // A pass may have a row more for each sequence than its step.
  for (const DraftNetwork::Graph& pass : draft->graphs())
    carried.cols =
        std::max(carried.cols, first_computed + pass.graph.computed_indices(max_rows + kMaxNumSeqs));
}

void ProgramFacts::speculate_with(const DraftMethod& method, const RunnerLimits& limits) {
  verified_rows = limits.max_verified_rows;
  draft = method.traits().network;
  lookup = method.traits().lookup;
  longest_text = limits.max_model_len;
}

StepProgram compile_step(const ProgramFacts& facts, const ProgramKey& key) {
  Expansion step = expand_step(facts, key);
  Program program = compile_or_advise(step.tasks, facts, key);
  program.spare_handlers = spare_handlers(facts, key);
  return {std::move(program), std::move(step.format)};
}

KernelSpec kernel_of_step(const ProgramFacts& facts, const ProgramKey& key) {
  const Graph graph = expand_step(facts, key).tasks;
  return KernelSpec::of(graph.nodes(), graph.machine(), spare_handlers(facts, key));
}

void report_idle_rules(const ProgramFacts& facts, const std::function<void(const std::string&)>& on_notice) {
  if (facts.schedule.rules.empty() || !on_notice) return;
  for (const std::string& pattern : facts.schedule.unmatched(compile_step(facts, {}).program.nodes))
    on_notice(fmt::format("The schedule's [{}] matches no operator of a plain decode step.", pattern));
}

}  // namespace vdcores
