#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>

#include "base/require.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/quantized/quantized_checkpoint.h"
#include "checkpoint/stacked_experts.h"

namespace vdcores {
namespace {

namespace fs = std::filesystem;

/// `transformers_weights` puts another file in the place of model.safetensors.
std::string weights_stem(const fs::path& folder) {
  const JsonValue stated = JsonValue::read(folder / "config.json")["transformers_weights"];
  if (!stated) return "model";
  const std::string name = stated.string();
  for (const std::string_view ending : {".safetensors", ".safetensors.index.json"})
    if (is_plain_file_name(name) && name.ends_with(ending))
      return name.substr(0, name.size() - ending.size());
  stated.reject("it must be a safetensors file, or the index of some, beside config.json");
}

/// As in transformers, a stored head that differs from the embeddings wins over a claim that they are tied.
bool has_own_head(const WeightSource& weights, const ModelConfig& config) {
  constexpr int kRowsAtOnce = 256;
  if (!weights.contains(kHeadWeight)) return false;
  weights.check(kHeadWeight, config.vocab, config.hidden);
  const int most_rows = std::min(kRowsAtOnce, config.vocab);
  std::vector<bf16> head(int64_t{most_rows} * config.hidden);
  std::vector<bf16> embeddings(head.size());
  for (int row = 0; row < config.vocab; row += most_rows) {
    const int count = std::min(most_rows, config.vocab - row);
    weights.read_rows(kHeadWeight, config.vocab, config.hidden, row, count, head.data());
    weights.read_rows("model.embed_tokens.weight", config.vocab, config.hidden, row, count,
                      embeddings.data());
    if (std::memcmp(head.data(), embeddings.data(), head.size() * sizeof(bf16)) != 0) return true;
  }
  return false;
}

void refuse_quantized_tensors(const Checkpoint& files) {
  for (const std::string& tensor : files.names())
    if (tensor.ends_with(".qweight"))
      refuse(
          "{}: tensor {} is quantized, but config.json has no quantization_config; add one, with the keys "
          "of quantize_config.json or quant_config.json and a quant_method of gptq or awq",
          files.path().string(), printable(tensor));
}

ModelSource model_of(ModelConfig config, const std::optional<Scheme>& scheme,
                     const std::shared_ptr<Checkpoint>& files) {
  if (config.family->unused_modules) {
    const std::vector<std::string> unused = config.family->unused_modules(config);
    for (const std::string& tensor : files->names())
      if (std::ranges::count(unused, tensor.substr(0, tensor.rfind('.'))) > 0) files->forget(tensor);
  }
  if (!scheme) refuse_quantized_tensors(*files);
  ModelSource model{std::move(config), files};
  if (scheme) model.weights = std::make_shared<QuantizedCheckpoint>(files, *scheme);
  model.weights = with_stacked_experts(files, std::move(model.weights));
  if (model.config.tied_embeddings)
    model.config.tied_embeddings = !has_own_head(*model.weights, model.config);
  return model;
}

}  // namespace

ModelSource open_model(const std::string& folder_or_shape) {
  std::error_code ignored;
  if (fs::is_directory(folder_or_shape, ignored)) {
    ModelConfig config = read_config(folder_or_shape);
    const std::optional<Scheme> scheme = read_scheme(folder_or_shape);
    require(
        !is_listed(fs::path(folder_or_shape) / "adapter_config.json"),
        "{}: holds adapter_config.json beside a model, and transformers would apply that adapter; move it to "
        "a folder of its own and load it as an adapter, or delete it if it has been merged",
        folder_or_shape);
    return model_of(std::move(config), scheme,
                    std::make_shared<Checkpoint>(folder_or_shape, weights_stem(folder_or_shape)));
  }
  if (auto shape = named_shape(folder_or_shape)) {
    // Of the shapes, only gpt-oss is published in fewer bits.
    const JsonValue stated = (*shape->json)["quantization_config"];
    std::optional<WeightFormat> experts;
    if (shape->has("num_experts") || shape->has("num_local_experts"))
      experts = stated ? schemes::mxfp4(stated).usual_format : WeightFormat::kBf16;
    return {std::move(*shape), std::make_shared<RandomWeights>(0, experts)};
  }
  require(!fs::exists(folder_or_shape, ignored),
          "{}: is a file, but a model is a folder with config.json and safetensors weights", folder_or_shape);
  refuse("{}: is neither a folder nor one of the shapes {}", folder_or_shape, fmt::join(shape_names(), ", "));
}

ModelSource open_structure(const std::string& folder_or_shape) {
  std::error_code ignored;
  if (!fs::is_directory(folder_or_shape, ignored)) return open_model(folder_or_shape);
  ModelConfig config = read_config(folder_or_shape);
  const std::optional<Scheme> scheme = read_scheme(folder_or_shape);
  const std::string stem = weights_stem(folder_or_shape);
  std::shared_ptr<Checkpoint> files;
  try {
    files = std::make_shared<Checkpoint>(folder_or_shape, stem);
  } catch (const InputError&) {
    const bool is_quantized = scheme && scheme->usual_format != WeightFormat::kBf16;
    return {std::move(config), is_quantized ? presumed_weights(*scheme) : std::make_shared<RandomWeights>()};
  }
  return model_of(std::move(config), scheme, files);
}

}  // namespace vdcores
