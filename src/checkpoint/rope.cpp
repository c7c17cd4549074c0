#include "checkpoint/rope.h"

#include <fmt/format.h>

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
std::vector<float> plain_frequencies(double theta, int dim) {
  std::vector<float> frequencies;
  for (int i = 0; i < dim; i += 2) {
    frequencies.push_back(1 / std::pow(static_cast<float>(theta), static_cast<float>(i) / dim));
  }
  return frequencies;
}

/// Every scaling divides some of the frequencies by a factor; `share` runs from 0 (kept) to 1 (divided).
void slow_down(float& frequency, double factor, double share) {
  frequency = static_cast<float>(frequency * std::lerp(1.0, 1 / factor, std::clamp(share, 0.0, 1.0)));
}

void extend_positions(RopeSettings& to, double positions) {
  to.max_positions =
      static_cast<int>(std::clamp<double>(positions, to.max_positions, std::numeric_limits<int>::max()));
}

void limit_positions(RopeSettings& to, double positions) {
  to.max_positions = static_cast<int>(std::clamp<double>(positions, 1, to.max_positions));
}

void scale_linear(const JsonValue& rope, RopeSettings& to) {
  const double factor = rope["factor"].positive_number();
  for (float& frequency : to.frequencies) slow_down(frequency, factor, 1);
  extend_positions(to, to.max_positions * factor);
}

