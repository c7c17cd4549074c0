// Drafts with a smaller model of the same vocabulary, a pass for each token.

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/require.h"
#include "engine/speculation/methods.h"

namespace vdcores {
namespace {

class SmallerModel final : public DraftMethod {
 public:
  SmallerModel(const std::shared_ptr<DraftNetwork>& network, const ModelConfig& config, int most_drafts)
      : DraftMethod({.most_drafts = most_drafts, .can_defer = true, .network = network}) {
    const auto logits = [&](const DraftInputs& in) -> DraftOutputs {
      return {config.family->logits(in.own, config, in.tokens)};
    };
    feeding_ = network->add(DraftRole::kFeeds, logits);
    several_rows_ = network->add(DraftRole::kDrafts, logits);
    one_row_ = network->add(DraftRole::kDraftsFromOneRow, logits);
  }

  // Its passes are so dear that a lower guess would often never be put to the test.
  [[nodiscard]] float chance(int /*matched*/) const override { return 0.88F; }

  [[nodiscard]] std::vector<DraftPass> before(const Step& step) const override {
    if (step.defers_draft_model) return {};
    std::vector<DraftPass> passes = first_passes(step);
    for (int index = 1; index < step.longest_draft(); ++index) {
      DraftPass& pass = passes.emplace_back(DraftPass{one_row_});
      for (const StepSequence& sequence : step.sequences)
        if (const auto drafts = sequence.drafts; index < std::ssize(drafts))
          pass.parts.push_back({&sequence,
                                sequence.position + index,
                                {{.token = drafts[index - 1], .draft = drafts[index], .ahead = index}}});
    }
    return passes;
  }

 private:
  /// They take the unseen tokens and the step's own. A pass that drafts has room for one that is unseen.
  [[nodiscard]] std::vector<DraftPass> first_passes(const Step& step) const {
    const int most_unseen = std::ranges::max(step.sequences | std::views::transform(&StepSequence::unseen));
    const bool drafts = step.longest_draft() > 0, catches_up_first = drafts && most_unseen > 1;
    DraftPass catching_up{feeding_}, pass{!drafts ? feeding_ : most_unseen == 1 ? several_rows_ : one_row_};
    for (const StepSequence& sequence : step.sequences) {
      DraftPass::Part part{&sequence, sequence.position - sequence.unseen};
      for (int position = part.position; position < sequence.position; ++position)
        part.rows.push_back(
            {.token = sequence.history[position], .is_last_accepted = sequence.unsettled > 0});
      if (catches_up_first && sequence.unseen > 0)
        catching_up.parts.push_back(std::exchange(part, {&sequence, sequence.position}));
      if (sequence.previous_sample != kNone) part.rows.push_back({~sequence.previous_sample});
      for (const Token token : sequence.tokens) part.rows.push_back({token});
      if (!sequence.drafts.empty()) part.rows.back().draft = sequence.drafts.front();
      pass.parts.push_back(std::move(part));
    }
    return catches_up_first ? std::vector{catching_up, pass} : std::vector{pass};
  }

  int feeding_, several_rows_, one_row_;
};

}  // namespace

std::shared_ptr<DraftMethod> open_draft_model(const MethodSetting& setting) {
  constexpr int kUsualDrafts = 5;
  const ModelSource draft = open_model(setting.config.model);
  setting.require_fit("vocab_size", draft.config.vocab, setting.target().vocab);
  const auto network = std::make_shared<DraftNetwork>(setting.network, DraftFiles{draft.weights});
  auto method = std::make_shared<SmallerModel>(network, draft.config, setting.drafts_or(kUsualDrafts));
  require(std::ranges::count(network->states(), SequenceState::Kind::kBlock, &SequenceState::kind) == 0,
          "the draft '{}' has recurrent state, and only one that has just attention can be used",
          setting.config.model);
  return method;
}

}  // namespace vdcores
