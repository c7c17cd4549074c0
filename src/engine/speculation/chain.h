// Drafting with a network that takes a token and a hidden state, and gives the next of each. The chain starts
// from the model's own hidden states.
#pragma once

#include <functional>
#include <memory>

#include "engine/speculation/method.h"
#include "models/draft_network.h"

namespace vdcores {

struct Chain {
  /// The hidden state that goes with the token which the model drew from `in.features`.
  std::function<graph::Value(const DraftInputs& in)> start;
  /// From that, or from the state that the last link gave.
  std::function<DraftOutputs(const DraftInputs& in, const graph::Value& state)> link;
};

/// Adds the chain's graphs to the network.
std::shared_ptr<DraftMethod> chained_method(const std::shared_ptr<DraftNetwork>& network, const Chain& chain,
                                            int most_drafts);

}  // namespace vdcores
