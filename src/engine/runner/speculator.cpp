#include "engine/runner/speculator.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "compiler/compiler.h"
#include "engine/runner/step_writer.h"
#include "models/draft_network.h"
#include "ops/linear/linear.h"

namespace vdcores {
namespace {

/// How much dearer further rows are on a GPU than for Llama-3.1-8B in bf16: their arithmetic hides behind
/// fewer bytes. Fitted on an H100 to that shape's formats and to Llama-3.2-1B.
float dearness_of_rows(const ServedModel& model) {
  double plain = 0, stored = 0;
  for (const auto& [name, spec] : model.weights) {
    plain += static_cast<double>(spec.layout().bytes());
    stored += static_cast<double>(spec.stored_layout().bytes());
  }
  return static_cast<float>(std::pow(plain / stored, 1.7) * std::clamp(std::sqrt(16e9 / plain), 1.0, 3.0));
}

/// Fitted to Llama-3.1-8B's plain steps on an H100, and to SmolLM2-135M's decoding and prefill on a CPU.
float cost_of_rows(int rows, float dearness, bool is_deterministic, bool is_gpu) {
  const int bucket = row_bucket(std::max(rows, is_deterministic && !is_gpu ? kNarrowRows + 1 : 1), is_gpu);
  if (!is_gpu) return 0.8F + 0.2F * static_cast<float>(bucket);
  constexpr std::array kExtraByPowerOfTwo = {0.0F, 0.006F, 0.02F, 0.04F, 0.09F, 0.19F, 0.32F};
  return 1 + dearness * kExtraByPowerOfTwo.at(std::countr_zero(static_cast<unsigned>(bucket)));
}

speculation::DraftChoice choice_of(const StepSequence& sequence, const DraftPass::Row& row) {
  if (row.draft >= 0) return {};
  const float temperature = sequence.sampling->temperature;
  const auto [low, high] = noise_of(sequence, row.ahead);
  return {row.draft, temperature > 0 ? 1 / temperature : 0, {low, high}};
}

/// Of one sequence.
std::vector<DraftPass> passes_of_step(const DraftMethod& method, int drafts, bool may_defer) {
  const std::vector<Token> tokens(1 + drafts);
  const Step step{.sequences = {{.tokens = std::span(tokens).first(1),
                                 .sampled_rows = 1 + drafts,
                                 .drafts = std::span(tokens).last(drafts)}},
                  .prepares_drafts = drafts > 0,
                  .defers_draft_model = may_defer && drafts == 0 && method.traits().can_defer};
  std::vector<DraftPass> passes = method.before(step);
  std::ranges::move(method.after(step), std::back_inserter(passes));
  for (DraftPass& pass : passes) pass.parts.clear();  // they point into the step
  return passes;
}

int64_t bytes_of_passes(const ServedModel& model, const DraftMethod& method,
                        std::span<const DraftPass> passes) {
  int64_t bytes = 0;
  for (const DraftPass& pass : passes)
    bytes += streamed_bytes_of(network_of(&method)->graph_beside(model, pass.graph));
  return bytes;
}

Graph accepting_graph(const ProgramFacts& facts) {
  Graph graph(facts.machine, facts.schedule);
  speculation::AcceptanceTensors tensors =
      Sampler::declare_shared(graph, facts.tensors.logits, kDraftPlacesEnd);
  tensors.accepted = graph.argument("accepted", facts.tensors.chosen);
  speculation::accept_drafts(graph, tensors);
  return graph;
}

}  // namespace

int64_t bytes_of_drafting(const ServedModel& model, const DraftMethod& method, int drafts) {
  return bytes_of_passes(model, method, passes_of_step(method, drafts, true));
}

void choose_speculation_limits(const ServedModel& model, const DraftMethod& method, const Schedule& schedule,
                               bool is_gpu, RunnerLimits& limits) {
  // Estimates: what a GPU could read while the host takes its turn and while any step waits for its own
  // results, while a pass starts or one of its layers waits, and what a verifying step's attention adds.
  constexpr float kBytesOfTurn = 120e6F, kBytesOfWaiting = 200e6F, kBytesOfLayer = 30e6F;
  constexpr float kShareOfAttention = 0.04F, kShareOfRereading = 0.6F;
  limits.max_verified_rows = std::min(
      {kMostVerifiedRows, limits.max_rows, limits.max_sequences * (1 + method.traits().most_drafts)});
  const auto weight_bytes = static_cast<float>(model.streamed_bytes());
  const auto relative = [&](int64_t bytes) { return static_cast<float>(bytes) / weight_bytes; };
  const float dearness = dearness_of_rows(model);
  StepCosts& costs = limits.costs;
  for (int rows = 0; rows <= limits.max_verified_rows; ++rows)
    costs.of_rows.push_back(cost_of_rows(rows, dearness, schedule.deterministic, is_gpu) +
                            relative(model.streamed_bytes(std::max(rows, 1)) - model.streamed_bytes()));
  for (const SequenceState& state : model.states)
    if (state.kind == SequenceState::Kind::kPaged && state.window == 0)
      costs.of_position += relative(int64_t{state.cols} * size_of(state.dtype));
  costs.of_position_again = kShareOfRereading * costs.of_position;
  const float of_round = is_gpu ? kShareOfAttention + kBytesOfTurn / (weight_bytes + kBytesOfWaiting) : 0;
  const auto cost_of_passes = [&](std::span<const DraftPass> passes) {
    const size_t layers = passes.empty() || !is_gpu ? 0 : network_of(&method)->states().size() + 1;
    return relative(bytes_of_passes(model, method, passes)) +
           kBytesOfLayer * static_cast<float>(passes.size() * layers) / (weight_bytes + kBytesOfWaiting);
  };
  for (int drafts = 0; drafts <= method.traits().most_drafts; ++drafts)
    costs.of_drafts.push_back(cost_of_passes(passes_of_step(method, drafts, true)) +
                              (drafts > 0 ? of_round : 0));
  costs.of_feeding = cost_of_passes(passes_of_step(method, 0, false));
  costs.of_fed_row = costs.of_feeding / (is_gpu ? 128 : 4);  // so many rows take as long as the weights
}

std::optional<PreparedRun> prepare_draft_pass(DraftPass pass, DraftPages& pages, ProgramCache& programs,
                                              bool is_gpu) {
  const ProgramFacts& facts = programs.facts();
  const DraftNetwork::Graph& graph = facts.draft->graphs()[pass.graph];
  pages.leave_out_gaps(pass, graph.role == DraftRole::kFeeds);
  if (pass.parts.empty()) return {};
  const StateCounts state{facts.state.pages};
  RowWriter writer(state, pass.parts.size(), pass.sight);
  int rows = 0;
  for (const DraftPass::Part& part : pass.parts) {
    writer.add(*part.sequence, part.position, static_cast<int>(part.rows.size()));
    rows += static_cast<int>(part.rows.size());
  }
  ProgramKey key = draft_key(facts, pass.graph, rows, is_gpu);
  if (key.shape.mode == AttentionMode::kDecode) writer.pad_to(key.shape.rows);
  if (key.shape.mode == AttentionMode::kVerify) writer.attend_one_by_one(key.shape.rows);
  if (key.shape.mode == AttentionMode::kTokens) writer.attend_one_by_one();
  key.shape.splits = is_gpu && key.shape.rows <= kMostVerifiedRows && should_split(facts, writer.attending());
  const auto& [executable, format] = programs.get(key);

  PreparedRun run{executable};
  format.begin(run.table);
  const int inputs = format.tokens + (graph.reads_tokens ? key.shape.rows : 0);
  for (int index = 0; const DraftPass::Part& part : pass.parts) {
    for (const DraftPass::Row& row : part.rows) {
      if (graph.role != DraftRole::kFeeds)
        run.table.set(index * kWordsOf<speculation::DraftChoice>, choice_of(*part.sequence, row));
      if (graph.reads_tokens) run.table.set(format.tokens + index, row.token);
      if (graph.reads_rows) run.table.set(inputs + index, row.input);
      ++index;
    }
  }
  writer.write(format, run.table);
  return run;
}

Acceptor::Acceptor(Backend& backend, const ProgramFacts& facts, const Sampler& sampler)
    : program_(backend.load(VerifiedProgram(compile(accepting_graph(facts))),
                            [&](const Tensor& tensor) { return sampler.address_of(tensor); })) {}

KernelSpec Acceptor::kernel(const ProgramFacts& facts) {
  const Graph graph = accepting_graph(facts);
  return KernelSpec::of(graph.nodes(), graph.machine());
}

PreparedRun Acceptor::prepare(const Step& step, std::byte* accepted) const {
  std::vector<Token> tokens;
  std::vector<speculation::Verified> drafted, penalized;
  for (const StepSequence& sequence : step.sequences) {
    const speculation::Verified rows{.usages = {sequence.slot, 1, 0},
                                     .first_row = static_cast<int32_t>(tokens.size()),
                                     .drafts = static_cast<int32_t>(sequence.drafts.size()),
                                     .forced = step.forced_accepts};
    if (rows.drafts > 0) drafted.push_back(rows);
    if (counts_after_accepting(sequence)) penalized.push_back(rows);
    tokens.push_back(sequence.tokens.front());
    tokens.insert(tokens.end(), sequence.drafts.begin(), sequence.drafts.end());
  }
  PreparedRun run{.executable = program_, .arguments = {accepted}};
  TableLayout layout;
  layout.reserve(speculation::AcceptanceTable::kWords);
  run.table.reset(layout);
  run.table.set_list<Token>(speculation::AcceptanceTable::kTokens, tokens);
  run.table.set_list<speculation::Verified>(speculation::AcceptanceTable::kDrafted, drafted);
  run.table.set_list<speculation::Verified>(speculation::AcceptanceTable::kPenalized, penalized);
  return run;
}

}  // namespace vdcores
