#include "models/scope.h"

#include "ops/attention/attention.h"
#include "ops/gather_rows.h"
#include "ops/plugin.h"

namespace vdcores {

std::string Scope::joined_name(const std::vector<WeightPart>& parts) const {
  std::string name = prefix_;
  for (const WeightPart& part : parts) name.append(&part == parts.data() ? "" : "+").append(part.name);
  return name;
}

Value Scope::weight(const std::vector<WeightPart>& parts, const char* suffix, int cols, int runs) const {
  WeightSpec spec{parts, cols, runs};
  for (WeightPart& part : spec.parts) {
    require(part.rows % runs == 0, "{}{} has {} rows, which do not divide into {} runs", prefix_, part.name,
            part.rows, runs);
    part.name = prefix_ + part.name + suffix;
  }
  return model_->weight(joined_name(parts) + suffix, spec);
}

Value Scope::embed(const WeightPart& table, int cols) const {
  return gather_rows(model_->graph(), prefix_ + table.name, weight({table}, ".weight", cols, 1),
                     model_->format().tokens, model_->shape().rows);
}

Value Scope::gain(const std::string& name, int size) const { return weight({{name, size}}, ".weight", 0, 1); }

Value Scope::linear(Value x, const std::vector<WeightPart>& parts, const ProjectionOptions& options) const {
  const int runs = options.gate ? ceil_div(parts.front().rows, kGateRun) : options.runs;
  const Value bias = options.bias ? weight(parts, ".bias", 0, runs) : Value{};
  const Value matrix = weight(parts, ".weight", x.cols, runs);
  // A model in bf16 rounds each product anyway.
  const LinearOptions resolved{options.norm, bias, options.gate, options.add, true};
  // The root's only product is the head, which adapters leave alone. Its weight may be the embeddings'.
  if (prefix_.empty()) return plugin().linear(model_->graph(), "lm_head", x, matrix, resolved);
  const std::string name = joined_name(parts);
  Projection projection{name.substr(prefix_.size()), {parts, x.cols, runs}};
  for (WeightPart& part : projection.weight.parts) part.name.insert(0, prefix_);
  return model_->project(name, projection, x, matrix, resolved);
}

Value Scope::attention(Value qkv, int layer, const HeadNorms& norms) const {
  const ModelConfig& config = model_->config();
  return plugin().attention(model_->graph(), prefix_ + "attention", qkv, model_->attention_plan(layer),
                            {model_->cache(layer), model_->rope_frequencies(), config.rope_scale,
                             norms.q_gain, norms.k_gain, config.eps});
}

}  // namespace vdcores
