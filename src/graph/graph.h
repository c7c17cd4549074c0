// What the nodes of graph/ir.h expand to: handlers, each with a function that cuts its work into tasks. It
// still names no barrier, slot or link.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "base/require.h"
#include "graph/tasks.h"
#include "isa/registers.h"

namespace vdcores {

struct PortInfo {
  bool is_output = false;
  PortKind kind = PortKind::kHeld;
  DType dtype = DType::kF32;
  bool is_local_table = false;  // or its sink
  bool follows_local_list = false;
  bool may_be_paired = false;
  bool comes_later = false;
};

struct Node {
  std::string name;
  std::string handler;
  std::vector<PortInfo> ports;
  std::function<TaskList(const Machine&, const Schedule&)> lower;
  int phase = 0;          // its first node
  bool is_large = false;  // so a GPU's kernel that has its handler polls less at once
  Span cores;             // unless the schedule names some; empty for all
};

struct ValueInfo {
  std::string name;
  int rows = 0;
  int cols = 0;
  int external = -1;         // the external tensor that this value is, or is a later state of
  std::vector<int> exports;  // external tensors that receive a copy
};

class Graph {
 public:
  /// An operator may expand differently for different machines and schedules.
  explicit Graph(const Machine& machine, const Schedule& schedule = {})
      : machine_(schedule.narrowed(machine)), schedule_(schedule) {}

  /// Constants and state are bound by name when a program is loaded, and arguments by position, in
  /// the order declared, when it is launched.
  Value constant(std::string name, Layout layout) {
    return external({std::move(name), layout, Storage::kConstant});
  }
  Value state(std::string name, Layout layout) {
    return external({std::move(name), layout, Storage::kState});
  }
  Value argument(std::string name, Layout layout);

  /// A value for one operator to write. The compiler stores it in the forms that its readers ask for.
  Value result(std::string name, int rows, int cols);
  /// An external tensor once an operator has written to it. Readers of this value wait for that
  /// operator; readers of `before` see what was there before the run.
  Value updated(Value before);
  /// Also stores `value` in the first rows and columns of an external tensor.
  void export_to(Value value, Value destination);
  /// Names the state in which negative gather indices are looked up.
  void carry_indices_in(Value state) { carried_ = values_[state.id].external; }
  /// For a model's graph, whose placement is tuned and whose values have few readers. Unless the schedule
  /// says `link=local`, no task moves to its producer's core, and the only local links are those that need no
  /// copy. Operators may spend a task's stores on speed.
  void mark_as_tuned() { is_tuned_ = true; }

  /// Adds an operator after those that it reads from. `lower(Tasks<Handler>&)` cuts it into tasks.
  /// `variant` names a handler with the same arguments and ports to run instead.
  template <class Handler, class Lower>
  void add(std::string name, Lower lower, std::string variant = handler_name<Handler>()) {
    const auto make_tasks = [lower](const Machine& machine, const Schedule& schedule) -> TaskList {
      Tasks<Handler> tasks(machine, schedule);
      lower(tasks);
      return tasks;
    };
    nodes_.push_back({std::move(name), std::move(variant), describe(PortsOf<Handler>{}), make_tasks,
                      static_cast<int>(nodes_.size()), shares_of<Handler>().has_shallow_polls()});
  }

  /// Makes one phase of the operators from `nodes()[first]` on. A core polls for an operator's inputs
  /// once it has reached the operator's phase, so these do not wait for each other's tasks to end.
  void join_phase(size_t first) {
    for (size_t node = first; node < nodes_.size(); ++node) nodes_[node].phase = static_cast<int>(first);
  }

  /// Runs some of `nodes()` on these cores, unless the schedule names others.
  void confine(Span nodes, Span cores) {
    for (int node = nodes.begin; node < nodes.end(); ++node) nodes_[node].cores = cores;
  }

  /// Runs some of `nodes()` after all that have been added since, none of which may read from them.
  void postpone(Span nodes) {
    std::rotate(nodes_.begin() + nodes.begin, nodes_.begin() + nodes.end(), nodes_.end());
  }

  const Machine& machine() const { return machine_; }
  const Schedule& schedule() const { return schedule_; }
  const std::string& name_of(Value value) const { return values_[value.id].name; }
  bool is_external(Value value) const { return values_[value.id].external >= 0; }
  bool is_constant(Value value) const {
    const int tensor = values_[value.id].external;
    return tensor >= 0 && externals_[tensor].storage == Storage::kConstant;
  }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<ValueInfo>& values() const { return values_; }
  const std::vector<Tensor>& externals() const { return externals_; }
  int carried() const { return carried_; }
  bool is_tuned() const { return is_tuned_; }

 private:
  template <class Port>
  static constexpr PortInfo describe_port() {
    if constexpr (kIsOutput<Port>) {
      return {.is_output = true,
              .dtype = std::is_same_v<Port, Sink> ? DType::kF32 : DType::kI32,
              .is_local_table = std::is_same_v<Port, LocalTableSink>};
    } else {
      return {.kind = Port::kKind,
              .dtype = kDTypeOf<typename Port::Element>,
              .is_local_table = std::is_same_v<Port, LocalTable>,
              .follows_local_list = requires { Port::kFollowsLocalList; },
              .may_be_paired = requires { Port::kMayBePaired; },
              .comes_later = requires { Port::kComesLater; }};
    }
  }

  template <class... Ports>
  static std::vector<PortInfo> describe(TypeList<Ports...> /*ports*/) {
    return {describe_port<Ports>()...};
  }

  Value external(Tensor tensor);

  Machine machine_;
  Schedule schedule_;
  std::vector<Node> nodes_;
  std::vector<ValueInfo> values_;
  std::vector<Tensor> externals_;
  int arguments_ = 0;
  int carried_ = -1;
  bool is_tuned_ = false;
};

}  // namespace vdcores
