#include "engine/runner/acceptor.h"

#include <algorithm>
#include <cstddef>

#include "compiler/compiler.h"

namespace vdcores {
namespace {

using speculation::AcceptanceTable;

constexpr auto kTexts = "texts";
constexpr int kMostTableWords = 1 << 28;

// A step has drafts only if there is room for one of each sequence.
StoredTexts texts_for(const ProgramFacts& facts) {
  return {std::max(facts.verified_rows / 2, 1),
          std::min(facts.longest_text, facts.state.pages * kPageTokens)};
}

Graph accepting_graph(const ProgramFacts& facts) {
  const Layout by_sample{DType::kI32, 1, kMaxNumSeqs};
  Graph graph(facts.machine, facts.schedule);
  speculation::AcceptanceTensors tensors =
      Sampler::declare_shared(graph, facts.tensors.logits, kDraftPlacesEnd);
  tensors.tables = graph.argument("tables", {DType::kI32, 1, kMostTableWords});
  tensors.accepted = graph.argument("accepted", by_sample);
  const Value matched = graph.argument("matched", by_sample),
              drawn = speculation::accept_drafts(graph, tensors);
  if (const auto& lookup = facts.lookup)
    speculation::look_up_drafts(
        graph, {drawn, tensors.carried, graph.state(kTexts, texts_for(facts).layout()), matched},
        {lookup->shortest, lookup->longest});
  return graph;
}

void write_drafts(const Step& step, StepTable& table) {
  std::vector<Token> drafts;
  std::vector<speculation::Uncounted> uncounted;
  for (const StepSequence& sequence : step.sequences) {
    const auto first = static_cast<int32_t>(drafts.size());
    if (counts_after_accepting(sequence))
      uncounted.push_back({{sequence.slot, 1, 0}, first, sequence.tokens.front()});
    // A draw that is compared with itself is right.
    for (int index = 0; const Token draft : sequence.drafts) {
      drafts.push_back(step.forced_accepts == kNone  ? draft
                       : index < step.forced_accepts ? ~(first + index)
                                                     : 0);
      ++index;
    }
    drafts.push_back(0);
  }
  table.set_list<Token>(AcceptanceTable::kDrafts, drafts);
  table.set_list<speculation::Uncounted>(AcceptanceTable::kUncounted, uncounted);
}

}  // namespace

Acceptor::Acceptor(Backend& backend, const ProgramFacts& facts, const Sampler& sampler) : backend_(backend) {
  if (facts.lookup) text_memory_ = backend.allocate(texts_.emplace(texts_for(facts)).layout().bytes());
  program_ = backend.load(VerifiedProgram(compile(accepting_graph(facts))), [&](const Tensor& tensor) {
    return tensor.name == kTexts ? text_memory_.get() : sampler.address_of(tensor);
  });
}

KernelSpec Acceptor::kernel(const ProgramFacts& facts) {
  const Graph graph = accepting_graph(facts);
  return KernelSpec::of(graph.nodes(), graph.machine());
}

std::optional<PreparedRun> Acceptor::prepare(const Step& step, std::byte* outcomes) {
  if (texts_) texts_->forget_ended(step);
  const bool verifies = step.longest_draft() > 0, looks_up = texts_ && step.prepares_drafts;
  if (!verifies && !looks_up) return {};
  PreparedRun run{.executable = program_,
                  .arguments = {nullptr, outcomes + offsetof(Outcomes, accepted),
                                outcomes + offsetof(Outcomes, matched)}};
  TableLayout layout;
  layout.reserve(speculation::LookupRow::first_word(texts_ ? texts_->layout().rows : 0));
  run.table.reset(layout);
  if (verifies) write_drafts(step, run.table);
  if (looks_up) texts_->write(step, run.table);
  return run;
}

const int32_t* Acceptor::add_patches(const PatchedTables& next, PreparedRun& run) {
  require(std::ssize(next.words()) <= kMostTableWords, "a step's tables have {} words", next.words().size());
  Tables& tables = tables_[patched_steps_++ % kMaxStepsInFlight];
  const auto bytes = static_cast<int64_t>(next.words().size_bytes());
  if (bytes > tables.bytes) {
    constexpr int64_t kSmallest = 1 << 20;  // growing waits for the device, so it should be rare
    const int64_t room = std::max(kSmallest, 2 * bytes);
    tables = {backend_.allocate(room), room};
  }
  backend_.upload(tables.memory.get(), next.words().data(), bytes);
  run.arguments.front() = tables.memory.get();
  run.table.set_list(AcceptanceTable::kPatches, next.patches());
  run.table.set_list(AcceptanceTable::kChoices, next.choices());
  return reinterpret_cast<const int32_t*>(tables.memory.get());
}

}  // namespace vdcores
