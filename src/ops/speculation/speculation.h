#pragma once

#include "graph/graph.h"
#include "ops/speculation/handlers.h"

namespace vdcores::speculation {

/// Chooses a token from each row of `logits`, and leaves it in `carried`. The step table has a `DraftChoice`
/// for each row from word `choices` on. `ids` is none, or a row with the token of each column.
void choose_drafts(Graph& graph, Value logits, Value ids, int choices, int drawable, Value carried);

/// The words at which the step table of `accept_drafts` has its lists.
struct AcceptanceTable {
  static constexpr int kTokens = 0;     // of each row, as for `sampling::token_at`
  static constexpr int kDrafted = 2;    // of `Verified`: the sequences that have drafts
  static constexpr int kPenalized = 4;  // of `Verified`: those whose counts the draw has left as they were
  static constexpr int kWords = 6;
};

/// All are external.
struct AcceptanceTensors {
  Value carried;     // the token that each row drew, and further on the drafts
  Value usages;      // the sampler's
  Value last_drawn;  // the same
  Value accepted;    // at a sequence's first row, how many of its drafts equal the tokens drawn before them
};

void accept_drafts(Graph& graph, const AcceptanceTensors& tensors);

}  // namespace vdcores::speculation
