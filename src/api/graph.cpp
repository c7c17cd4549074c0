#include <algorithm>
#include <utility>

#include "api/recording.h"
#include "api/tensors.h"

namespace vdcores::graph {
namespace {

void add_argument(Recording& recording, Argument argument) {
  require(recording.arguments.size() < kMaxArguments,
          "'{}' is one more than the {} inputs and outputs that a graph can have; constants have no limit",
          argument.name, kMaxArguments);
  recording.arguments.push_back(std::move(argument));
}

}  // namespace

int Value::rows() const { return Recording::entry_of(*this).layout.rows; }
int Value::cols() const { return Recording::entry_of(*this).layout.cols; }
std::string Value::name() const { return Recording::entry_of(*this).name; }

void Recording::check_name(const std::string& name) const {
  require(!name.empty(), "an input, output or constant needs a name");
  require(!names.contains(name), "the graph has a '{}' already", name);
}

int Recording::id_of(const Value& value, const std::string& user) const {
  require(value.recording_.get() == this, "{}: '{}' belongs to another graph", user, value.name());
  return value.id_;
}

Value Recording::append(const std::shared_ptr<Recording>& recording, Entry entry) {
  Value value;
  value.recording_ = recording;
  value.id_ = recording->names[entry.name] = static_cast<int>(recording->entries.size());
  recording->entries.push_back(std::move(entry));
  return value;
}

const Entry& Recording::entry_of(const Value& value) {
  require(static_cast<bool>(value), "a value is needed, and none was given");
  return value.recording_->entries[value.id_];
}

Value Recording::add(const std::string& op, std::string name, const std::vector<Value>& operands,
                     size_t required, Entry::Expand expand, DType result) {
  const auto is_given = [](const Value& value) { return static_cast<bool>(value); };
  const auto first = std::ranges::find_if(operands, is_given);
  require(first != operands.end() && std::ranges::all_of(std::span(operands).first(required), is_given),
          "{}: an operand is missing", name.empty() ? op : name);
  const Recording& recording = *first->recording_;
  for (size_t number = recording.entries.size(); name.empty(); ++number)
    if (const std::string usual = fmt::format("{}_{}", op, number); !recording.names.contains(usual))
      name = usual;
  recording.check_name(name);

  Entry entry{.name = name, .expand = std::move(expand)};
  for (const Value& operand : operands)
    entry.operands.push_back(operand ? recording.id_of(operand, name) : -1);
  const Internal shape = try_out(recording, entry, {vdcores::Graph(Machine::cpu(1))}).first;
  entry.layout = {result, shape.rows, shape.cols};
  return append(first->recording_, std::move(entry));
}

Graph::Graph() : recording_(std::make_shared<Recording>()) {}

Value Graph::input(const std::string& name, DType dtype, int rows, int cols) {
  recording_->check_name(name);
  check_shape(name, rows, cols);
  check_size(name, rows, cols);
  Entry entry{.name = name,
              .kind = dtype == DType::kI32 ? Kind::kIndices : Kind::kInput,
              .layout = {dtype, rows, cols}};
  if (entry.kind == Kind::kIndices) {
    require(rows == 1, "'{}' holds indices, so it must have one row, not {}", name, rows);
    entry.first_index = std::exchange(recording_->indices, recording_->indices + cols);
  } else {
    add_argument(*recording_, {name, entry.layout, static_cast<int>(recording_->entries.size())});
  }
  return Recording::append(recording_, std::move(entry));
}

Value Graph::constant(const std::string& name, const Tensor& tensor) {
  recording_->check_name(name);
  require(tensor.dtype != DType::kI32, "'{}' holds indices, which must be an input", name);
  return Recording::append(recording_, {name, Kind::kConstant, layout_of(name, tensor), tensor});
}

void Graph::output(const std::string& name, const Value& value, std::optional<DType> dtype) {
  const int id = recording_->id_of(value, name);
  const Entry& entry = recording_->entries[id];
  // An output may have the name of the operator that makes it.
  const bool shares_name = entry.kind == Kind::kComputed && entry.name == name &&
                           std::ranges::count(recording_->arguments, name, &Argument::name) == 0;
  if (!shares_name) recording_->check_name(name);
  const bool holds_integers = entry.layout.dtype == DType::kI32;
  const DType stored = dtype.value_or(holds_integers ? DType::kI32 : DType::kF32);
  require(entry.kind != Kind::kIndices && entry.constant.form == Form::kPlain &&
              holds_integers == (stored == DType::kI32),
          "{}: '{}' cannot be an output of {}", name, entry.name, name_of(stored));
  add_argument(*recording_, {name, {stored, entry.layout.rows, entry.layout.cols}, id, true});
  recording_->names[name] = id;
}

}  // namespace vdcores::graph
