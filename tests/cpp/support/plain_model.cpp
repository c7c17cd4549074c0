#include "support/plain_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <string>

#include "base/require.h"
#include "checkpoint/json_value.h"

namespace vdcores::testing {
namespace {

using Row = std::vector<float>;
using Rows = std::vector<Row>;

class PlainModel {
 public:
  PlainModel(const ModelSource& model, Precision precision, bool fp8_cache)
      : config_(model.config),
        weights_(*model.weights),
        precision_(precision),
        fp8_cache_(fp8_cache),
        has_biases_(config_.flag("mlp_bias")) {}

  Rows logits(std::span<const Token> tokens) const {
    const Rows table = matrix("model.embed_tokens.weight", config_.vocab, config_.hidden);
    Rows x;
    for (const Token token : tokens) x.push_back(table[token]);
    for (int layer = 0; layer < config_.layers; ++layer) {
      const std::string prefix = "model.layers." + std::to_string(layer) + ".";
      add(x, attention(prefix + "self_attn.", norm(prefix + "input_layernorm", x, config_.hidden),
                       layer % 2 == 0 ? config_.integer("window") : 0));
      add(x, mlp(prefix + "mlp.", norm(prefix + "post_attention_layernorm", x, config_.hidden)));
    }
    return linear(config_.tied_embeddings ? "model.embed_tokens" : "lm_head",
                  norm("model.norm", x, config_.hidden), config_.vocab, false);
  }

 private:
  float round(float value) const { return precision_ == Precision::kBf16 ? bf16(value) : value; }

  Rows matrix(const std::string& name, int rows, int cols) const {
    std::vector<bf16> values(size_t{1} * rows * cols);
    weights_.read_rows(name, rows, cols, 0, rows, values.data());
    Rows result;
    for (auto row = values.begin(); row != values.end(); row += cols) result.emplace_back(row, row + cols);
    return result;
  }

  void add(Rows& x, const Rows& other) const {
    for (size_t row = 0; row < x.size(); ++row)
      for (size_t col = 0; col < x[row].size(); ++col) x[row][col] = round(x[row][col] + other[row][col]);
  }

  /// Of each `width` columns.
  Rows norm(const std::string& name, Rows x, int width) const {
    const Row gain = matrix(name + ".weight", 1, width)[0];
    for (Row& row : x)
      for (auto part = row.begin(); part != row.end(); part += width) {
        const float mean = std::inner_product(part, part + width, part, 0.0F) / static_cast<float>(width);
        for (int col = 0; col < width; ++col)
          part[col] = round(round(part[col] / std::sqrt(mean + config_.eps)) * gain[col]);
      }
    return x;
  }

  Rows linear(const std::string& name, const Rows& x, int width, bool has_bias) const {
    const Rows weight = matrix(name + ".weight", width, static_cast<int>(x[0].size()));
    const Row bias = has_bias ? matrix(name + ".bias", 1, width)[0] : Row(width);
    Rows y(x.size(), bias);
    for (size_t row = 0; row < x.size(); ++row)
      for (int col = 0; col < width; ++col)
        y[row][col] =
            round(std::transform_reduce(x[row].begin(), x[row].end(), weight[col].begin(), bias[col]));
    return y;
  }

  Rows rotated(const std::string& norm_name, Rows x) const {
    const int dim = config_.head_dim, half = dim / 2;
    if (config_.family->model_type == "qwen3") x = norm(norm_name, x, dim);
    for (size_t position = 0; position < x.size(); ++position)
      for (auto head = x[position].begin(); head != x[position].end(); head += dim)
        for (int i = 0; i < half; ++i) {
          const float angle = static_cast<float>(position) * config_.rope_frequencies[i], low = head[i],
                      high = head[i + half];
          head[i] = round(config_.rope_scale * (low * std::cos(angle) - high * std::sin(angle)));
          head[i + half] = round(config_.rope_scale * (high * std::cos(angle) + low * std::sin(angle)));
        }
    return x;
  }

  /// e4m3 has four significant bits, and steps of at least 2^-9.
  Rows cached(Rows rows) const {
    if (!fp8_cache_) return rows;
    for (Row& row : rows)
      for (float& value : row) {
        const int step = std::max(std::ilogb(value), -6) - 3;
        value = std::clamp(std::ldexp(std::nearbyint(std::ldexp(value, -step)), step), -448.F, 448.F);
      }
    return rows;
  }

