// EAGLE-3: a chain of one decoder layer, which starts from the inputs of three of the model's layers.

#include "base/require.h"
#include "engine/speculation/chain.h"
#include "engine/speculation/draft_checkpoint.h"

namespace vdcores {
namespace {

std::vector<int> eagle_layers(const DraftCheckpoint& draft, const MethodSetting& setting) {
  constexpr auto kKey = "eagle_aux_hidden_state_layer_ids";
  const JsonValue nested = draft.json()["eagle_config"];
  for (const char* key : {"use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm"})
    if (!nested[key].boolean_or(true)) nested[key].reject("only true is supported");
  for (const JsonValue& list : {draft.json()[kKey], nested[kKey]})
    if (list) return draft.target_layers(list);
  const int layers = setting.target().layers;
  require(layers >= 3, "the draft '{}' does not fit the model, which has only {} layers",
          setting.config.model, layers);
  return {2, layers / 2, layers - 3};
}

graph::Value eagle_start(const DraftCheckpoint& draft, const DraftInputs& in) {
  const ModelConfig& c = draft.config();
  std::vector<graph::Value> features = in.features;
  if (draft.json()["fc_norm"].boolean_or(false))
    for (int index = 0; graph::Value& feature : features)
      feature = in.own["fc_norm"][index++].rms_norm(feature, c.eps);
  graph::Value x = concat(features);
  if (draft.json()["norm_before_fc"].boolean_or(false)) x = in.own["input_norm"].rms_norm(x, c.eps);
  return in.own["fc"].linear(x, c.hidden);
}

DraftOutputs eagle_link(const DraftCheckpoint& draft, const DraftInputs& in, graph::Value x) {
  const ModelConfig& c = draft.config();
  const std::vector<int> windows = sliding_windows(c, c.has("layer_types"));
  const graph::Module first = draft.files().weights->contains("midlayer.hidden_norm.weight")
                                  ? in.own["midlayer"]
                                  : in.own["layers"][0];
  const graph::Value embedded = first["input_layernorm"].rms_norm(draft.embed(in), c.eps);
  const graph::Value normed = first["hidden_norm"].rms_norm(x, c.eps);
  if (draft.json()["norm_before_residual"].boolean_or(false)) x = normed;
  x = draft.with_mlp(first, x + draft.attention(first, graph::concat({embedded, normed}), windows[0]));
  for (int index = 1; index < c.layers; ++index) {
    const graph::Module m = in.own["layers"][index];
    x = draft.with_mlp(m, x + draft.attention(m, m["input_layernorm"].rms_norm(x, c.eps), windows[index]));
  }
  const graph::Value last = in.own["norm"].rms_norm(x, c.eps);
  return {draft.head(in, last), draft.json()["norm_output"].boolean_or(false) ? last : x};
}

}  // namespace

std::shared_ptr<DraftMethod> open_eagle3(const MethodSetting& setting) {
  constexpr int kUsualDrafts = 3;
  const DraftCheckpoint draft(setting);
  return chained_method(std::make_shared<DraftNetwork>(setting.network, draft.files(),
                                                       eagle_layers(draft, setting), draft.config().hidden),
                        {.start = [&](const DraftInputs& in) { return eagle_start(draft, in); },
                         .link = [&](const DraftInputs& in,
                                     const graph::Value& state) { return eagle_link(draft, in, state); }},
                        setting.drafts_or(kUsualDrafts));
}

}  // namespace vdcores
