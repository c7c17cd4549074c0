// Each public operator checks the kinds of its operands, and adds its node. Shapes are checked where the node
// is cut into tasks.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "api/builder.h"
#include "ops/attention/plan.h"
#include "ops/map.h"

namespace vdcores::graph {
namespace {

Form form_of(const Value& value) { return value ? Builder::node_of(value).form() : Form::kPlain; }

/// Refuses a value whose rows or columns are in an order that only one operator understands.
void check_ordinary(const std::string& op, const Value& value) {
  if (form_of(value) > Form::kPacked) refuse("{}: '{}' is a gated weight or a KV cache", op, value.name());
}

void check_eps(const std::string& op, float eps) {
  require(eps >= 0 && std::isfinite(eps), "{}: eps must be 0 or more, not {}", op, eps);
}

/// 0 or 1.
int checked_axis(const std::string& op, int axis) {
  require(axis >= -2 && axis <= 1, "{}: the axis must be 0, 1, -2 or -1, not {}", op, axis);
  return axis & 1;
}

std::string or_else(const std::string& name, const char* op) { return name.empty() ? op : name; }

/// The first `required` operands must be given.
template <class Op>
Value add(const std::string& name, const Op& op, const std::vector<Value>& operands, size_t required,
          DType result = DType::kF32) {
  const std::string shown = or_else(name, Op::kName);
  if constexpr (requires { op.eps; }) check_eps(shown, op.eps);
  return Builder::of(shown, operands, required).apply(name, op, operands, result);
}

/// A weight of one row is taken for a bias or a gain, until a product reads it.
Value as_matrix(const Value& weight) {
  const auto* stored = weight ? Builder::node_of(weight).as<ir::Weight>() : nullptr;
  if (stored == nullptr || stored->spec.cols > 0) return weight;
  const WeightSpec spec{{{stored->spec.parts.front().name, 1}}, weight.cols()};
  Builder& builder = Builder::of("linear", {weight}, 1);
  return builder.append({builder.free_name(weight.name() + ".matrix"), ir::Weight{spec}, {}, spec.layout()});
}

/// Computed indices cannot be checked in a run, but it is known which columns they choose from.
void check_choices(const std::string& op, const Value& table, const Value& indices) {
  const ir::Graph& graph = Builder::of(op, {indices}, 1).graph;
  const ir::Node* chooser = &Builder::node_of(indices);
  if (chooser->is<ir::Result>()) chooser = &graph[chooser->inputs[0]];
  if (!chooser->is<ir::Argmax, ir::TopK>()) return;
  const int choices = graph[chooser->inputs[0]].layout.cols;
  const bool are_comparable = (choices < 0) == (table.rows() < 0);
  require(!are_comparable || std::abs(choices) <= std::abs(table.rows()),
          "{}: '{}' chooses among {} columns, but '{}' has only {} rows", op, chooser->name, choices,
          table.name(), table.rows());
}

void check_cache(const std::string& op, const Value& cache, const AttentionOptions& options) {
  require(form_of(cache) == Form::kPaged, "{}: '{}' is not a KV cache", op, cache.name());
  constexpr int kMostHeads = 1 << 16;
  require(options.kv_heads > 0 && options.heads <= kMostHeads && options.window >= 0,
          "{}: cannot have {} heads, {} KV heads and a window of {}", op, options.heads, options.kv_heads,
          options.window);
  require(options.score_scale >= 0 && std::isfinite(options.score_scale),
          "{}: the scores' scale must be 0 or more, not {}", op, options.score_scale);
  const ir::Graph& graph = Builder::of(op, {cache}, 1).graph;
  const ir::Node& mine = Builder::node_of(cache);
  for (const ir::Node& node : graph.nodes) {
    if (!node.is<ir::Attention>() || node.as<ir::Attention>()->borrows_cache) continue;
    const ir::Node& other = graph[node.inputs[ir::Attention::kCache]];
    const void* data = other.as<ir::State>()->tensor.data;
    require(&other != &mine && (data == nullptr || data != mine.as<ir::State>()->tensor.data),
            "{}: '{}' is the cache of {} already", op, cache.name(), node.name);
  }
  const AttentionShape shape{options.heads, options.kv_heads, cache.cols() / 2 / options.kv_heads};
  try {
    shape.check();
  } catch (const InputError& error) {
    refuse("{}: with the cache '{}', {}", op, cache.name(), error.what());
  }
}

}  // namespace

Value linear(const Value& x, const Value& weight_or_row, const LinearOptions& options,
             const std::string& name) {
  const Value weight = as_matrix(weight_or_row);
  const Form form = form_of(weight);
  if (weight && form != Form::kPacked && form != Form::kGated)
    refuse("{}: the weight '{}' is not packed; pack it, or use matmul", or_else(name, "linear"),
           weight.name());
  check_eps(or_else(name, "linear"), options.eps);
  std::vector<Value> operands = {x, weight, options.rms_gain, options.bias, options.add};
  operands.resize(ir::Linear::kPlaces);
  return add(name, ir::Linear{options.rms_gain ? options.eps : 0, form == Form::kGated}, operands, 2);
}

Value matmul(const Value& a, const Value& b, bool transpose_b, const std::string& name) {
  for (const Value& factor : {a, b}) check_ordinary(or_else(name, "matmul"), factor);
  return add(name, ir::Matmul{transpose_b}, {a, b}, 2);
}

Value rms_norm(const Value& x, const Value& gain, float eps, const std::string& name) {
  return add(name, ir::RmsNorm{eps}, {x, gain}, 2);
}

Value head_norm(const Value& x, const Value& gain, float eps, const std::string& name) {
  return add(name, ir::HeadNorm{eps}, {x, gain}, 2);
}

Value head_norm(const Value& x, int head_dim, float eps, const std::string& name) {
  const std::string op = or_else(name, "head_norm");
  Builder& builder = Builder::of(op, {x}, 1);
  require(head_dim > 0 && head_dim <= x.cols(), "{}: '{}' has no heads of {}", op, x.name(), head_dim);
  return head_norm(x, builder.literal("ones", std::vector<float>(head_dim, 1)), eps, name);
}

Value layer_norm(const Value& x, const Value& gain, const Value& bias, float eps, const std::string& name) {
  return add(name, ir::LayerNorm{eps}, {x, gain, bias}, 2);
}

Value softmax(const Value& x, const std::string& name) { return add(name, ir::Softmax{}, {x}, 1); }

Value rope(const Value& x, const std::vector<float>& frequencies, const RopeOptions& options,
           const std::string& name) {
  const std::string op = or_else(name, "rope");
  require(!frequencies.empty() && std::ranges::all_of(frequencies, [](float f) { return std::isfinite(f); }),
          "{}: needs frequencies, and finite ones", op);
  const int head_dim = options.head_dim != 0 ? options.head_dim : 2 * static_cast<int>(frequencies.size());
  return add(name, ir::Rope{head_dim, options.scale},
             {x, Builder::of(op, {x}, 1).literal("rope_frequencies", frequencies)}, 2);
}

Value attention(const Value& qkv, const Value& cache, const Value& frequencies,
                const AttentionOptions& options, const std::string& name) {
  const std::string op = or_else(name, "attention");
  require(qkv && cache && frequencies, "{}: an operand is missing", op);
  check_eps(op, options.eps);
  check_cache(op, cache, options);
  return add(name,
             ir::Attention{options.heads, options.kv_heads, options.window, options.rope_scale,
                           options.q_gain ? options.eps : 0, options.score_scale},
             {qkv, cache, frequencies, options.q_gain, options.k_gain, options.sinks}, 3);
}

// The one attention operator reads its heads side by side, and rotates them. Passes take the concat away, and
// give it the frequencies.
Value attend(const Value& q, const Value& k, const Value& v, const Value& cache, const AttendOptions& options,
             const std::string& name) {
  const std::string op = or_else(name, "attention");
  Builder& builder = Builder::of(op, {q, k, v, cache}, 4);
  const int dim = options.head_dim;
  require(dim > 0 && q.cols() % dim == 0 && k.cols() % dim == 0 && v.cols() == k.cols() &&
              cache.cols() == 2 * k.cols(),
          "{}: '{}', '{}' and '{}' have {}, {} and {} columns, which are not heads of {} for the cache '{}'",
          op, q.name(), k.name(), v.name(), q.cols(), k.cols(), v.cols(), dim, cache.name());
  const AttentionOptions heads{.heads = q.cols() / dim,
                               .kv_heads = k.cols() / dim,
                               .window = options.window,
                               .score_scale = options.score_scale,
                               .sinks = options.sinks};
  check_cache(op, cache, heads);
  require(std::isfinite(options.query_growth.rate) && options.query_growth.every > 0,
          "{}: queries cannot grow by {} every {} positions", op, options.query_growth.rate,
          options.query_growth.every);
  if (!name.empty()) builder.check_name(name);
  const Value qkv = add(builder.free_name(op + ".qkv"), ir::Concat{1, heads.kv_heads}, {q, k, v}, 3);
  const Value y =
      attention(qkv, cache, builder.literal("no_rotation", std::vector<float>(dim / 2)), heads, name);
  builder.graph[builder.id_of(y, op)].as<ir::Attention>()->query_growth = options.query_growth;
  return y;
}

Value attend_again(const Value& q, const Value& earlier, const std::string& name) {
  const std::string op = or_else(name, "attention");
  Builder& builder = Builder::of(op, {q, earlier}, 2);
  const ir::Id lender = builder.id_of(earlier, op);
  const auto* first = builder.graph[lender].as<ir::Attention>();
  require(first != nullptr && !first->borrows_cache, "{}: '{}' is not a result of attend", op,
          earlier.name());
  const int dim = earlier.cols() / first->heads;
  const ir::Attention again{.heads = q.cols() / dim,
                            .kv_heads = first->kv_heads,
                            .window = first->window,
                            .score_scale = first->score_scale,
                            .query_growth = first->query_growth,
                            .borrows_cache = true};
  require(
      q.cols() > 0 && q.cols() % (again.kv_heads * dim) == 0 && again.heads <= kLargestGroup * again.kv_heads,
      "{}: '{}' has {} columns, which are not 1 to 16 heads of {} for each of {} KV heads", op, q.name(),
      q.cols(), dim, again.kv_heads);
  if (!name.empty()) builder.check_name(name);
  builder.graph[lender].as<ir::Attention>()->lends_cache = true;
  const Value cache =
      builder.append({builder.free_name(op + ".cache"),
                      ir::Result{1},
                      {lender},
                      builder.graph[builder.graph[lender].inputs[ir::Attention::kCache]].layout});
  std::vector<Value> operands = {add(builder.free_name(op + ".qkv"), ir::Concat{1, again.kv_heads}, {q}, 1),
                                 cache, builder.literal("no_rotation", std::vector<float>(dim / 2))};
  operands.resize(ir::Attention::kPlaces);
  return add(name, again, operands, 3);
}

Value gather(const Value& table, const Value& indices, const std::string& name) {
  const std::string op = or_else(name, "gather");
  require(table && indices, "{}: an operand is missing", op);
  check_ordinary(op, table);
  require(Builder::node_of(indices).layout.dtype == DType::kI32, "{}: '{}' does not hold indices", op,
          indices.name());
  check_choices(op, table, indices);
  return add(name, ir::Gather{}, {table, indices}, 2);
}

Value argmax(const Value& x, const std::string& name) { return add(name, ir::Argmax{}, {x}, 1, DType::kI32); }

TopK top_k(const Value& x, int k, const std::string& name) {
  const Value values = add(name, ir::TopK{k}, {x}, 1);
  Builder& builder = Builder::of(values.name(), {values}, 1);
  return {values, builder.append({builder.free_name(values.name() + ".columns"),
                                  ir::Result{1},
                                  {builder.id_of(values, "top_k")},
                                  {DType::kI32, values.rows(), values.cols()}})};
}

Value map(Function function, const Value& x, const std::string& name) {
  require(!is_binary(function), "{}: this function takes two operands", or_else(name, "map"));
  return add(name, ir::Map{function}, {x}, 1);
}

Value map(Function function, const Operand& a, const Operand& b, const std::string& name) {
  require(is_binary(function), "{}: this function takes one operand", or_else(name, "map"));
  return add(name, ir::Map{function, a.value ? b.number : a.number}, {a.value, b.value}, 0);
}

Value where(const Value& condition, const Operand& if_true, const Operand& if_false,
            const std::string& name) {
  return add(name, ir::Where{if_true.number, if_false.number}, {condition, if_true.value, if_false.value}, 1);
}

Value reduce(Reduction reduction, const Value& x, int axis, const std::string& name) {
  return add(name, ir::Reduce{reduction, checked_axis(or_else(name, "reduce"), axis)}, {x}, 1);
}

Value slice(const Value& x, int axis, int begin, int end, const std::string& name) {
  const std::string op = or_else(name, "slice");
  axis = checked_axis(op, axis);
  const int side = axis == 0 ? x.rows() : x.cols();
  require(side > 0, "{}: that side of '{}' changes between runs", op, x.name());
  require(0 <= begin && begin < end && end <= side, "{}: {}:{} is empty, or not within the {} of '{}'", op,
          begin, end, side, x.name());
  return add(name, ir::Slice{axis, {begin, end - begin}}, {x}, 1);
}

std::vector<Value> split(const Value& x, const std::vector<int>& widths, const std::string& name) {
  const std::string op = or_else(name, "split");
  Builder& builder = Builder::of(op, {x}, 1);
  const int64_t period = std::accumulate(widths.begin(), widths.end(), int64_t{0});
  require(!widths.empty() && std::ranges::min(widths) > 0 && x.cols() > 0 && x.cols() % period == 0,
          "{}: the widths must be positive, and their sum divide the {} columns of '{}'", op, x.cols(),
          x.name());
  std::vector<Value> parts;
  parts.reserve(widths.size());
  for (int begin = 0; const int width : widths) {
    const ir::Slice part{
        1, {std::exchange(begin, begin + width), width}, static_cast<int>(x.cols() / period)};
    parts.push_back(add(builder.free_name(fmt::format("{}.{}", op, parts.size())), part, {x}, 1));
  }
  return parts;
}

Value concat(const std::vector<Value>& parts, int axis, const std::string& name) {
  return add(name, ir::Concat{checked_axis(or_else(name, "concat"), axis)}, parts, parts.size());
}

Value reshape(const Value& x, int rows, int cols, const std::string& name) {
  const std::string op = or_else(name, "reshape");
  const int64_t elements = int64_t{x.rows()} * x.cols();
  if (cols == -1 && rows > 0 && !Builder::node_of(x).follows_rows() && elements / rows <= INT32_MAX)
    cols = static_cast<int>(elements / rows);
  require(cols > 0 && (rows == -1 || (rows > 0 && int64_t{rows} * cols == elements)),
          "{}: '{}' is {} x {}, which cannot become {} x {}", op, x.name(), x.rows(), x.cols(), rows, cols);
  return add(name, ir::Reshape{cols}, {x}, 1);
}

Value transpose(const Value& x, const std::string& name) { return add(name, ir::Transpose{}, {x}, 1); }

Value call(const std::string& op, const std::vector<Value>& inputs, const std::vector<float>& parameters,
           const std::string& name) {
  return Builder::of(name.empty() ? op : name, inputs, 0).apply(name, ir::Call{op, parameters}, inputs);
}

}  // namespace vdcores::graph
