#include "engine/runner/speculator.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>

#include "engine/runner/sampler.h"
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

void write_choice(int word, const StepSequence& sequence, const DraftPass::Row& row, StepTable& table,
                  PatchedTables& patched) {
  using speculation::DraftChoice;
  const float temperature = sequence.sampling->temperature;
  const auto [low, high] = noise_of(sequence, row.ahead);
  table.set(word, DraftChoice{row.draft, temperature > 0 ? 1 / temperature : 0, {low, high}});
  for (const int half : {0, 1})
    patched.vary(word_of(word, offsetof(DraftChoice, noise)) + half, sequence,
                 [&](int accepted) { return noise_of(sequence, accepted + row.ahead)[half]; });
}

Token token_of(const StepSequence& sequence, const DraftPass::Row& row, int accepted) {
  return row.is_last_accepted && accepted > 0 ? ~(sequence.previous_sample + accepted - 1)
                                              : moved_on(row.token, accepted);
}

/// Of one sequence.
std::vector<DraftPass> passes_of_step(const DraftMethod& method, int drafts) {
  const std::vector<Token> tokens(1 + drafts);
  const Step step{.sequences = {{.tokens = std::span(tokens).first(1),
                                 .sampled_rows = 1 + drafts,
                                 .drafts = std::span(tokens).last(drafts)}},
                  .prepares_drafts = drafts > 0};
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

}  // namespace

int64_t bytes_of_drafting(const ServedModel& model, const DraftMethod& method, int drafts) {
  return drafts == 0 && method.traits().can_defer
             ? 0
             : bytes_of_passes(model, method, passes_of_step(method, drafts));
}

void choose_speculation_limits(const ServedModel& model, const DraftMethod& method, const Schedule& schedule,
                               bool is_gpu, RunnerLimits& limits) {
  // Estimates: what a GPU could read while it accepts and looks up, while any step waits for its own results,
  // and while a pass starts or one of its layers waits. Then what a verifying step's attention adds, and what
  // accepting does on a CPU.
  constexpr float kBytesOfAccepting = 45e6F, kBytesOfWaiting = 200e6F, kBytesOfLayer = 53e6F;
  constexpr float kShareOfAttention = 0.04F, kShareOfRereading = 0.6F, kShareOfAccepting = 0.002F;
  limits.max_verified_rows = std::min(
      {kMostVerifiedRows, limits.max_rows, limits.max_sequences * (1 + method.traits().most_drafts)});
  limits.runs_beside_host = is_gpu;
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
  const float bytes_of_step =
      std::max(weight_bytes + kBytesOfWaiting, kBytesOfLayer * static_cast<float>(model.states.size()));
  const float of_accepting = is_gpu ? kBytesOfAccepting / bytes_of_step : kShareOfAccepting;
  const float of_round = of_accepting + (is_gpu ? kShareOfAttention : 0);
  const auto cost_of_passes = [&](std::span<const DraftPass> passes) {
    const size_t layers = passes.empty() || !is_gpu ? 0 : network_of(&method)->states().size() + 1;
    return relative(bytes_of_passes(model, method, passes)) +
           kBytesOfLayer * static_cast<float>(passes.size() * layers) / bytes_of_step;
  };
  for (int drafts = 0; drafts <= method.traits().most_drafts; ++drafts)
    costs.of_drafts.push_back(cost_of_passes(passes_of_step(method, drafts)) + (drafts > 0 ? of_round : 0));
  costs.of_preparing = method.traits().lookup ? of_accepting : costs.of_drafts[1] - of_round;
  costs.of_feeding = costs.of_drafts.front();
  if (method.traits().can_defer) costs.of_drafts.front() /= kPageTokens;
  costs.of_fed_row = costs.of_feeding / (is_gpu ? 128 : 4);  // so many rows take as long as the weights
}

