#include "engine/speculation/chain.h"

#include <algorithm>

#include "engine/sequence.h"

namespace vdcores {
namespace {

/// The first link runs after each step on all its rows, which keeps the network's KV. The next round goes on
/// from the last of them that stands.
class ChainedMethod final : public DraftMethod {
 public:
  ChainedMethod(const std::shared_ptr<DraftNetwork>& network, const Chain& chain, int most_drafts)
      : DraftMethod({.most_drafts = most_drafts, .needs_preparing = true, .network = network}) {
    const auto first = [&](const DraftInputs& in) { return chain.link(in, chain.start(in)); };
    feeding_ = network->add(DraftRole::kFeeds, first);
    first_ = network->add(DraftRole::kDrafts, first);
    later_ = network->add(DraftRole::kDraftsFromOneRow,
                          [&](const DraftInputs& in) { return chain.link(in, in.state); });
  }

  [[nodiscard]] Token place_of(const Sequence& sequence, int index) const override {
    return index == 0 ? draft_after_sample(sequence.last_sample) : DraftMethod::place_of(sequence, index);
  }

  [[nodiscard]] std::vector<DraftPass> before(const Step& step) const override {
    std::vector<DraftPass> passes(std::max(0, step.longest_draft() - 1), {later_});
    for (const StepSequence& sequence : step.sequences) {
      const auto drafts = sequence.drafts;
      for (int index = 1, input = 0; index < std::ssize(drafts); ++index) {
        if (index == 1) input = sample_before_draft(drafts.front());
        std::vector<DraftPass::Part>& parts = passes[index - 1].parts;
        parts.push_back(
            {&sequence, sequence.position + index - 1, {{drafts[index - 1], input, drafts[index], index}}});
        input = static_cast<int>(parts.size()) - 1;
      }
    }
    return passes;
  }

  [[nodiscard]] std::vector<DraftPass> after(const Step& step) const override {
    // The keys and values of a single layer need no attention.
    const bool only_appends = !step.prepares_drafts && traits().network->states().size() == 1;
    DraftPass pass{step.prepares_drafts ? first_ : feeding_, only_appends ? Sight::kNothing : Sight::kCausal};
    for (int input = 0, sample = 0; const StepSequence& sequence : step.sequences) {
      std::vector<DraftPass::Row>& rows =
          pass.parts.emplace_back(DraftPass::Part{&sequence, sequence.position}).rows;
      for (int next = 1; next <= sequence.rows() - sequence.draws(); ++next)
        rows.push_back(
            {next < std::ssize(sequence.tokens) ? sequence.tokens[next] : sequence.next_token, input++});
      sample += static_cast<int>(sequence.scored_tokens.size());
      for (int draw = 0; draw < sequence.draws(); ++draw, ++sample)
        rows.push_back({~sample, input++, draft_after_sample(sample), draw + 1});
    }
    return {pass};
  }

 private:
  int feeding_, first_, later_;
};

}  // namespace

std::shared_ptr<DraftMethod> chained_method(const std::shared_ptr<DraftNetwork>& network, const Chain& chain,
                                            int most_drafts) {
  return std::make_shared<ChainedMethod>(network, chain, most_drafts);
}

}  // namespace vdcores
