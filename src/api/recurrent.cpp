#include "vdcores/recurrent.h"

#include <cmath>
#include <utility>

#include "api/builder.h"
#include "base/require.h"

namespace vdcores::graph {
namespace {

delta::Shape checked_shape(const std::string& name, const DeltaRuleOptions& options) {
  constexpr int kMostHeads = 1024;
  const auto [key_heads, value_heads, key_dim, value_dim, taps, eps] = options;
  require(key_heads > 0 && value_heads > 0 && value_heads <= kMostHeads && value_heads % key_heads == 0,
          "{}: the value heads must be a multiple of the key heads, up to {}, not {} of {}", name, kMostHeads,
          value_heads, key_heads);
  for (const int dim : {key_dim, value_dim})
    require(dim > 0 && dim <= delta::kDim && dim % kWeightGroup == 0,
            "{}: a head's key and value must have a multiple of {} columns, up to {}, not {}", name,
            kWeightGroup, delta::kDim, dim);
  require(taps > 0 && taps <= delta::kTaps, "{}: the convolution must have 1 to {} taps, not {}", name,
          delta::kTaps, taps);
  require(eps >= 0 && std::isfinite(eps), "{}: eps must be 0 or more, not {}", name, eps);
  const auto narrow = [](int size) { return static_cast<int16_t>(size); };
  return {narrow(key_heads), narrow(value_heads), narrow(key_dim), narrow(value_dim), narrow(taps)};
}

const WeightSpec& spec_of(const Builder& builder, const std::string& op, const Value& weight, int rows,
                          int cols) {
  const auto* stored = builder.graph[builder.id_of(weight, op)].as<ir::Weight>();
  require(stored != nullptr && stored->spec.offset == 0 && weight.rows() == rows && weight.cols() == cols,
          "{}: '{}' must be a weight of {} x {}", op, weight.name(), rows, cols);
  return stored->spec;
}

/// The gain, A_log and dt_bias in one row.
Value constants_of(Builder& builder, const std::string& op, const DeltaRuleWeights& weights,
                   const delta::Shape& shape) {
  WeightSpec row;
  for (const auto& [part, cols] : {std::pair{weights.gain, shape.value_dim},
                                   {weights.a_log, shape.value_heads},
                                   {weights.dt_bias, shape.value_heads}})
    row.parts.push_back(spec_of(builder, op, part, 1, cols).parts.front());
  return builder.append({builder.free_name(op + ".constants"), ir::Weight{row}, {}, row.layout()});
}

/// For each value head in turn, the rows of its query, key and value. A task then looks none of them up.
Value taps_by_head(Builder& builder, const std::string& op, const Value& taps, const delta::Shape& shape) {
  const WeightPart all = spec_of(builder, op, taps, shape.convolved_cols(), shape.taps).parts.front();
  WeightSpec spec{.parts = {}, .cols = shape.taps};
  for (int head = 0; head < shape.value_heads; ++head)
    for (int part = 0; part < delta::kConvolved; ++part)
      spec.parts.push_back(
          {all.name, shape.dim_of(part), all.first_row + shape.col_of(part, head), all.rows_of_tensor()});
  return builder.append({builder.free_name(op + ".taps"), ir::Weight{spec}, {}, spec.layout()});
}

/// A graph's state is known by a copy of it, which this operator does without.
Value blocks_of(Builder& builder, const std::string& op, const Value& state, const delta::Shape& shape) {
  ir::Id id = builder.id_of(state, op);
  if (builder.graph[id].is<ir::Copy>()) id = builder.graph[id].inputs[0];
  const ir::Node& node = builder.graph[id];
  require(
      node.is<ir::State>() && node.layout.dtype == DType::kF32 && node.layout.cols == shape.block_floats(),
      "{}: '{}' must be a state of f32, with {} columns", op, state.name(), shape.block_floats());
  return builder.value_of(id);
}

}  // namespace

int delta_rule_state_cols(const DeltaRuleOptions& options) {
  return checked_shape(ir::DeltaRule::kName, options).block_floats();
}

Value delta_rule(const Value& qkv, const Value& z, const Value& b, const Value& a,
                 const DeltaRuleWeights& weights, const Value& state, const DeltaRuleOptions& options,
                 const std::string& name) {
  const std::string op = name.empty() ? ir::DeltaRule::kName : name;
  Builder& builder =
      Builder::of(op, {qkv, z, b, a, weights.taps, weights.a_log, weights.dt_bias, weights.gain, state}, 9);
  const delta::Shape shape = checked_shape(op, options);
  const int heads = shape.value_heads;
  for (const auto& [value, cols] :
       {std::pair{qkv, shape.convolved_cols()}, {z, heads * shape.value_dim}, {b, heads}, {a, heads}})
    require(value.rows() == qkv.rows() && value.cols() == cols,
            "{}: '{}' must have a row of {} for each token", op, value.name(), cols);
  const Value taps = taps_by_head(builder, op, weights.taps, shape),
              blocks = blocks_of(builder, op, state, shape),
              constants = constants_of(builder, op, weights, shape);

  // A task has few ports, so what belongs together comes side by side. Sibling products then merge.
  const Value gates = concat({b, a}), inputs = concat({qkv, z});
  return builder.apply(name, ir::DeltaRule{shape, options.eps}, {inputs, blocks, gates, taps, constants});
}

Value gated_delta_rule(const Module& m, const Value& qkv, const Value& z, const Value& b, const Value& a,
                       const DeltaRuleOptions& options) {
  Builder& builder = Builder::of(m.name(), {qkv, z, b, a}, 4);
  const delta::Shape shape = checked_shape(m.name(), options);
  require(qkv.rows() == kAnyRows, "{}: '{}' must have a row for each token", m.name(), qkv.name());
  const DeltaRuleWeights weights{m["conv1d"].matrix("weight", shape.convolved_cols(), shape.taps),
                                 m.row("A_log", shape.value_heads), m.row("dt_bias", shape.value_heads),
                                 m.row("norm.weight", shape.value_dim)};
  const Value blocks =
      builder.append({m["state"].name(), ir::State{}, {}, {DType::kF32, 1, shape.block_floats()}});
  return delta_rule(qkv, z, b, a, weights, blocks, options, m["delta_rule"].name());
}

Value causal_conv(const Module& m, const Value& x, int taps) {
  require(taps > 0, "{}: a convolution needs a tap", m.name());
  const Value weights = transpose(m.matrix("weight", x.cols(), taps));
  Value earlier = x, sum = x * slice(weights, 0, taps - 1, taps);
  for (int tap = taps - 2; tap >= 0; --tap) {
    earlier = m[tap].previous(earlier);
    sum = sum + earlier * slice(weights, 0, tap, tap + 1);
  }
  return sum;
}

}  // namespace vdcores::graph