Speculator::Speculator(const DraftMethod* method, ProgramCache& programs, bool is_gpu)
    : method_(network_of(method) != nullptr ? method : nullptr),
      programs_(programs),
      is_gpu_(is_gpu),
      pages_(method_ != nullptr ? programs.facts().state.pages : 0) {}

std::vector<PreparedRun> Speculator::before(const Step& step, PatchedTables& patched) {
  if (method_ == nullptr) return {};
  pages_.begin(step);
  was_unsettled_ = std::ranges::any_of(step.sequences, &StepSequence::unsettled);
  return step.rests_network ? std::vector<PreparedRun>{} : prepare(method_->before(step), patched);
}

std::vector<PreparedRun> Speculator::after(const Step& step) {
  if (method_ == nullptr) return {};
  if (was_unsettled_) pages_.begin(step);
  if (step.rests_network) return {};
  if (was_unsettled_) without_gaps(method_->before(step));  // which notes the rows that they really wrote
  PatchedTables none;
  return prepare(method_->after(step), none);
}

std::vector<DraftPass> Speculator::without_gaps(std::vector<DraftPass> passes) {
  for (DraftPass& pass : passes)
    pages_.leave_out_gaps(pass, programs_.facts().draft->graphs()[pass.graph].role == DraftRole::kFeeds);
  std::erase_if(passes, [](const DraftPass& pass) { return pass.parts.empty(); });
  return passes;
}

std::vector<PreparedRun> Speculator::prepare(std::vector<DraftPass> passes, PatchedTables& patched) {
  std::vector<PreparedRun> runs;
  for (const DraftPass& pass : without_gaps(std::move(passes))) runs.push_back(prepare(pass, patched));
  return runs;
}

PreparedRun Speculator::prepare(const DraftPass& pass, PatchedTables& patched) {
  const ProgramFacts& facts = programs_.facts();
  const DraftNetwork::Graph& graph = facts.draft->graphs()[pass.graph];
  const StateCounts state{facts.state.pages};
  RowWriter writer(state, pass.parts.size(), pass.sight);
  int rows = 0;
  for (const DraftPass::Part& part : pass.parts) {
    writer.add(*part.sequence, part.position, static_cast<int>(part.rows.size()));
    rows += static_cast<int>(part.rows.size());
  }
  ProgramKey key = draft_key(facts, pass.graph, rows, is_gpu_);
  if (key.shape.mode == AttentionMode::kDecode) writer.pad_to(key.shape.rows);
  if (key.shape.mode == AttentionMode::kVerify) writer.attend_one_by_one(key.shape.rows);
  if (key.shape.mode == AttentionMode::kTokens) writer.attend_one_by_one();
  key.shape.splits =
      is_gpu_ && key.shape.rows <= kMostVerifiedRows && should_split(facts, writer.attending());
  const auto& [executable, format] = programs_.get(key);

  PreparedRun run{executable};
  format.begin(run.table);
  const int inputs = format.tokens + (graph.reads_tokens ? key.shape.rows : 0);
  for (int index = 0; const DraftPass::Part& part : pass.parts) {
    const StepSequence& sequence = *part.sequence;
    const auto write = [&](int word, auto value) {
      run.table.set(word, value(0));
      patched.vary(word, sequence, value);
    };
    for (const DraftPass::Row& row : part.rows) {
      if (graph.role != DraftRole::kFeeds && row.draft < 0)
        write_choice(index * kWordsOf<speculation::DraftChoice>, sequence, row, run.table, patched);
      if (graph.reads_tokens)
        write(format.tokens + index, [&](int accepted) { return token_of(sequence, row, accepted); });
      if (graph.reads_rows)
        write(inputs + index,
              [&](int accepted) { return row.input + row.token - moved_on(row.token, accepted); });
      ++index;
    }
  }
  writer.write(format, run.table);
  writer.vary(format, run.table, patched);
  run.patched_at = patched.add(run.table);
  return run;
}

}  // namespace vdcores
