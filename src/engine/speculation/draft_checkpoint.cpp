#include "engine/speculation/draft_checkpoint.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "base/require.h"
#include "checkpoint/safetensors.h"

namespace vdcores {
namespace {

constexpr auto kOwnEmbeddings = "embed_tokens.weight";
constexpr std::string_view kEagleShape = "-eagle3";

bool is_folder(const std::string& model) {
  std::error_code ignored;
  return std::filesystem::is_directory(model, ignored);
}

/// One layer of the shape that it is named after, and a head for 32,000 tokens, as the published ones have.
JsonValue json_of_shape(const std::string& name) {
  const std::optional<ModelConfig> shape = named_shape(name.substr(0, name.size() - kEagleShape.size()));
  if (!shape)
    refuse("{}: is neither a folder nor {} after one of the shapes {}", name, kEagleShape,
           fmt::join(shape_names(), ", "));
  return JsonValue::parse(
      fmt::format(R"({{"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": 32000,
                       "vocab_size": {}, "hidden_size": {}, "intermediate_size": {},
                       "num_attention_heads": {}, "num_key_value_heads": {}, "head_dim": {}}})",
                  shape->vocab, shape->hidden, shape->inner, shape->heads, shape->kv_heads, shape->head_dim),
      name);
}

JsonValue json_of_draft(const std::string& model) {
  return is_folder(model) ? JsonValue::read(std::filesystem::path(model) / "config.json")
                          : json_of_shape(model);
}

ModelConfig config_of_layers(const JsonValue& json) {
  const JsonValue layers = json["transformer_layer_config"] ? json["transformer_layer_config"] : json;
  if (const JsonValue type = layers["model_type"]; type.string() != "llama" && type.string() != "qwen3")
    type.reject("a draft's layers must be those of llama or qwen3");
  return parse_config(layers, true);
}

/// `d2t` has, for each row of the head, how far its token lies after it.
std::vector<float> read_token_ids(const Checkpoint& files, int rows, int vocab) {
  const SafetensorsFile& file = files.file_of("d2t");
  const StoredTensor& tensor = file.tensors().at("d2t");
  require(tensor.dtype == "I64" && tensor.shape == std::vector<int64_t>{rows},
          "{}: tensor d2t must be I64 of shape [{}]", file.path().string(), rows);
  std::vector<int64_t> offsets(rows);
  file.read(tensor, 0, {}, std::as_writable_bytes(std::span(offsets)));
  std::vector<float> ids(rows);
  for (int row = 0; row < rows; ++row) {
    require(-row <= offsets[row] && offsets[row] < vocab - row,
            "{}: element {} of d2t points outside the vocabulary of {}", file.path().string(), row, vocab);
    ids[row] = static_cast<float>(row + offsets[row]);
  }
  return ids;
}

}  // namespace

std::string method_of_files(const std::string& model) {
  if (!is_folder(model)) {
    if (model.ends_with(kEagleShape)) return "eagle3";
    require(named_shape(model).has_value(),
            "speculative_config: the model '{}' is neither a folder nor a shape", printable(model));
    return "draft_model";
  }
  const JsonValue json = json_of_draft(model);
  if (const JsonValue type = json["speculators_model_type"]) return type.string();
  if (json["dflash_config"]) return "dflash";
  const JsonValue classes = json["architectures"];
  const bool names_eagle3 = classes && std::ranges::any_of(classes.items(), [](const JsonValue& name) {
                              return name.string().find("Eagle3") != std::string::npos;
                            });
  return names_eagle3 || json["draft_vocab_size"] ? "eagle3" : "draft_model";
}

DraftCheckpoint::DraftCheckpoint(const MethodSetting& setting)
    : target_(setting.target()),
      json_(json_of_draft(setting.config.model)),
      config_(config_of_layers(json_)),
      head_rows_(config_.vocab) {
  setting.require_fit("vocab_size", config_.vocab, target_.vocab);
  const JsonValue read_cols = json_["target_hidden_size"], head_rows = json_["draft_vocab_size"];
  setting.require_fit(read_cols ? "target_hidden_size" : "hidden_size",
                      read_cols ? static_cast<int>(read_cols.integer(1, INT32_MAX)) : config_.hidden,
                      target_.hidden);
  if (const JsonValue layers = json_["num_target_layers"])
    setting.require_fit("num_target_layers", static_cast<int>(layers.integer(1, INT32_MAX)), target_.layers);
  if (head_rows) head_rows_ = static_cast<int>(head_rows.integer(1, config_.vocab));
  if (!is_folder(setting.config.model)) {
    files_.weights = std::make_shared<RandomWeights>(1);
    return;
  }
  const auto stored = std::make_shared<Checkpoint>(setting.config.model);
  // The last two serve only in training.
  files_ = {stored, {"d2t", "t2d", "verifier_norm.weight", "verifier_lm_head.weight"}};
  if (head_rows_ < config_.vocab) files_.token_ids = read_token_ids(*stored, head_rows_, config_.vocab);
}

std::vector<int> DraftCheckpoint::target_layers(const JsonValue& list, int offset) const {
  std::vector<int> layers;
  for (const JsonValue& item : list.items()) {
    const int64_t layer = item.integer(0, INT32_MAX) + offset;
    if (layer > target_.layers) item.reject(fmt::format("the model has {} layers", target_.layers));
    layers.push_back(static_cast<int>(layer));
  }
  if (layers.empty()) list.reject("it must name a layer");
  return layers;
}

graph::Value DraftCheckpoint::embed(const DraftInputs& in) const {
  const bool is_own = !files_.weights->is_random() &&
                      (files_.weights->contains(kOwnEmbeddings) || config_.hidden != target_.hidden);
  return (is_own ? in.own["embed_tokens"] : in.target["model.embed_tokens"])
      .embed(in.tokens, config_.vocab, config_.hidden);
}

graph::Value DraftCheckpoint::attention(const graph::Module& layer, const graph::Value& x, int window) const {
  const bool bias = config_.flag("attention_bias");
  return self_attention(layer["self_attn"], config_, x,
                        {.qkv_bias = bias,
                         .output_bias = bias,
                         .window = window,
                         .head_norms = config_.family->model_type == "qwen3"});
}

graph::Value DraftCheckpoint::with_mlp(const graph::Module& layer, const graph::Value& x) const {
  return x + gated_mlp(layer["mlp"], config_, layer["post_attention_layernorm"].rms_norm(x, config_.eps),
                       config_.flag("mlp_bias"));
}

graph::Value DraftCheckpoint::head(const DraftInputs& in, const graph::Value& x) const {
  const bool is_own =
      files_.weights->contains(kHeadWeight) || head_rows_ < config_.vocab || config_.hidden != target_.hidden;
  return is_own ? in.own["lm_head"].linear(x, head_rows_) : language_head(in.target, target_, x);
}

}  // namespace vdcores
