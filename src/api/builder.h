#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graph/ir.h"
#include "vdcores/family.h"

namespace vdcores::graph {

/// What a `Graph` and its `Value`s share: the nodes, and what it takes to check the next one.
class Builder : public std::enable_shared_from_this<Builder> {
 public:
  /// Of the first operand that is given. The first `required` must be.
  static Builder& of(const std::string& user, const std::vector<Value>& operands, size_t required);
  static const ir::Node& node_of(const Value& value);

  /// Refuses a name that is empty or taken.
  void check_name(const std::string& name) const;
  /// `stem`, or that with a number if it is taken.
  std::string free_name(const std::string& stem) const;
  /// Checks that `value` is one of this graph's.
  ir::Id id_of(const Value& value, const std::string& user) const;
  Value value_of(ir::Id id);
  Module root_module() { return {shared_from_this(), ""}; }

  /// Adds a node whose shape is known.
  Value append(ir::Node node);
  /// Adds an operator, which is expanded on trial to find its errors and its shape. Without a name, it gets
  /// one like "linear_3".
  Value apply(std::string name, ir::Op op, const std::vector<Value>& operands, DType result = DType::kF32);
  /// Equal ones are one node.
  Value literal(const std::string& stem, const std::vector<float>& values);
  void add_output(ir::Output output);

  ir::Graph graph;
  Tensors weights;  // a user's tensors behind the `ir::Weight`s, by name
  int arguments = 0;

  std::map<std::string, ir::Id> names;  // of nodes and outputs

 private:
  std::map<std::vector<float>, ir::Id> literals_;
};

/// The rows that a run's sequences must have between them, or 0 if no operator asks for sequences.
int sequence_rows(const ir::Graph& graph);

}  // namespace vdcores::graph
