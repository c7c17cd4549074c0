#pragma once

#include <cstring>
#include <initializer_list>
#include <vector>

#include "graph/schedule.h"
#include "graph/value.h"
#include "isa/signature.h"

namespace vdcores {

/// A handler's arguments and one range for each of its ports, inputs first.
struct TaskSpec {
  int share = -1;
  ArgBytes args{};
  std::vector<Range> ports;
  std::optional<int> core;  // if it is placed by hand
};

/// Collects the tasks to which an operator is lowered.
class TaskList {
 public:
  TaskList(const Machine& machine, const Schedule& schedule) : machine_(machine), schedule_(schedule) {}

  /// How many tasks can run at once.
  int cores() const { return schedule_.cores_on(machine_); }
  const Machine& machine() const { return machine_; }
  /// With the rules for this operator applied.
  const Schedule& schedule() const { return schedule_; }

  /// The tasks added next belong to this share, which is below `cores()`. A share's tasks run on one
  /// core, in order. An operator that names no shares has its tasks dealt out evenly.
  void begin_share(int share) { share_ = share; }
  /// The tasks added next run on this core of the machine, whatever the schedule says.
  void pin_to(int core) { core_ = core; }
  void need_scratch(int bytes) { scratch_bytes_ = bytes; }
  /// For a handler that would wait for ever with fewer.
  void need_bulk_slots(int slots) { bulk_slots_ = slots; }

  int scratch_bytes() const { return scratch_bytes_; }
  int bulk_slots() const { return bulk_slots_; }
  std::vector<TaskSpec> take() { return std::move(specs_); }

 protected:
  TaskSpec& append(std::initializer_list<Range> ports) {
    return specs_.emplace_back(TaskSpec{share_, {}, ports, core_});
  }

 private:
  const Machine& machine_;
  const Schedule& schedule_;
  std::vector<TaskSpec> specs_;
  int share_ = -1;
  std::optional<int> core_;
  int scratch_bytes_ = 0;
  int bulk_slots_ = 1;
};

template <class Handler, class Ports = PortsOf<Handler>>
class Tasks;

template <class Handler, class... Ports>
class Tasks<Handler, TypeList<Ports...>> : public TaskList {
  template <class Port>
  using RangeFor = Range;

 public:
  using Args = typename Handler::Args;
  static_assert(std::is_trivially_copyable_v<Args> && sizeof(Args) <= kMaxArgBytes);
  using TaskList::TaskList;

  void add(const Args& args, const RangeFor<Ports>&... ports) {
    std::memcpy(append({ports...}).args.data(), &args, std::is_empty_v<Args> ? 0 : sizeof args);
  }
};

}  // namespace vdcores
