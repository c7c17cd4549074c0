#include "speculation/draft_folder.h"

#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/require.h"

namespace vdcores::testing {

DraftFolder DraftFolder::model(const TinyShape& s) {
  return {s,
          R"("window": 0)",
          "model.layers.0.",
          s.hidden,
          {{"model.embed_tokens.weight", s.vocab, s.hidden},
           {"model.norm.weight", 1, s.hidden},
           {"lm_head.weight", s.vocab, s.hidden}}};
}

DraftFolder DraftFolder::eagle3(const TinyShape& s) {
  const int head_rows = s.vocab / 3 * 2;
  return {s,
          fmt::format(R"("draft_vocab_size": {}, "eagle_aux_hidden_state_layer_ids": [0, 1])", head_rows),
          "midlayer.",
          2 * s.hidden,
          {{"fc.weight", s.hidden, 2 * s.hidden},
           {"midlayer.hidden_norm.weight", 1, s.hidden},
           {"norm.weight", 1, s.hidden},
           {"lm_head.weight", head_rows, s.hidden},
           {"d2t", 1, head_rows}}};
}

DraftFolder DraftFolder::dflash(const TinyShape& s) {
  return {
      s,
      R"("block_size": 4, "dflash_config": {"mask_token_id": 1, "target_layer_ids": [0]})",
      "layers.0.",
      s.hidden,
      {{"fc.weight", s.hidden, s.hidden}, {"hidden_norm.weight", 1, s.hidden}, {"norm.weight", 1, s.hidden}}};
}

DraftFolder::DraftFolder(const TinyShape& s, const std::string& settings, const std::string& layer,
                         int attended_cols, std::vector<Tensor> tensors) {
  std::string name = std::filesystem::temp_directory_path() / "vdcores-XXXXXX";
  require(mkdtemp(name.data()) != nullptr, "cannot make a temporary folder");
  folder_ = name;
  std::ofstream(folder_ / "config.json") << fmt::format(
      R"({{"model_type": "llama", "num_hidden_layers": 1, "vocab_size": {}, "hidden_size": {},
           "intermediate_size": {}, "num_attention_heads": {}, "num_key_value_heads": {}, "head_dim": {}, {}}})",
      s.vocab, s.hidden, s.inner, s.heads, s.kv_heads, s.head_dim, settings);

  const int queries = s.heads * s.head_dim, keys = s.kv_heads * s.head_dim;
  for (const auto& [module, rows, cols] : {Tensor{"input_layernorm", 1, s.hidden},
                                           {"self_attn.q_proj", queries, attended_cols},
                                           {"self_attn.k_proj", keys, attended_cols},
                                           {"self_attn.v_proj", keys, attended_cols},
                                           {"self_attn.o_proj", s.hidden, queries},
                                           {"post_attention_layernorm", 1, s.hidden},
                                           {"mlp.gate_proj", s.inner, s.hidden},
                                           {"mlp.up_proj", s.inner, s.hidden},
                                           {"mlp.down_proj", s.hidden, s.inner}})
    tensors.push_back({fmt::format("{}{}.weight", layer, module), rows, cols});
  write(tensors);
}

void DraftFolder::set(const std::string& key, const nlohmann::json& value) const {
  nlohmann::json config = nlohmann::json::parse(std::ifstream(folder_ / "config.json"));
  config[key] = value;
  std::ofstream(folder_ / "config.json") << config;
}

void DraftFolder::write(const std::vector<Tensor>& tensors) const {
  std::string header, data;
  const auto append = [&](const auto& values) {
    data.append(reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes());
  };
  for (const auto& [name, rows, cols] : tensors) {
    const size_t begin = data.size();
    if (name == "d2t") {
      std::vector<int64_t> offsets(cols);
      for (int row = 0; row < cols; ++row) offsets[row] = row / 2;
      append(offsets);
    } else {
      std::vector<bf16> values(size_t{1} * rows * cols);
      RandomWeights(7).read_rows(name, rows, cols, 0, rows, values.data());
      append(values);
    }
    header += fmt::format(R"({}"{}": {{"dtype": "{}", "shape": [{}{}], "data_offsets": [{}, {}]}})",
                          header.empty() ? "{" : ", ", name, name == "d2t" ? "I64" : "BF16",
                          rows > 1 ? fmt::format("{}, ", rows) : "", cols, begin, data.size());
  }
  header += "}";
  const uint64_t length = header.size();
  std::ofstream(folder_ / "model.safetensors", std::ios::binary)
          .write(reinterpret_cast<const char*>(&length), sizeof length)
      << header << data;
}

}  // namespace vdcores::testing
