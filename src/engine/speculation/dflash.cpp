// DFlash: a few layers fill in a block of masked tokens in one pass. The keys and values of the positions
// before the block come straight from the model's hidden states.

#include <algorithm>

#include "base/require.h"
#include "engine/speculation/draft_checkpoint.h"

namespace vdcores {
namespace {

DraftOutputs dflash_context(const DraftCheckpoint& draft, const DraftInputs& in) {
  const ModelConfig& c = draft.config();
  const graph::Value x =
      in.own["hidden_norm"].rms_norm(in.own["fc"].linear(concat(in.features), c.hidden), c.eps);
  for (int index = 0; index < c.layers; ++index) std::ignore = draft.attention(in.own["layers"][index], x);
  return {};
}

DraftOutputs dflash_block(const DraftCheckpoint& draft, const DraftInputs& in) {
  const ModelConfig& c = draft.config();
  graph::Value x = draft.embed(in);
  for (int index = 0; index < c.layers; ++index) {
    const graph::Module m = in.own["layers"][index];
    x = draft.with_mlp(m, x + draft.attention(m, m["input_layernorm"].rms_norm(x, c.eps)));
  }
  return {draft.head(in, in.own["norm"].rms_norm(x, c.eps))};
}

class Dflash final : public DraftMethod {
 public:
  /// The block's row `first_draft` gives the first draft.
  Dflash(const std::shared_ptr<DraftNetwork>& network, const DraftCheckpoint& draft, int most_drafts,
         Token mask, int first_draft)
      : DraftMethod({.most_drafts = most_drafts, .network = network}),
        mask_(mask),
        first_draft_(first_draft),
        context_(network->add(DraftRole::kFeeds, [&](const auto& in) { return dflash_context(draft, in); })),
        block_(network->add(DraftRole::kDraftsInBlocks,
                            [&](const auto& in) { return dflash_block(draft, in); })) {}

  [[nodiscard]] std::vector<DraftPass> before(const Step& step) const override {
    DraftPass pass{block_, Sight::kAllRows};
    for (const StepSequence& sequence : step.sequences) {
      if (sequence.drafts.empty()) continue;
      std::vector<DraftPass::Row> rows(first_draft_);
      for (int ahead = 0; const Token draft : sequence.drafts) rows.push_back({mask_, 0, draft, ahead++});
      rows.front().token = sequence.tokens.empty() ? ~sequence.previous_sample : sequence.tokens.front();
      pass.parts.push_back({&sequence, sequence.position, std::move(rows)});
    }
    return std::vector(pass.parts.empty() ? 0 : 1, pass);
  }

  [[nodiscard]] std::vector<DraftPass> after(const Step& step) const override {
    DraftPass pass{context_, Sight::kNothing};
    for (int input = 0; const StepSequence& sequence : step.sequences) {
      std::vector<DraftPass::Row> rows(sequence.rows());
      for (DraftPass::Row& row : rows) row.input = input++;
      pass.parts.push_back({&sequence, sequence.position, std::move(rows)});
    }
    return {pass};
  }

 private:
  Token mask_;
  int first_draft_, context_, block_;
};

}  // namespace

std::shared_ptr<DraftMethod> open_dflash(const MethodSetting& setting) {
  constexpr int kUsualDrafts = 7;
  constexpr auto kNoWindows = "a dflash draft with sliding windows is not supported";
  const DraftCheckpoint draft(setting);
  const ModelConfig& c = draft.config();
  const JsonValue nested = draft.json()["dflash_config"];
  const auto stated = [&](const char* key) { return nested[key] ? nested[key] : draft.json()[key]; };
  if (std::ranges::max(sliding_windows(c, c.has("layer_types"))) > 0) c.reject("layer_types", kNoWindows);
  if (stated("use_swa").boolean_or(false)) stated("use_swa").reject(kNoWindows);
  if (stated("causal").boolean_or(false)) stated("causal").reject("a block's tokens always see each other");

  const int first_draft = stated("sample_from_anchor").boolean_or(false) ? 0 : 1;
  const int trained = static_cast<int>(stated("block_size").integer(2, INT32_MAX)) - first_draft;
  const int drafts = setting.drafts_or(std::min(trained, kUsualDrafts));
  require(drafts <= trained, "num_speculative_tokens is {}, but the block_size of '{}' allows only {}",
          drafts, setting.config.model, trained);
  // The authors count the layers' outputs.
  const std::vector<int> layers = nested ? draft.target_layers(nested["target_layer_ids"], 1)
                                         : draft.target_layers(draft.json()["aux_hidden_state_layer_ids"]);
  return std::make_shared<Dflash>(
      std::make_shared<DraftNetwork>(setting.network, draft.files(), layers), draft, drafts,
      static_cast<Token>(stated("mask_token_id").integer(0, c.vocab - 1)), first_draft);
}

}  // namespace vdcores