void scale_llama3(const JsonValue& rope, double trained_positions, RopeSettings& to) {
  const double factor = rope["factor"].positive_number();
  const double low = rope["low_freq_factor"].positive_number();
  const double high = rope["high_freq_factor"].positive_number();
  if (high < low) rope["high_freq_factor"].reject("it must be at least low_freq_factor");
  for (float& frequency : to.frequencies) {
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

void scale_yarn(const JsonValue& rope, double theta, double trained_positions, RopeSettings& to) {
  const double factor = rope["factor"].positive_number_or(to.max_positions / trained_positions);
  const auto dim = static_cast<int>(2 * to.frequencies.size());
  const auto pair_that_makes = [&](double turns) {
    return dim * std::log(trained_positions / (turns * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_that_makes(nonzero_or(rope["beta_fast"], 32));
  double last = pair_that_makes(nonzero_or(rope["beta_slow"], 1));
  if (rope["truncate"].boolean_or(true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, dim - 1.0);
  const double ramp = first == last ? 0.001 : last - first;
  for (int pair = 0; pair < dim / 2; ++pair) {
    slow_down(to.frequencies[pair], factor, (pair - first) / ramp);
  }
  to.scale = static_cast<float>(yarn_attention_factor(rope, factor));
  extend_positions(to, trained_positions * factor);
}

/// Each pair has a divisor for short sequences, and another for long ones.
void scale_longrope(const JsonValue& rope, double trained_positions, RopeSettings& to) {
  const auto divided_by = [&](const JsonValue& stated) {
    const std::vector<JsonValue> divisors = stated.items();
    std::vector<float> frequencies = to.frequencies;
    if (divisors.size() != frequencies.size())
      stated.reject(fmt::format("it has {} entries for {} pairs", divisors.size(), frequencies.size()));
    for (size_t pair = 0; pair < divisors.size(); ++pair)
      slow_down(frequencies[pair], divisors[pair].positive_number(), 1);
    return frequencies;
  };
  const double factor = rope["factor"].positive_number_or(to.max_positions / trained_positions);
  to.scale = static_cast<float>(rope["attention_factor"].positive_number_or(
      factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(std::max(trained_positions, 2.0)))));
  to.long_context = {divided_by(rope["long_factor"]), to.max_positions};
  to.frequencies = divided_by(rope["short_factor"]);
  limit_positions(to, trained_positions);
}

/// The frequencies of a whole head, of which only the first share turn.
void scale_proportional(const JsonValue& rope, double share, RopeSettings& to) {
  const double factor = rope["factor"].positive_number_or(1);
  const auto turning = static_cast<size_t>(share * static_cast<double>(to.frequencies.size()));
  for (size_t pair = 0; pair < to.frequencies.size(); ++pair)
    to.frequencies[pair] = pair < turning ? static_cast<float>(to.frequencies[pair] / factor) : 0;
}

bool differs_between_layers(const JsonValue& json) {
  return static_cast<bool>(json.defaults()["rope_parameters"]["sliding_attention"]);
}

struct Stated {
  JsonValue rope, theta;
};

/// In the newer spelling or the older, where the scaling is that of the full layers alone.
Stated stated_rope(const JsonValue& json, bool is_sliding) {
  const JsonValue older = json["rope_scaling"], newer = json["rope_parameters"];
  const bool has_older = older && !older.members().empty();
  if (!differs_between_layers(json)) {
    const JsonValue rope = has_older ? older : either(newer, json.defaults()["rope_parameters"]);
    for (const char* layer_type : {"full_attention", "sliding_attention"})
      if (rope[layer_type]) rope[layer_type].reject("this family has one RoPE for all layers");
    return {rope, either(rope["rope_theta"], json["rope_theta"])};
  }
  for (const char* key : {"rope_type", "type", "rope_theta"})
    if (newer[key]) newer[key].reject("it belongs under full_attention or sliding_attention");
  if (has_older && !older["rope_type"]) older["rope_type"].reject("this family needs it, under that name");
  const JsonValue own =
      either(newer, json.defaults()["rope_parameters"])[is_sliding ? "sliding_attention" : "full_attention"];
  const JsonValue rope = has_older && !is_sliding ? older : own;
  return {rope, either(either(rope["rope_theta"], own["rope_theta"]),
                       json[is_sliding ? "rope_local_base_freq" : "rope_theta"])};
}

}  // namespace

RopeSettings read_rope(const JsonValue& json, int head_dim, bool is_sliding) {
  constexpr int kUsualPositions = 2048;
  const JsonValue stated_positions = json["max_position_embeddings"];
  const auto positions = static_cast<int>(
      stated_positions ? stated_positions.integer(1, std::numeric_limits<int>::max()) : kUsualPositions);
  const auto [rope, stated_theta] = stated_rope(json, is_sliding);
  const double theta = stated_theta.positive_number_or(kDefaultTheta);
  if (theta <= 1) stated_theta.reject("it must be greater than 1");
  const JsonValue stated_type = either(rope["rope_type"], rope["type"]);
  const std::string type = stated_type ? stated_type.string() : "default";

  const JsonValue stated_share = either(rope["partial_rotary_factor"], json["partial_rotary_factor"]);
  const double share = stated_share.positive_number_or(1);
  if (share > 1) stated_share.reject("it must be at most 1");
  const int dim = type == "proportional" ? head_dim : static_cast<int>(head_dim * share);
  if (dim != head_dim && json.defaults()["partial_rotary_factor"].is_missing())
    stated_share.reject("this family rotates whole heads");
  if (dim == 0 || dim % 2 != 0) stated_share.reject(fmt::format("{} columns of a head are not pairs", dim));

  RopeSettings result{plain_frequencies(theta, dim), 1, positions};
  const double trained_positions =
      either(json["original_max_position_embeddings"], rope["original_max_position_embeddings"])
          .positive_number_or(positions);
  // Phi-3 has had three names for one thing.
  if (type == "longrope" || type == "su" || (type == "yarn" && rope["short_factor"])) {
    if (differs_between_layers(json)) stated_type.reject("this family cannot take it");
    scale_longrope(rope, trained_positions, result);
  } else if (type == "linear") {
    scale_linear(rope, result);
  } else if (type == "llama3") {
    scale_llama3(rope, trained_positions, result);
  } else if (type == "yarn") {
    scale_yarn(rope, theta, trained_positions, result);
  } else if (type == "proportional") {
    scale_proportional(rope, share, result);
  } else if (type != "default") {
    stated_type.reject("the supported types are default, linear, llama3, yarn, longrope and proportional");
  }
  // Scaling some of the layers does not take the model further.
  if (differs_between_layers(json)) result.max_positions = positions;
  // Growth takes an operator of its own, so it waits until a longer context is asked for.
  if (const double rate = nonzero_or(rope["llama_4_scaling_beta"], 0); rate != 0) {
    const int all_positions = result.max_positions;
    limit_positions(result, trained_positions);
    if (json.defaults()["rope_parameters"]["llama_4_scaling_beta"] && !result.long_context &&
        all_positions > result.max_positions)
      result.long_context = {
          result.frequencies, all_positions, {static_cast<float>(rate), result.max_positions}};
  }
  return result;
}

}  // namespace vdcores
