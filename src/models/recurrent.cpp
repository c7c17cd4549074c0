#include "vdcores/recurrent.h"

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
  const auto narrow = [](int size) { return static_cast<int16_t>(size); };
  return {narrow(key_heads), narrow(value_heads), narrow(key_dim), narrow(value_dim), narrow(taps)};
}

}  // namespace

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

Value gated_delta_rule(const Module& m, const Value& qkv, const Value& z, const Value& b, const Value& a,
                       const DeltaRuleOptions& options) {
  Builder& builder = Builder::of(m.name(), {qkv, z, b, a}, 4);
  const delta::Shape shape = checked_shape(m.name(), options);
  const int heads = shape.value_heads;
  for (const auto& [value, cols] :
       {std::pair{qkv, shape.convolved_cols()}, {z, heads * shape.value_dim}, {b, heads}, {a, heads}})
    require(value.rows() == kAnyRows && value.cols() == cols, "{}: '{}' must have a row of {} for each token",
            m.name(), value.name(), cols);

  // A task has few ports, so what belongs together comes side by side. Sibling products then merge.
  const Value gates = concat({b, a}), inputs = concat({qkv, z});
  const WeightSpec rows{
      {{m["norm.weight"].name(), shape.value_dim}, {m["A_log"].name(), heads}, {m["dt_bias"].name(), heads}}};
  const Value constants =
      builder.append({m["norm+A_log+dt_bias"].name(), ir::Weight{rows}, {}, rows.layout()});
  const Value taps = m["conv1d"].matrix("weight", qkv.cols(), shape.taps);
  const Value blocks =
      builder.append({m["state"].name(), ir::State{}, {}, {DType::kF32, 1, shape.block_floats()}});
  return builder.apply(m["delta_rule"].name(), ir::DeltaRule{shape, options.eps},
                       {inputs, blocks, gates, taps, constants});
}

}  // namespace vdcores::graph
