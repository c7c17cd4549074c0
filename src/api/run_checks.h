// What a run's tensors and sequences must be for a graph. Each function throws `InputError` by name.
#pragma once

#include <string>
#include <vector>

#include "graph/ir.h"
#include "ops/attention/plan.h"
#include "runtime/backend.h"

namespace vdcores::graph {

/// An input other than indices, or an output.
struct Argument {
  std::string name;
  Layout layout;
  bool is_output = false;
};

/// What a graph asks of each run.
class RunChecks {
 public:
  struct IndexInput {
    std::string name;
    Layout layout;
    int limit = INT32_MAX;          // the rows of the shortest fixed table that it indexes
    int limit_in_rows = INT32_MAX;  // the same for tables that follow the run's rows, as a multiple of those
  };

  RunChecks(const ir::Graph& graph, const Backend& backend);

  /// In the order of the program's.
  const std::vector<Argument>& arguments() const { return arguments_; }
  const std::vector<IndexInput>& indices() const { return indices_; }

  /// What the tensors say that `kAnyRows` is; 1 if the graph has no such side.
  int rows_of(const Tensors& tensors) const;
  /// Checks every tensor, and returns the strides of the arguments, as in `Layout`.
  std::vector<int> check_tensors(const Tensors& tensors, int rows) const;
  std::vector<AttentionSequence> check_sequences(const std::vector<Sequence>& sequences, int rows) const;
  void check_place(const std::string& name, const Tensor& tensor) const;

 private:
  const Backend& backend_;
  std::vector<Argument> arguments_;
  std::vector<IndexInput> indices_;
  Tensors constants_, states_;  // the plain ones
  int blocks_ = 0;              // of the smallest state of a delta rule
  int pages_ = 0;               // of the smallest cache
  int sequence_rows_;
};

}  // namespace vdcores::graph
