#include "vdcores/experts.h"

#include <cmath>
#include <numbers>

#include "api/builder.h"
#include "base/require.h"
#include "ops/linear/linear.h"

namespace vdcores::graph {
namespace {

constexpr int kMostExperts = 1024, kMostChosenExperts = 32;

vdcores::experts::Gate gate_of(const std::string& op, const ExpertOptions& options) {
  const bool is_gelu = options.activation == Function::kGeluTanh;
  require(is_gelu || options.activation == Function::kSilu, "{}: the activation must be silu or gelu_tanh",
          op);
  require(std::isfinite(options.sharpness) && (!is_gelu || options.sharpness == 1),
          "{}: the sharpness must be finite, and 1 for gelu_tanh, not {}", op, options.sharpness);
  require(options.limit >= 0 && std::isfinite(options.up_offset),
          "{}: the limit must be 0 or more and up_offset finite, not {} and {}", op, options.limit,
          options.up_offset);
  // (1 + tanh(z)) / 2 is sigmoid(2 * z).
  constexpr float kGeluSlope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  return {is_gelu ? kGeluSlope : options.sharpness, is_gelu ? kGeluSlope * 0.044715F : 0,
          options.limit > 0 ? options.limit : INFINITY, options.up_offset};
}

/// One weight of these, whose rows alternate as a gated product wants them. A bias gets a row for each tile
/// of its product, so that loads can pick them alike.
Value stack_of(Builder& builder, const std::string& op, const std::vector<Value>& parts, int rows, int cols) {
  WeightSpec spec{.cols = cols, .runs = parts.size() > 1 ? rows / kGateRun : 1};
  std::vector<std::string> names;
  for (const Value& part : parts) {
    require(static_cast<bool>(part), "{}: needs the biases of both gate and up, or of neither", op);
    const auto* stored = builder.graph[builder.id_of(part, op)].as<ir::Weight>();
    require(stored != nullptr && stored->spec.offset == 0,
            "{}: '{}' must be a weight, which compiling can rearrange", op, part.name());
    require(stored->spec.cols == cols && stored->spec.rows() == rows,
            "{}: '{}' is {} x {}, and should be {} x {}", op, part.name(), part.rows(), part.cols(),
            cols > 0 ? rows : 1, cols > 0 ? cols : rows);
    require(names.empty() || stored->spec.format == spec.format,
            "{}: gate and up must have the same quantization", op);
    spec.format = stored->spec.format;
    spec.parts.push_back(stored->spec.parts.front());
    names.push_back(part.name());
  }
  const std::string name =
      (parts.size() > 1 ? ir::joined_name(names) : names.front()) + (cols > 0 ? "" : ".tiles");
  if (const auto known = builder.names.find(name); known != builder.names.end())
    if (const auto* same = builder.graph[known->second].as<ir::Weight>();
        same != nullptr && same->spec == spec)
      return builder.value_of(known->second);
  return builder.append(
      {builder.free_name(name),
       ir::Weight{spec},
       {},
       cols > 0 ? spec.layout() : Layout{DType::kBf16, spec.rows() / kWeightGroup, kWeightGroup}});
}

}  // namespace

Value experts(const Value& x, const Value& logits, const ExpertWeights& weights, const ExpertOptions& options,
              const std::string& name) {
  const std::string op = name.empty() ? ir::Experts::kName : name;
  Builder& builder = Builder::of(op, {x, logits, weights.gate, weights.up, weights.down}, 5);
  const int count = logits.cols(), hidden = x.cols(), inner = weights.down.cols();
  require(count > 0 && count <= kMostExperts && logits.rows() == x.rows(),
          "{}: '{}' must have a row for each of '{}', and a column for each of up to {} experts", op,
          logits.name(), x.name(), kMostExperts);
  require(options.chosen > 0 && options.chosen <= lesser(count, kMostChosenExperts),
          "{}: each row must choose 1 to {} experts, not {}", op, lesser(count, kMostChosenExperts),
          options.chosen);
  require(hidden > 0 && inner > 0 && hidden % kWeightGroup == 0 && inner % kWeightGroup == 0 &&
              2 * int64_t{count} * greater(hidden, inner) <= INT32_MAX,
          "{}: cannot have {} experts from {} columns to {}; both must be multiples of {}", op, count, hidden,
          inner, kWeightGroup);
  require(!options.scales || (options.scales.rows() == 1 && options.scales.cols() == count),
          "{}: the scales must be one row of {}", op, count);
  require(options.logit_scale > 0 && std::isfinite(options.logit_scale),
          "{}: logit_scale must be positive, not {}", op, options.logit_scale);
  const ir::Experts node{options.chosen, options.renormalize, options.logit_scale, gate_of(op, options)};

  using enum ir::Experts::Place;
  std::vector<Value> operands(kPlaces);
  operands[kX] = x, operands[kLogits] = logits, operands[kScales] = options.scales;
  operands[kGateUp] = stack_of(builder, op, {weights.gate, weights.up}, count * inner, hidden);
  operands[kDown] = stack_of(builder, op, {weights.down}, count * hidden, inner);
  if (weights.gate_bias || weights.up_bias)
    operands[kGateUpBias] = stack_of(builder, op, {weights.gate_bias, weights.up_bias}, count * inner, 0);
  if (weights.down_bias) operands[kDownBias] = stack_of(builder, op, {weights.down_bias}, count * hidden, 0);
  return builder.apply(name, node, operands);
}

// The tensors' names are those under which checkpoint/stacked_experts.h shows them.
Value expert_mlps(const Module& m, const Value& x, const Value& logits, int inner,
                  const ExpertOptions& options, bool bias) {
  const auto all = [&](int rows) {
    return static_cast<int>(lesser<int64_t>(int64_t{logits.cols()} * rows, INT32_MAX));
  };
  const Module gate = m["*.gate_proj"], up = m["*.up_proj"], down = m["*.down_proj"];
  ExpertWeights weights{gate.matrix("weight", all(inner), x.cols()),
                        up.matrix("weight", all(inner), x.cols()),
                        down.matrix("weight", all(x.cols()), inner)};
  if (bias) {
    weights.gate_bias = gate.row("bias", all(inner));
    weights.up_bias = up.row("bias", all(inner));
    weights.down_bias = down.row("bias", all(x.cols()));
  }
  return experts(x, logits, weights, options, Builder::of(m.name(), {x}, 1).free_name(m.name()));
}

}  // namespace vdcores::graph