  Rows attention(const std::string& prefix, const Rows& x, int window) const {
    const int dim = config_.head_dim, width = config_.heads * dim, kv_width = config_.kv_heads * dim;
    const Rows q = rotated(prefix + "q_norm", linear(prefix + "q_proj", x, width, has_biases_));
    const Rows k = cached(rotated(prefix + "k_norm", linear(prefix + "k_proj", x, kv_width, has_biases_)));
    const Rows v = cached(linear(prefix + "v_proj", x, kv_width, has_biases_));
    Rows mixed(x.size(), Row(width));
    for (int row = 0; row < std::ssize(x); ++row)
      for (int col = 0; col < width; col += dim) {
        const int kv_col = col / dim / (config_.heads / config_.kv_heads) * dim;
        const int first = window > 0 ? std::max(0, row + 1 - window) : 0;
        Row scores;
        for (int key = first; key <= row; ++key)
          scores.push_back(std::transform_reduce(&q[row][col], &q[row][col] + dim, &k[key][kv_col], 0.0F) /
                           std::sqrt(static_cast<float>(dim)));
        const float top = std::ranges::max(scores);
        float total = 0, *out = &mixed[row][col];
        for (float& score : scores) total += score = std::exp(score - top);
        for (int key = first; key <= row; ++key)
          for (int i = 0; i < dim; ++i) out[i] += round(scores[key - first] / total) * v[key][kv_col + i];
        for (int i = 0; i < dim; ++i) out[i] = round(out[i]);
      }
    return linear(prefix + "o_proj", mixed, config_.hidden, has_biases_);
  }

  Rows mlp(const std::string& prefix, const Rows& x) const {
    const Rows gate = linear(prefix + "gate_proj", x, config_.inner, has_biases_);
    Rows inner = linear(prefix + "up_proj", x, config_.inner, has_biases_);
    for (size_t row = 0; row < x.size(); ++row)
      for (int col = 0; col < config_.inner; ++col)
        inner[row][col] = round(inner[row][col] * round(gate[row][col] / (1 + std::exp(-gate[row][col]))));
    return linear(prefix + "down_proj", inner, config_.hidden, has_biases_);
  }

  const ModelConfig& config_;
  const WeightSource& weights_;
  Precision precision_;
  bool fp8_cache_;
  bool has_biases_;
};

/// No family has both Llama's biases and a window.
graph::Value windowed_llama(const graph::Module& root, const graph::Config& c, const graph::Value& tokens) {
  const bool bias = c.flag("mlp_bias");
  return decoder(root, c, tokens, [&](const graph::Module& m, int index, graph::Value x) {
    const int window = index % 2 == 0 ? c.integer("window") : 0;
    x = x + self_attention(m["self_attn"], c, m["input_layernorm"].rms_norm(x, c.eps), {bias, bias, window});
    return x + gated_mlp(m["mlp"], c, m["post_attention_layernorm"].rms_norm(x, c.eps), bias);
  });
}

}  // namespace

ModelSource tiny_model(const TinyShape& s) {
  graph::register_family({.model_type = "windowed_llama", .logits = windowed_llama});
  const std::string text = fmt::format(
      R"({{"model_type": "{}", "vocab_size": {}, "hidden_size": {}, "intermediate_size": {},
           "num_hidden_layers": {}, "num_attention_heads": {}, "num_key_value_heads": {}, "head_dim": {},
           "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "tie_word_embeddings": {},
           "attention_bias": {}, "mlp_bias": {}, "window": {}}})",
      s.window > 0 ? "windowed_llama" : s.family, s.vocab, s.hidden, s.inner, s.layers, s.heads, s.kv_heads,
      s.head_dim, s.tied, s.bias, s.bias, s.window);
  return {parse_config(JsonValue::parse(text, "a tiny model")), std::make_shared<RandomWeights>(7)};
}

std::vector<Token> random_tokens(int count, int vocab, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % vocab);
  return tokens;
}

std::vector<float> plain_logits(const ModelSource& model, std::span<const Token> tokens, Precision precision,
                                bool fp8_cache) {
  std::vector<float> all;
  for (const Row& row : PlainModel(model, precision, fp8_cache).logits(tokens))
    all.insert(all.end(), row.begin(), row.end());
  return all;
}

double relative_error(std::span<const float> got, std::span<const float> expected) {
  if (got.size() != expected.size()) return INFINITY;
  double difference = 0, size = 0;
  for (size_t i = 0; i < got.size(); ++i)
    difference += std::pow(got[i] - expected[i], 2), size += std::pow(expected[i], 2);
  return std::isnan(difference) ? INFINITY : std::sqrt(difference / size);
}

}  // namespace vdcores::testing
