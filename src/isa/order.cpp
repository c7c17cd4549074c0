#include "isa/order.h"

#include <algorithm>
#include <climits>
#include <map>
#include <utility>

#include "base/require.h"

namespace vdcores {
namespace {

void raise_to(Clock& clock, const Clock& other) {
  std::ranges::transform(clock, other, clock.begin(), greater<int>);
}

class AbstractRun {
 public:
  explicit AbstractRun(const Program& program)
      : program_(program),
        writes_(writes_by_tensor(program)),
        done_(program.cores.size()),
        pairs_done_(program.cores.size()),
        known_(program.cores.size(), done_),
        signalled_(program.counters.size(), done_),
        signals_(program.counters.size()),
        lifetimes_(program.tensors.size()) {}

  std::vector<Lifetime> finish() {
    for (bool moved = true; std::exchange(moved, false);)
      for (int core = 0; core < std::ssize(done_); ++core)
        for (; has_work(core) && blocker(core) == nullptr; moved = true) run(core);
    for (int core = 0; core < std::ssize(done_); ++core)
      if (has_work(core))
        refuse(
            "the program would deadlock: {} waits for '{}', whose writers are in a cycle with it or never "
            "signal",
            program_.describe(core, done_[core]), program_.tensors[blocker(core)->tensor].name);
    return std::move(lifetimes_);
  }

 private:
  bool has_work(int core) const { return done_[core] < std::ssize(program_.cores[core].tasks); }

  // Loads are in task order and fit their slots, so a ring can delay a task but never stop it.
  const Load* blocker(int core) {
    if (const Load* load = unwritten_load(core)) return load;
    const Load* paired = paired_load(core);
    return paired == nullptr || partner_is_there(core) ? nullptr : paired;
  }

  template <class Is>
  const Load* find_load(int core, Is is) const {
    const CoreStreams& streams = program_.cores[core];
    for (const TaskInput& input : streams.tasks[done_[core]].inputs)
      if (const Load* load = streams.load_of(input); load != nullptr && is(*load)) return load;
    return nullptr;
  }

  const Load* unwritten_load(int core) {
    return find_load(core, [&](const Load& load) { return !can_start(load); });
  }
  const Load* paired_load(int core) const {
    return find_load(core, [](const Load& load) { return load.is_paired; });
  }

  // Paired loads move together, so the partner must be able to run its task too, or have run it.
  bool partner_is_there(int core) {
    const int partner = core ^ 1;
    if (pairs_done_[partner] != pairs_done_[core]) return pairs_done_[partner] > pairs_done_[core];
    return has_work(partner) && paired_load(partner) != nullptr && unwritten_load(partner) == nullptr;
  }

  bool can_start(const Load& load) {
    if (load.link == Link::kCounter) return signals_[load.counter] >= program_.counters[load.counter];
    if (load.link != Link::kPolled) return true;
    const std::vector<Write>& writes = writes_[load.tensor];
    size_t& checked = writes_seen_[{load.tensor, load.gather ? Region{} : load.region}];
    for (; checked < writes.size(); ++checked) {
      const Write& write = writes[checked];
      const bool needed = load.gather || write.region.overlap(load.region) > 0;
      if (needed && done_[write.task.core] <= write.task.index) return false;
    }
    return true;
  }

  void run(int core) {
    const CoreStreams& streams = program_.cores[core];
    const Task& task = streams.tasks[done_[core]++];
    Clock& known = known_[core];
    // A handler may write before its streams arrive, so this task's own waits do not count yet.
    for (const TaskOutput& output : task.outputs)
      for (const Store& store : output.stores)
        if (Lifetime* life = touch(store.tensor, core))
          std::ranges::transform(life->start, known, life->start.begin(), lesser<int>);
    for (const TaskInput& input : task.inputs) {
      const Load* load = streams.load_of(input);
      if (load == nullptr) continue;
      touch(load->tensor, core);
      pairs_done_[core] += load->is_paired ? 1 : 0;
      // A polled value orders nothing but itself, and an empty list waits for nothing.
      if (load->link == Link::kCounter && !load->is_listed()) raise_to(known, signalled_[load->counter]);
    }
    known[core] = done_[core];
    if (task.signal < 0) return;
    ++signals_[task.signal];
    raise_to(signalled_[task.signal], known);
  }

  Lifetime* touch(int tensor, int core) {
    if (program_.tensors[tensor].storage != Storage::kArena) return nullptr;
    Lifetime& life = lifetimes_[tensor];
    if (life.end.empty()) life = {Clock(done_.size(), INT_MAX), Clock(done_.size())};
    life.end[core] = done_[core];
    return &life;
  }

  const Program& program_;
  std::vector<std::vector<Write>> writes_;
  std::map<std::pair<int, Region>, size_t> writes_seen_;
  Clock done_;
  std::vector<int> pairs_done_;   // by core: the paired loads of its finished tasks
  std::vector<Clock> known_;      // by core
  std::vector<Clock> signalled_;  // by counter
  std::vector<int> signals_;
  std::vector<Lifetime> lifetimes_;
};

}  // namespace

std::vector<std::vector<Write>> writes_by_tensor(const Program& program) {
  std::vector<std::vector<Write>> writes(program.tensors.size());
  for (int core = 0; core < std::ssize(program.cores); ++core)
    for (int index = 0; const Task& task : program.cores[core].tasks) {
      for (const TaskOutput& output : task.outputs)
        for (const Store& store : output.stores)
          writes[store.tensor].push_back({{core, index}, output.region(store), output.scattered});
      ++index;
    }
  return writes;
}

bool Lifetime::ends_before(const Lifetime& later) const {
  return std::ranges::equal(end, later.start, std::less_equal{});
}

std::vector<Lifetime> trace_lifetimes(const Program& program) { return AbstractRun(program).finish(); }

}  // namespace vdcores
