#include "checkpoint/rope.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

namespace vdcores {
namespace {

constexpr double kDefaultTheta = 10000;
constexpr double kTurn = 2 * std::numbers::pi;

JsonValue either(const JsonValue& preferred, const JsonValue& other) {
  return preferred || !other ? preferred : other;
}

// In float, like the reference: at position 100,000 the last bit of a frequency is a visible angle.
std::vector<float> plain_frequencies(double theta, int head_dim) {
  std::vector<float> frequencies;
  for (int i = 0; i < head_dim; i += 2) {
    frequencies.push_back(1 / std::pow(static_cast<float>(theta), static_cast<float>(i) / head_dim));
  }
  return frequencies;
}

/// Every scaling divides some of the frequencies by a factor; `share` runs from 0 (kept) to 1 (divided).
void slow_down(float& frequency, double factor, double share) {
  frequency = static_cast<float>(frequency * std::lerp(1.0, 1 / factor, std::clamp(share, 0.0, 1.0)));
}

void extend_positions(ModelConfig& config, double positions) {
  config.max_positions =
      static_cast<int>(std::clamp<double>(positions, config.max_positions, std::numeric_limits<int>::max()));
}

void scale_linear(const JsonValue& rope, ModelConfig& config) {
  const double factor = rope["factor"].positive_number();
  for (float& frequency : config.rope_frequencies) slow_down(frequency, factor, 1);
  extend_positions(config, config.max_positions * factor);
}

void scale_llama3(const JsonValue& rope, double trained_positions, ModelConfig& config) {
  const double factor = rope["factor"].positive_number();
  const double low = rope["low_freq_factor"].positive_number();
  const double high = rope["high_freq_factor"].positive_number();
  if (high < low) rope["high_freq_factor"].reject("it must be at least low_freq_factor");
  for (float& frequency : config.rope_frequencies) {
    const double turns = trained_positions * frequency / kTurn;
    slow_down(frequency, factor, turns <= low ? 1 : (high - turns) / (high - low));
  }
}

// To the reference, a zero in these keys means that they are not set.
double nonzero_or(const JsonValue& value, double fallback) {
  return value && value.number() != 0 ? value.positive_number() : fallback;
}

double yarn_attention_factor(const JsonValue& rope, double factor) {
  const auto magnitude = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double weight = nonzero_or(rope["mscale"], 0);
  const double all_dim_weight = nonzero_or(rope["mscale_all_dim"], 0);
  return rope["attention_factor"].positive_number_or(
      weight != 0 && all_dim_weight != 0 ? magnitude(weight) / magnitude(all_dim_weight) : magnitude(1));
}

void scale_yarn(const JsonValue& rope, double theta, double trained_positions, ModelConfig& config) {
  const double factor = rope["factor"].positive_number_or(config.max_positions / trained_positions);
  const auto pair_that_makes = [&](double turns) {
    return config.head_dim * std::log(trained_positions / (turns * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_that_makes(nonzero_or(rope["beta_fast"], 32));
  double last = pair_that_makes(nonzero_or(rope["beta_slow"], 1));
  if (rope["truncate"].boolean_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, config.head_dim - 1.0);
  const double ramp = first == last ? 0.001 : last - first;
  for (int pair = 0; pair < config.head_dim / 2; ++pair) {
    slow_down(config.rope_frequencies[pair], factor, (pair - first) / ramp);
  }
  config.rope_scale = static_cast<float>(yarn_attention_factor(rope, factor));
  extend_positions(config, trained_positions * factor);
}

}  // namespace

void read_rope(const JsonValue& json, ModelConfig& config) {
  const JsonValue older = json["rope_scaling"];
  const JsonValue rope = older && !older.members().empty() ? older : json["rope_parameters"];
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (rope[layer_type]) rope[layer_type].reject("RoPE that differs between layers is not supported");
  }
  const JsonValue rotated_share = either(rope["partial_rotary_factor"], json["partial_rotary_factor"]);
  if (rotated_share && rotated_share.number() != 1) rotated_share.reject("only whole heads can be rotated");

  const JsonValue stated_theta = either(rope["rope_theta"], json["rope_theta"]);
  const double theta = stated_theta.positive_number_or(kDefaultTheta);
  if (theta <= 1) stated_theta.reject("it must be greater than 1");
  config.rope_frequencies = plain_frequencies(theta, config.head_dim);

  const double trained_positions =
      either(json["original_max_position_embeddings"], rope["original_max_position_embeddings"])
          .positive_number_or(config.max_positions);
  const JsonValue stated_type = either(rope["rope_type"], rope["type"]);
  const std::string type = stated_type ? stated_type.string() : "default";
  if (type == "linear") {
    scale_linear(rope, config);
  } else if (type == "llama3") {
    scale_llama3(rope, trained_positions, config);
  } else if (type == "yarn") {
    scale_yarn(rope, theta, trained_positions, config);
  } else if (type != "default") {
    stated_type.reject("the supported types are default, linear, llama3 and yarn");
  }
}

}  // namespace vdcores
