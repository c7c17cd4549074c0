#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "graph/ir.h"
#include "ops/formats/storage.h"

namespace vdcores::ir {
namespace {

constexpr std::array kFunctions = {
    "add",       "subtract", "multiply",  "divide", "maximum",    "minimum", "abs",           "exp",
    "log",       "sqrt",     "rsqrt",     "tanh",   "sigmoid",    "silu",    "gelu",          "relu",
    "gelu_tanh", "equal",    "not_equal", "less",   "less_equal", "greater", "greater_equal", "soft_cap"};
constexpr std::array kReductions = {"sum", "mean", "max", "min"};
static_assert(kFunctions.size() == static_cast<size_t>(Function::kSoftCap) + 1);
static_assert(kReductions.size() == static_cast<size_t>(Reduction::kMin) + 1);

std::string side(int size) {
  return size > 0 ? std::to_string(size) : size == -1 ? "rows" : fmt::format("{}*rows", -size);
}

/// Writes a node as a call. It leaves out what is absent or has its default.
class CallWriter {
 public:
  CallWriter(const Graph& graph, const Node& node) : graph_(graph), node_(node), callee_(node.op_name()) {
    std::visit([this](const auto& op) { write(op); }, node.op);
  }

  std::string text() const { return fmt::format("{}({})", callee_, fmt::join(words_, ", ")); }

 private:
  void inputs(std::initializer_list<const char*> labels = {}) {
    for (size_t place = 0; place < node_.inputs.size(); ++place)
      if (const Id id = node_.inputs[place]; id != kAbsent)
        words_.push_back((place < labels.size() ? labels.begin()[place] : "") + graph_[id].name);
  }
  void input_or(size_t place, float number) {
    const Id id = node_.inputs[place];
    words_.push_back(id == kAbsent ? fmt::format("{}", number) : graph_[id].name);
  }
  template <class T>
  void attribute(const char* key, const T& value, const T& usual = {}) {
    if (value != usual) words_.push_back(fmt::format("{}={}", key, value));
  }

  template <class Other>
  void write(const Other& op) {
    inputs();
    if (node_.inputs.empty()) words_.emplace_back(name_of(node_.layout.dtype));
    if constexpr (requires { op.eps; }) attribute("eps", op.eps);
    if constexpr (requires { op.transpose_b; }) attribute("transpose_b", op.transpose_b);
    if constexpr (requires { op.index; }) words_.push_back(std::to_string(op.index));
  }
  void write(const Weight& op) {
    for (const WeightPart& part : op.spec.parts)
      if (words_.empty() || words_.back() != part.name) words_.push_back(part.name);
    attribute("runs", op.spec.runs, 1);
    attribute<std::string_view>("format", FormatInfo::of(op.spec.format).name, "bf16");
  }
  void write(const Linear& op) {
    inputs({"", "", "gain=", "bias=", "add=", "next_gain=", "squares=", "lora_A=", "lora_B="});
    attribute("eps", op.eps);
    attribute("gate", op.gate);
    attribute("gelu", op.gelu);
    if (!op.wide) return;
    attribute("tile", op.wide->height);
    attribute("k_splits", op.wide->parts, 1);
  }
  void write(const Experts& op) {
    inputs({"", "", "gain=", "bias=", "add=", "down=", "down_bias=", "logits=", "scales="});
    attribute("chosen", op.chosen);
    attribute("renormalize", op.renormalize, true);
    attribute("logit_scale", op.logit_scale, 1.0F);
    attribute("eps", op.eps);
    attribute("slope", op.gate.slope, 1.0F);
    attribute("cubic", op.gate.cubic);
    attribute("limit", op.gate.limit, INFINITY);
    attribute("up_offset", op.gate.offset);
  }
  void write(const Attention& op) {
    inputs({"", "", "", "q_gain=", "k_gain=", "sinks="});
    attribute("heads", op.heads);
    attribute("kv_heads", op.kv_heads);
    attribute("window", op.window);
    attribute("rope_scale", op.rope_scale, 1.0F);
    attribute("eps", op.eps);
    attribute("score_scale", op.score_scale);
    attribute("query_growth", op.query_growth.rate);
    attribute("fp8_cache", op.fp8_cache);
    attribute("norms_values", op.norms_values);
    attribute("key_is_value", op.key_is_value);
    attribute("gated", op.gated);
  }
  void write(const Rope& op) {
    inputs();
    attribute("head_dim", op.head_dim);
    attribute("scale", op.scale, 1.0F);
  }
  void write(const Map& op) {
    callee_ = kFunctions[static_cast<int>(op.function)];
    for (size_t place = 0; place < node_.inputs.size(); ++place) input_or(place, op.number);
  }
  void write(const Where& op) {
    input_or(0, 0);
    input_or(1, op.if_true);
    input_or(2, op.if_false);
  }
  void write(const Reduce& op) {
    callee_ = kReductions[static_cast<int>(op.reduction)];
    inputs();
    attribute("axis", op.axis, 1);
  }
  void write(const Slice& op) {
    inputs();
    words_.push_back(fmt::format("{}:{}", op.span.begin, op.span.end()));
    attribute("runs", op.runs, 1);
    attribute("axis", op.axis, 1);
  }
  void write(const Concat& op) {
    inputs();
    attribute("axis", op.axis, 1);
    attribute("runs", op.runs, 1);
  }
  void write(const Call& op) {
    callee_ = op.op;
    inputs();
    for (const float parameter : op.parameters) words_.push_back(fmt::format("{}", parameter));
  }

  const Graph& graph_;
  const Node& node_;
  std::string callee_;
  std::vector<std::string> words_;
};

}  // namespace

std::span<const char* const> function_names() { return kFunctions; }
std::span<const char* const> reduction_names() { return kReductions; }

std::string listing(const Graph& graph) {
  std::string text;
  for (const Node& node : graph.nodes)
    text += fmt::format("{}: {} x {} = {}\n", node.name, side(node.layout.rows), side(node.layout.cols),
                        CallWriter(graph, node).text());
  for (const Output& output : graph.outputs)
    text += fmt::format("output {} = {}\n", output.name, graph[output.value].name);
  return text;
}

}  // namespace vdcores::ir
