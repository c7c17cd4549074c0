// Seeded random graphs, schedules and machines. All arithmetic is on whole numbers, so results are exact.
#pragma once

#include <map>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace vdcores::testing {

/// Each card that the compiler knows in turn. Most have only a few of their SMs, so that tasks share cores.
Machine random_machine(uint64_t seed);

/// Has rules for some of a `RandomGraph`'s operators, and fits `machine`.
Schedule random_schedule(uint64_t seed, const Machine& machine);

/// The same seed gives the same mathematics on any machine and under any schedule.
class RandomGraph {
 public:
  using Contents = std::map<std::string, std::vector<float>>;

  RandomGraph(uint64_t seed, const Machine& machine, const Schedule& schedule);

  const Graph& graph() const { return graph_; }
  std::span<const int32_t> table() const { return table_; }
  const Contents& inputs() const { return inputs_; }
  /// By plain loops.
  const Contents& outputs() const { return outputs_; }

 private:
  struct Known {
    Value value;
    std::vector<float> elements;
  };

  int below(int limit) { return static_cast<int>(random_() % limit); }
  int any_width();
  /// Mostly the newest, which makes chains.
  const Known& any_value();
  const Known* any_of_width(int cols);

  Known add_copy(const std::string& name, const Known& x);
  Known add_sum(const std::string& name, const Known& x);
  Known add_linear(const std::string& name, const Known& x);
  Known add_gather(const std::string& name, const Known& x);
  Known add_slice_by_hand(const std::string& name, const Known& x);

  std::mt19937_64 random_;
  Graph graph_;
  int rows_ = 1;
  std::vector<Known> known_;
  std::vector<int32_t> table_;
  Contents inputs_, outputs_;
};

}  // namespace vdcores::testing
