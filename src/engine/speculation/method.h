// A way to draft tokens, which the model then verifies in one step. See docs/speculation.md.
//
// A draft is a word of a step table: a token if the host knows it, and otherwise `~place`, for the place
// among the carried indices at which a draft network will leave it.
#pragma once

#include <memory>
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

/// What the rows of one sequence attend to. They all append to its cache.
enum class Sight : uint8_t {
  kCausal,
  kAllRows,  // the positions before them, and each other
  kNothing,
};

/// One run of a draft network.
struct DraftPass {
  struct Row {
    Token token = 0;  ///< As a draft is written.
    int input = 0;    ///< Its row of the model's last step, or of the pass before.
    Token draft = 0;  ///< The draft that its logits give, if this is negative.
    int ahead = 0;    ///< How many draws lie between the sequence's first in this step and that draft's.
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

class DraftMethod {
 public:
  struct Traits {
    int most_drafts = 0;
    bool needs_preparing = false;  ///< Only a step after one that `prepares_drafts` can have drafts.
    bool can_defer =
        false;  ///< Its network reads only tokens, so it can catch up with steps that it left out.
    std::shared_ptr<DraftNetwork> network;
  };

  explicit DraftMethod(Traits traits) : traits_(std::move(traits)) {}
  virtual ~DraftMethod() = default;

  [[nodiscard]] const Traits& traits() const { return traits_; }

  /// Fills the empty `drafts` with up to `most` that may follow the sequence's tokens, of which the step will
  /// take the first few. Returns how likely each is to be right, if nothing is known of the sequence's
  /// record.
  virtual float guess(const Sequence& sequence, int most, std::vector<Token>& drafts);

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
