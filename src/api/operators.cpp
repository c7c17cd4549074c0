// Each public operator: what can be checked of its operands' kinds, and the internal one that it expands to.

#include <algorithm>
#include <cmath>

#include "api/recording.h"
#include "ops/copy.h"
#include "ops/greedy.h"
#include "ops/layer_norm.h"
#include "ops/matmul.h"
#include "ops/plugin.h"
#include "ops/rms_norm.h"
#include "ops/softmax.h"

namespace vdcores::graph {
namespace {

Form form_of(const Value& value) { return value ? Recording::entry_of(value).constant.form : Form::kPlain; }

/// Refuses a value whose rows or columns are in an order that only one operator understands.
void check_ordinary(const std::string& op, const Value& value) {
  if (form_of(value) > Form::kPacked) refuse("{}: '{}' is a gated weight or a KV cache", op, value.name());
}

void check_eps(const std::string& op, float eps) {
  require(eps >= 0 && std::isfinite(eps), "{}: eps must be 0 or more, not {}", op, eps);
}

std::string or_else(const std::string& name, const char* op) { return name.empty() ? op : name; }

}  // namespace

Value linear(const Value& x, const Value& weight, const LinearOptions& options, const std::string& name) {
  check_eps(or_else(name, "linear"), options.eps);
  const Form form = form_of(weight);
  if (weight && form != Form::kPacked && form != Form::kGated)
    refuse("{}: the weight '{}' is not packed; pack it, or use matmul", or_else(name, "linear"),
           weight.name());
  return Recording::add("linear", name, {x, weight, options.rms_gain, options.bias, options.add}, 2,
                        [form, eps = options.eps](Expansion& to, const std::string& as, auto in) {
                          return vdcores::linear(to.graph, as, in[0], in[1],
                                                 {{in[2], eps}, in[3], form == Form::kGated, in[4]});
                        });
}

Value matmul(const Value& a, const Value& b, bool transpose_b, const std::string& name) {
  for (const Value& factor : {a, b}) check_ordinary(or_else(name, "matmul"), factor);
  return Recording::add("matmul", name, {a, b}, 2, [=](Expansion& to, const std::string& as, auto in) {
    return vdcores::matmul(to.graph, as, in[0], in[1], transpose_b);
  });
}

Value rms_norm(const Value& x, const Value& gain, float eps, const std::string& name) {
  check_eps(or_else(name, "rms_norm"), eps);
  return Recording::add("rms_norm", name, {x, gain}, 2, [=](Expansion& to, const std::string& as, auto in) {
    return vdcores::rms_norm(to.graph, as, in[0], in[1], eps);
  });
}

Value layer_norm(const Value& x, const Value& gain, const Value& bias, float eps, const std::string& name) {
  check_eps(or_else(name, "layer_norm"), eps);
  return Recording::add("layer_norm", name, {x, gain, bias}, 2,
                        [=](Expansion& to, const std::string& as, auto in) {
                          return vdcores::layer_norm(to.graph, as, in[0], in[1], in[2], eps);
                        });
}

Value softmax(const Value& x, const std::string& name) {
  return Recording::add("softmax", name, {x}, 1, [](Expansion& to, const std::string& as, auto in) {
    return vdcores::softmax(to.graph, as, in[0]);
  });
}

Value attention(const Value& qkv, const Value& cache, const Value& frequencies,
                const AttentionOptions& options, const std::string& name) {
  const std::string op = or_else(name, "attention");
  require(qkv && cache && frequencies, "{}: an operand is missing", op);
  check_eps(op, options.eps);
  require(form_of(cache) == Form::kPaged, "{}: '{}' is not a KV cache", op, cache.name());
  require(options.kv_heads > 0 && options.heads <= qkv.cols() && options.window >= 0,
          "{}: cannot have {} heads, {} KV heads and a window of {}", op, options.heads, options.kv_heads,
          options.window);
  Recording& recording = Recording::of(qkv);
  require(recording.attention_rows == 0 || recording.attention_rows == qkv.rows(),
          "{}: '{}' has {} rows, but the graph's other attention has {}", op, qkv.name(), qkv.rows(),
          recording.attention_rows);
  for (const Entry& entry : recording.entries)
    for (const int id : entry.operands)
      require(id < 0 || recording.entries[id].constant.data != Recording::entry_of(cache).constant.data,
              "{}: '{}' is the cache of {} already", op, cache.name(), entry.name);

  const AttentionShape shape{options.heads, options.kv_heads, cache.cols() / 2 / options.kv_heads,
                             options.window > 0 ? std::min(options.window, kNoWindow) : kNoWindow};
  try {
    shape.check();
  } catch (const InputError& error) {
    refuse("{}: with the cache '{}', {}", op, cache.name(), error.what());
  }
  const auto expand = [shape, scale = options.rope_scale, eps = options.eps](Expansion& to,
                                                                             const std::string& as, auto in) {
    for (const Internal& row : in.subspan(2))
      if (row.rows > 1)
        refuse("{}: '{}' has {} rows, and should have one", as, to.graph.name_of(row), row.rows);
    return vdcores::attention(to.graph, as, in[0], to.plan_for(shape, in[0].rows),
                              {in[1], in[2], scale, in[3], in[4], eps});
  };
  Value mixed =
      Recording::add("attention", name, {qkv, cache, frequencies, options.q_gain, options.k_gain}, 3, expand);
  recording.attention_rows = qkv.rows();
  return mixed;
}

Value gather(const Value& table, const Value& indices, const std::string& name) {
  const std::string op = or_else(name, "gather");
  require(table && indices, "{}: an operand is missing", op);
  check_ordinary(op, table);
  const Entry &source = Recording::entry_of(table), &picks = Recording::entry_of(indices);
  require(picks.kind == Kind::kIndices,
          "{}: '{}' is not an input of i32; loads are addressed before a run computes anything", op,
          picks.name);
  const DType dtype = source.layout.dtype == DType::kBf16 ? DType::kBf16 : DType::kF32;
  Value rows =
      Recording::add("gather", name, {table, indices}, 2,
                     [dtype, first = picks.first_index](Expansion& to, const std::string& as, auto in) {
                       return dtype == DType::kBf16 ? gather_rows(to.graph, as, in[0], first, in[1].cols)
                                                    : copy(to.graph, as, in[0], dtype, in[1].cols, first);
                     });
  Recording& recording = Recording::of(indices);
  int& limit = recording.entries[recording.id_of(indices, op)].index_limit;
  limit = std::min(limit, table.rows());
  return rows;
}

Value argmax(const Value& x, const std::string& name) {
  const auto expand = [](Expansion& to, const std::string& as, auto in) {
    return choose_greedily(to.graph, as, in[0], in[0].cols).tokens;
  };
  return Recording::add("argmax", name, {x}, 1, expand, DType::kI32);
}

Value map(Function function, const Value& x, const std::string& name) {
  require(!is_binary(function), "{}: this function takes two operands", or_else(name, "map"));
  return Recording::add("map", name, {x}, 1, [=](Expansion& to, const std::string& as, auto in) {
    return vdcores::map(to.graph, as, function, in[0]);
  });
}

Value map(Function function, const Operand& a, const Operand& b, const std::string& name) {
  require(is_binary(function), "{}: this function takes one operand", or_else(name, "map"));
  return Recording::add(
      "map", name, {a.value, b.value}, 0,
      [function, number = a.value ? b.number : a.number](Expansion& to, const std::string& as, auto in) {
        return vdcores::map(to.graph, as, function, in[0], in[1], number);
      });
}

Value reduce(Reduction reduction, const Value& x, int axis, const std::string& name) {
  require(axis >= -2 && axis <= 1, "{}: the axis must be 0, 1, -2 or -1, not {}", or_else(name, "reduce"),
          axis);
  return Recording::add("reduce", name, {x}, 1, [=](Expansion& to, const std::string& as, auto in) {
    return (axis % 2 == 0 ? reduce_columns : reduce_rows)(to.graph, as, reduction, in[0]);
  });
}

Value call(const std::string& op, const std::vector<Value>& inputs, const std::vector<float>& parameters,
           const std::string& name) {
  const auto& operators = plugin().operators;
  const auto found = operators.find(op);
  if (found == operators.end()) {
    std::string known;
    for (const auto& [other, build] : operators) known += (known.empty() ? "the plugin has " : ", ") + other;
    refuse("there is no operator '{}'; {}", op, known.empty() ? "no plugin with operators is loaded" : known);
  }
  return Recording::add(op, name, inputs, 0,
                        [build = found->second, parameters](Expansion& to, const std::string& as, auto in) {
                          return build(to.graph, as, {in, parameters});
                        });
}

}  // namespace vdcores::graph
