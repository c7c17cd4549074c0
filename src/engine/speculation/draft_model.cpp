// Drafts with a smaller model of the same vocabulary, a pass for each token.

#include <algorithm>

#include "base/require.h"
#include "engine/speculation/methods.h"

namespace vdcores {
namespace {

class SmallerModel final : public DraftMethod {
 public:
  SmallerModel(const std::shared_ptr<DraftNetwork>& network, const ModelConfig& config, int most_drafts)
      : DraftMethod({.most_drafts = most_drafts, .network = network}) {
    const auto logits = [&](const DraftInputs& in) -> DraftOutputs {
      return {config.family->logits(in.own, config, in.tokens)};
    };
    feeding_ = network->add(DraftRole::kFeeds, logits);
    several_rows_ = network->add(DraftRole::kDrafts, logits);
    one_row_ = network->add(DraftRole::kDraftsFromOneRow, logits);
  }

  [[nodiscard]] std::vector<DraftPass> before(const Step& step) const override {
    std::vector<DraftPass> passes = {first_pass(step)};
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
  /// Takes the step's own tokens. A round's last draft has not been run, so it comes first if it was
  /// accepted.
  [[nodiscard]] DraftPass first_pass(const Step& step) const {
    const bool is_behind = std::ranges::any_of(step.sequences, &StepSequence::follows_whole_draft);
    DraftPass pass{step.longest_draft() == 0 ? feeding_ : is_behind ? several_rows_ : one_row_};
    for (const StepSequence& sequence : step.sequences) {
      DraftPass::Part& part = pass.parts.emplace_back(DraftPass::Part{&sequence, sequence.position});
      if (sequence.follows_whole_draft) part.rows.push_back({sequence.history[--part.position]});
      if (sequence.previous_sample != kNone) part.rows.push_back({~sequence.previous_sample});
      for (const Token token : sequence.tokens) part.rows.push_back({token});
      if (!sequence.drafts.empty()) part.rows.back().draft = sequence.drafts.front();
    }
    return pass;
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
