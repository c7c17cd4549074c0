#include "sampling/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

namespace vdcores::testing {

std::vector<double> reference_scores(std::span<const float> logits, const SamplingParams& params,
                                     std::span<const Token> prompt, std::span<const Token> reply) {
  std::vector<double> scores(logits.begin(), logits.end());
  for (double& score : scores)
    if (std::isnan(score)) score = -std::numeric_limits<double>::infinity();
  for (const auto& [token, bias] : params.logit_bias) scores[token] += bias;
  std::map<Token, int> in_reply;
  for (const Token token : prompt) in_reply[token] = 0;
  for (const Token token : reply) ++in_reply[token];
  for (const auto& [token, count] : in_reply) {
    double& score = scores[token];
    score = score > 0 ? score / params.repetition_penalty : score * params.repetition_penalty;
    if (count > 0) score -= params.presence_penalty + count * double{params.frequency_penalty};
  }
  return scores;
}

std::vector<Token> sorted_tokens(std::span<const double> scores) {
  std::vector<Token> tokens(scores.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::ranges::sort(tokens, {}, [&](Token token) { return std::pair(-scores[token], token); });
  return tokens;
}

std::vector<double> reference_distribution(std::span<const double> scores, const SamplingParams& params) {
  const std::vector<Token> order = sorted_tokens(scores);
  std::vector<double> weights;
  for (const Token token : order)
    weights.push_back(std::exp((scores[token] - scores[order[0]]) / params.temperature));
  const auto keep = [&](size_t count) {
    while (count < weights.size() && scores[order[count]] == scores[order[count - 1]]) ++count;
    weights.resize(count);
  };
  const auto total = [&] { return std::accumulate(weights.begin(), weights.end(), 0.0); };

  if (params.top_k > 0) keep(params.top_k);
  if (params.top_p < 1) {
    size_t count = 0;
    for (double left = params.top_p * total(); left > 0; ++count) left -= weights[count];
    keep(count);
  }
  std::erase_if(weights, [&](double weight) { return weight < params.min_p; });

  std::vector<double> probabilities(scores.size());
  const double sum = total();
  for (size_t place = 0; place < weights.size(); ++place) probabilities[order[place]] = weights[place] / sum;
  return probabilities;
}

}  // namespace vdcores::testing
