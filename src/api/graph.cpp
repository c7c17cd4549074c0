// A graph's inputs, tensors and outputs.

#include <algorithm>
#include <utility>

#include "api/builder.h"
#include "api/tensors.h"
#include "base/require.h"
#include "isa/terms.h"
#include "models/quantization.h"

namespace vdcores::graph {
namespace {

void count_argument(Builder& builder, const std::string& name) {
  require(builder.arguments < kMaxArguments,
          "'{}' is one more than the {} inputs and outputs that a graph can have; constants have no limit",
          name, kMaxArguments);
  ++builder.arguments;
}

}  // namespace

int Value::rows() const { return Builder::node_of(*this).layout.rows; }
int Value::cols() const { return Builder::node_of(*this).layout.cols; }
std::string Value::name() const { return Builder::node_of(*this).name; }

Graph::Graph() : builder_(std::make_shared<Builder>()) {}

Value Graph::input(const std::string& name, DType dtype, int rows, int cols) {
  builder_->check_name(name);
  const bool holds_indices = dtype == DType::kI32;
  const int least_rows = !holds_indices && rows == kAnyRows ? 1 : rows,
            least_cols = holds_indices && cols == kAnyRows ? 1 : cols;
  check_shape(name, least_rows, least_cols);
  check_size(name, least_rows, least_cols);
  if (holds_indices) {
    require(rows == 1, "'{}' holds indices, so it must have one row, not {}", name, rows);
    return builder_->append({name, ir::Indices{}, {}, {dtype, rows, cols}});
  }
  count_argument(*builder_, name);
  return builder_->append({name, ir::Input{}, {}, {dtype, rows, cols}});
}

Value Graph::constant(const std::string& name, const Tensor& tensor) {
  require(tensor.dtype != DType::kI32, "'{}' holds indices, which must be an input", name);
  const ir::Op op = tensor.form == Form::kPaged ? ir::Op(ir::State{tensor}) : ir::Constant{tensor};
  return builder_->append({name, op, {}, layout_of(name, tensor)});
}

Value Graph::weight(const std::string& name, const Tensor& tensor, const std::string& quantization) {
  check_view(name, tensor);
  require(tensor.dtype != DType::kI32 && tensor.form == Form::kPlain, "'{}' must be plain bf16 or f32", name);
  const bool is_vector = tensor.rows == 1;
  require(is_vector || tensor.cols % 16 == 0 || tensor.cols <= delta::kTaps,
          "'{}' has {} columns, and a weight needs a multiple of 16", name, tensor.cols);
  WeightSpec spec{{{name, is_vector ? tensor.cols : tensor.rows}}, is_vector ? 0 : tensor.cols};
  if (const WeightFormat format = format_to_round_to(quantization); !is_vector && tensor.cols % 16 == 0)
    spec.format = format;
  Value value = builder_->append({name, ir::Weight{spec}, {}, spec.layout()});
  builder_->weights[name] = tensor;
  return value;
}

Value Graph::state(const std::string& name, const Tensor& tensor) {
  builder_->check_name(name);
  require(tensor.dtype != DType::kI32 && tensor.form == Form::kPlain && !tensor.read_only,
          "the state '{}' must be a plain, writable tensor of bf16 or f32", name);
  const Layout layout = layout_of(name, tensor);
  check_size(name, layout.rows, layout.cols);
  return builder_->apply(
      name, ir::Copy{},
      {builder_->append({builder_->free_name(name + ".state"), ir::State{tensor}, {}, layout})});
}

void Graph::update(const Value& state, const Value& value) {
  const ir::Id copy = builder_->id_of(state, "update");
  const ir::Graph& graph = builder_->graph;
  require(graph[copy].is<ir::Copy>(), "update: '{}' is not a state", state.name());
  require(static_cast<bool>(value), "update: an operand is missing");
  const auto updates_it = [&](const ir::Node& node) {
    return node.is<ir::Update>() && node.inputs[ir::Update::kCopy] == copy;
  };
  require(std::ranges::none_of(graph.nodes, updates_it), "update: '{}' is updated already", state.name());
  builder_->apply(builder_->free_name(state.name() + ".update"), ir::Update{},
                  {builder_->value_of(graph[copy].inputs[0]), state, value});
}

void Graph::output(const std::string& name, const Value& value, std::optional<DType> dtype) {
  const ir::Id id = builder_->id_of(value, name);
  const ir::Node& node = builder_->graph[id];
  // An output may have the name of the operator that makes it.
  const bool shares_name = !node.inputs.empty() && node.name == name &&
                           std::ranges::count(builder_->graph.outputs, name, &ir::Output::name) == 0;
  if (!shares_name) builder_->check_name(name);
  const bool holds_integers = node.layout.dtype == DType::kI32;
  const DType stored = dtype.value_or(holds_integers ? DType::kI32 : DType::kF32);
  require(!node.is<ir::Indices>() && node.form() == Form::kPlain && holds_integers == (stored == DType::kI32),
          "{}: '{}' cannot be an output of {}", name, node.name, name_of(stored));
  count_argument(*builder_, name);
  builder_->add_output({name, id, {stored, node.layout.rows, node.layout.cols}});
}

}  // namespace vdcores::graph
