#include <numeric>
#include <utility>

#include "api/builder.h"
#include "api/tensors.h"
#include "base/require.h"
#include "ops/attention/records.h"
#include "vdcores/family.h"

namespace vdcores::graph {
namespace {

/// One node, however often it is asked for.
Value stored(Builder& builder, const std::string& name, const WeightSpec& spec) {
  const auto known = builder.names.find(name);
  if (known == builder.names.end()) return builder.append({name, ir::Weight{spec}, {}, spec.layout()});
  const auto* weight = builder.graph[known->second].as<ir::Weight>();
  require(weight != nullptr && weight->spec == spec, "the family asks for '{}' in two shapes", name);
  return builder.value_of(known->second);
}

}  // namespace

Module Module::operator[](const std::string& child) const {
  return {builder_, name_.empty() ? child : name_ + "." + child};
}

Value Module::matrix(const std::string& tensor, int rows, int cols) const {
  const std::string name = (*this)[tensor].name_;
  check_shape(name, rows, cols);
  return stored(*builder_, name, {{{name, rows}}, cols});
}

Value Module::row(const std::string& tensor, int cols, float offset) const {
  const std::string name = (*this)[tensor].name_;
  check_shape(name, 1, cols);
  return stored(*builder_, name, {.parts = {{name, cols}}, .offset = offset});
}

Value Module::embed(const Value& tokens, int vocab, int cols) const {
  return gather(matrix("weight", vocab, cols), tokens, builder_->free_name(name_));
}

Value Module::linear(const Value& x, int cols, bool bias) const {
  const Value y = graph::linear(x, matrix("weight", cols, x.cols()), {}, builder_->free_name(name_));
  return bias ? y + row("bias", cols) : y;
}

std::vector<Value> Module::linears(const Value& x, const std::vector<int>& widths) const {
  const std::string tensor = (*this)["weight"].name_;
  const int64_t rows = std::accumulate(widths.begin(), widths.end(), int64_t{0});
  require(rows <= INT32_MAX, "'{}' cannot have {} rows", tensor, rows);
  std::vector<Value> products;
  products.reserve(widths.size());
  for (int first = 0; const int width : widths) {
    check_shape(tensor, width, x.cols());
    const Module part = (*this)[static_cast<int>(products.size())];
    const WeightSpec spec{{{tensor, width, std::exchange(first, first + width), static_cast<int>(rows)}},
                          x.cols()};
    products.push_back(
        graph::linear(x, stored(*builder_, part["weight"].name_, spec), {}, builder_->free_name(part.name_)));
  }
  return products;
}

Value Module::rms_norm(const Value& x, float eps, float gain_offset) const {
  return graph::rms_norm(x, row("weight", x.cols(), gain_offset), eps, builder_->free_name(name_));
}

Value Module::head_norm(const Value& x, int head_dim, float eps, float gain_offset) const {
  return graph::head_norm(x, row("weight", head_dim, gain_offset), eps, builder_->free_name(name_));
}

// A state has room for one page or block here. Each program gives it what the engine has.
Value Module::attend(const Value& q, const Value& k, const Value& v, const AttendOptions& options) const {
  const Value cache = builder_->append({builder_->free_name((*this)["kv_cache"].name_),
                                        ir::State{{.form = Form::kPaged}},
                                        {},
                                        {DType::kBf16, kPageRows, 2 * k.cols(), kPageRows}});
  return graph::attend(q, k, v, cache, options, builder_->free_name((*this)["attention"].name_));
}

Value Module::previous(const Value& x) const {
  require(x.rows() == kAnyRows && x.cols() > 0, "{}: '{}' must have a row for each token", name_, x.name());
  const Value block = builder_->append(
      {builder_->free_name((*this)["last_row"].name_), ir::State{}, {}, {DType::kF32, 1, x.cols()}});
  return builder_->apply(builder_->free_name((*this)["previous"].name_), ir::Previous{}, {x, block});
}

}  // namespace vdcores::graph
