// A way to draft tokens, which the model then verifies in one step. See docs/speculation.md.
//
// The host never sees a draft. It writes `~place` into its step tables, for the place among the carried
// indices at which the device will leave it.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "engine/runner.h"

namespace vdcores {

class DraftNetwork;
struct Sequence;

// The carried indices begin with the token that each sample drew. These places follow.
/// The token that would follow that one.
constexpr Token draft_after_sample(int sample) { return ~(kMaxNumSeqs + sample); }
constexpr int sample_before_draft(Token draft) { return ~draft - kMaxNumSeqs; }
constexpr Token draft_of_slot(int slot, int index) {
  return ~(2 * kMaxNumSeqs + slot * kMaxSpeculativeTokens + index);
}
inline constexpr int kDraftPlacesEnd = ~draft_of_slot(kMaxNumSeqs, 0);

/// A word for a token of a step, if so many of its sequence's `unsettled` drafts are accepted.
constexpr Token moved_on(Token word, int accepted) {
  return word < 0 && word > draft_of_slot(0, 0) ? word - accepted : word;
}

/// What the rows of one sequence attend to. They all append to its cache.
enum class Sight : uint8_t {
  kCausal,
  kAllRows,  // the positions before them, and each other
  kNothing,
};

/// One run of a draft network.
struct DraftPass {
  struct Row {
    Token token = 0;  ///< Or `~place`.
    int input = 0;  ///< Its row of the model's last step, which moves on with `token`, or of the pass before.
    Token draft = 0;  ///< The draft that its logits give, if this is negative.
    int ahead = 0;    ///< How many draws lie between the sequence's first in this step and that draft's.
    bool is_last_accepted =
        false;  ///< Its token is the last of the `unsettled` drafts that stand, if any does.
  };
  struct Part {
    const StepSequence* sequence = nullptr;
    int position = 0;
    std::vector<Row> rows;
  };

  int graph = 0;  ///< As `DraftNetwork::add` numbered it.
  Sight sight = Sight::kCausal;
  std::vector<Part> parts;
};

/// Of the end of a text, which a lookup compares with the rest.
struct MatchLengths {
  int shortest = 0, longest = 0;
};

class DraftMethod {
 public:
  struct Traits {
    int most_drafts = 0;
    bool needs_preparing = false;  ///< Only a step after one that `prepares_drafts` can have drafts.
    bool can_defer =
        false;  ///< Its network reads only tokens, so it can catch up with steps that it left out.
    std::shared_ptr<DraftNetwork> network;
    /// The device looks drafts up in each sequence's text, after a step that `prepares_drafts`.
    std::optional<MatchLengths> lookup;
  };

  explicit DraftMethod(Traits traits) : traits_(std::move(traits)) {}
  virtual ~DraftMethod() = default;

  [[nodiscard]] const Traits& traits() const { return traits_; }

  /// Where the sequence's draft with this index will be, in its next step.
  [[nodiscard]] virtual Token place_of(const Sequence& sequence, int index) const;
  /// How likely a draft is to be right, if nothing is known of the sequence's record. With a lookup, it
  /// follows a match of so many tokens.
  [[nodiscard]] virtual float chance(int matched) const;

  /// The passes that are queued before the model's programs for a step, and those after them.
  [[nodiscard]] virtual std::vector<DraftPass> before(const Step& /*step*/) const { return {}; }
  [[nodiscard]] virtual std::vector<DraftPass> after(const Step& /*step*/) const { return {}; }

 private:
  Traits traits_;
};

/// Null for no method, or one without a network.
inline DraftNetwork* network_of(const DraftMethod* method) {
  return method != nullptr ? method->traits().network.get() : nullptr;
}

}  // namespace vdcores
