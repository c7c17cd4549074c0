#pragma once

#include "graph/graph.h"
#include "ops/speculation/lookup.h"

namespace vdcores::speculation {

/// Chooses a token from each row of `logits`, and leaves it in `carried`. The step table has a `DraftChoice`
/// for each row from word `choices` on. `ids` is none, or a row with the token of each column.
void choose_drafts(Graph& graph, Value logits, Value ids, int choices, int drawable, Value carried);

/// The words at which the step table of `accept_drafts` has its lists.
struct AcceptanceTable {
  static constexpr int kDrafts = 0;     // see `AcceptDrafts`
  static constexpr int kUncounted = 2;  // of `Uncounted`
  static constexpr int kPatches = 4;    // of `Patch`
  static constexpr int kChoices = 6;    // of their values
  static constexpr int kWords = 8;
};

/// All are external.
struct AcceptanceTensors {
  Value carried;     // the token that each sample drew, and further on the drafts
  Value usages;      // the sampler's
  Value last_drawn;  // the same
  Value accepted;  // at a sequence's first sample, how many of its drafts equal the tokens drawn before them
  Value tables;    // of the next step's runs
};

/// Returns a `Drawn` for each column of `accepted`.
Value accept_drafts(Graph& graph, const AcceptanceTensors& tensors);

/// What the step table has for each row of the texts, after the words of `AcceptanceTable`.
struct LookupRow {
  Text text;
  ListHead recent;  // of tokens; empty where there is nothing to look up
  ListHead tiles;   // of `Run`

  static int first_word(int row) { return AcceptanceTable::kWords + row * kWordsOf<LookupRow>; }
};

/// All but `drawn` are external.
struct LookupTensors {
  Value drawn;  // from `accept_drafts`, which has read the drafts that these replace
  Value carried;
  Value texts;    // with a tile to spare in each row
  Value matched;  // at a sequence's first sample, the length of its match, or 0
};

void look_up_drafts(Graph& graph, const LookupTensors& tensors, LookUpDrafts::Args lengths);

}  // namespace vdcores::speculation
