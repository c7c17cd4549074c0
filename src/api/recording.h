// A public graph is a list of what was asked for. How an operator expands depends on the machine, the
// schedule and the strides, so the list is replayed into an internal graph once those are known.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "graph/graph.h"
#include "ops/attention/plan.h"
#include "vdcores/graph.h"

namespace vdcores::graph {

using Internal = vdcores::Value;

/// What only a run tells, and a program is compiled for.
struct Variant {
  std::vector<int> strides;  // of the arguments, as in `Layout`; empty if none has one
  AttentionMode mode = AttentionMode::kDecode;
  bool splits = false;

  auto operator<=>(const Variant&) const = default;
};

/// An internal graph while it is being built, and the places in its step table.
struct Expansion {
  vdcores::Graph graph;
  Variant variant;
  TableLayout table;
  std::map<std::tuple<int, int, int, int>, AttentionPlan> plans;

  const AttentionPlan& plan_for(const AttentionShape& shape, int rows);
};

enum class Kind : uint8_t { kInput, kIndices, kConstant, kComputed };

/// One value, and the operator that makes it.
struct Entry {
  /// An operand that is none stays none. One of `kIndices` has only a shape.
  using Expand =
      std::function<Internal(Expansion&, const std::string& name, std::span<const Internal> operands)>;

  std::string name;
  Kind kind = Kind::kComputed;
  Layout layout;  // of a computed value, the type says only whether it holds integers
  Tensor constant;
  int first_index = 0;          // of `kIndices`: their place in the step table, where all indices come first
  int index_limit = INT32_MAX;  // the rows of the shortest table that they index
  std::vector<int> operands;
  Expand expand;
};

/// An input other than indices, or an output.
struct Argument {
  std::string name;
  Layout layout;
  int entry = 0;
  bool is_output = false;
};

struct Recording {
  std::vector<Entry> entries;
  std::vector<Argument> arguments;
  std::map<std::string, int> names;  // of entries and outputs
  int indices = 0;
  int attention_rows = 0;

  /// Refuses a name that is empty or taken.
  void check_name(const std::string& name) const;
  /// Checks that `value` is one of this graph's.
  int id_of(const Value& value, const std::string& user) const;

  static Value append(const std::shared_ptr<Recording>& recording, Entry entry);
  static const Entry& entry_of(const Value& value);
  static Recording& of(const Value& value) { return *value.recording_; }

  /// Adds an operator to the graph of its operands, of which the first `required` must be given. It is
  /// expanded once on trial, which finds its errors and its shape.
  static Value add(const std::string& op, std::string name, const std::vector<Value>& operands,
                   size_t required, Entry::Expand expand, DType result = DType::kF32);
};

/// Where indices that lie on the device are copied before a run.
constexpr auto kCarriedIndices = "";  // no value can have this name

/// Expands one operator on its own. Returns its shape, and which operands it cannot read as they lie.
std::pair<Internal, std::vector<bool>> try_out(const Recording& recording, const Entry& entry,
                                               Expansion trial);

Expansion replay(const Recording& recording, const Machine& machine, const Schedule& schedule,
                 const Variant& variant);

}  // namespace vdcores::graph
