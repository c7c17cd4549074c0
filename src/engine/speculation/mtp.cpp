// Multi-token prediction: a chain of one decoder layer that was trained with Qwen3.5, and lies in its
// checkpoint.

#include "base/require.h"
#include "checkpoint/json_value.h"
#include "engine/speculation/chain.h"
#include "engine/speculation/methods.h"
#include "models/families/qwen3_5.h"

namespace vdcores {
namespace {

using graph::qwen::norm;

DraftFiles mtp_files(const ModelSource& target) {
  const ModelConfig& c = target.config;
  require(c.family->model_type.starts_with("qwen3_5"),
          "speculative_config: the method mtp is for Qwen3.5 and its successors, not for {}",
          printable(c.family->model_type));
  require(
      target.weights->contains("mtp.fc.weight"),
      "speculative_config: the method mtp needs the tensors mtp.*, and the checkpoint has no mtp.fc.weight; "
      "transformers leaves them out when it saves a model");
  if (c.integer("mtp_num_hidden_layers", 1) != 1) c.reject("mtp_num_hidden_layers", "only 1 is supported");
  if (c.flag("mtp_use_dedicated_embeddings"))
    c.reject("mtp_use_dedicated_embeddings", "only false is supported");
  DraftFiles files{target.weights};
  for (const auto& [name, spec] : graph_of(c).weights())
    for (const WeightPart& part : spec.parts) files.other_tensors.insert(part.name);
  return files;
}

DraftOutputs mtp_link(const ModelConfig& c, const DraftInputs& in, const graph::Value& state) {
  const graph::Module m = in.own["mtp"];
  const graph::Value embedded = in.target["model.embed_tokens"].embed(in.tokens, c.vocab, c.hidden);
  const graph::Value both =
      graph::concat({norm(m["pre_fc_norm_embedding"], c, embedded), norm(m["pre_fc_norm_hidden"], c, state)});
  const graph::Value x = graph::qwen::layer(m["layers"][0], c, m["fc"].linear(both, c.hidden), false);
  const graph::Value last = norm(m["norm"], c, x);
  return {language_head(in.target, c, last), last};
}

}  // namespace

std::shared_ptr<DraftMethod> open_mtp(const MethodSetting& setting) {
  constexpr int kUsualDrafts = 3;
  const ModelConfig& c = setting.target();
  return chained_method(
      std::make_shared<DraftNetwork>(setting.network, mtp_files(setting.network.target),
                                     std::vector{c.layers}, c.hidden),
      {.start = [&](const DraftInputs& in) { return norm(in.target["model.norm"], c, in.features.front()); },
       .link = [&](const DraftInputs& in, const graph::Value& state) { return mtp_link(c, in, state); }},
      setting.drafts_or(kUsualDrafts));
}

}  // namespace vdcores
