// Random graphs under random schedules on random machines verify, finish, and match plain loops exactly.
#include <set>
#include <tuple>

#include "compiler/compiler.h"
#include "support/devices.h"
#include "support/random_graph.h"
#include "support/rig.h"

namespace vdcores::testing {
namespace {

constexpr uint64_t kFewestSeeds = 60;

class RandomGraphs : public DeviceTest {
 protected:
  /// A real GPU imitates as much of the machine as it has.
  Machine open_random_machine(uint64_t seed) {
    Machine machine = random_machine(seed);
    machine.polling = GetParam() != Device::kCpu;
    if (GetParam() == Device::kGpu) {
      const Machine& real = backend_->machine();
      machine.cores = std::min(machine.cores, real.cores);
      machine.shared_bytes = std::min(machine.shared_bytes, real.shared_bytes);
      machine.bulk_copies = machine.bulk_copies && real.bulk_copies;
    } else if (GetParam() == Device::kEmulator) {
      backend_ = open(Device::kEmulator, machine, seed);
      backend_->set_options({.poison = true});
    }
    return machine;
  }
};

TEST_P(RandomGraphs, MatchAPlainEvaluation) {
  const uint64_t seeds = GetParam() == Device::kEmulator ? kFewestSeeds : 400;
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    const Machine machine = open_random_machine(seed);
    const Schedule schedule = random_schedule(seed, machine);
    SCOPED_TRACE(
        fmt::format("seed {} on {} SMs of {} under {}", seed, machine.cores, machine.name, schedule.text()));
    const RandomGraph random(seed, machine, schedule);
    ASSERT_NO_THROW({
      Rig rig(*backend_, random.graph());
      // The first run leaves zeros wherever a stale read could find them.
      rig.run(random.table());
      for (const auto& [name, values] : random.inputs()) rig.write(name, values);
      rig.run(random.table());
      for (const auto& [name, values] : random.outputs()) ASSERT_EQ(rig.read(name), values) << name;
    });
  }
}

VD_TEST_ON_EVERY_DEVICE(RandomGraphs);

TEST(RandomPrograms, HaveEveryLinkOnEveryKindOfPortAndFlow) {
  std::set<std::tuple<Link, bool, int>> kinds;
  for (uint64_t seed = 0; seed < kFewestSeeds; ++seed) {
    const Machine machine = random_machine(seed);
    const Program program = compile(RandomGraph(seed, machine, random_schedule(seed, machine)).graph());
    for (const CoreStreams& streams : program.cores)
      for (int flow = 0; flow < kFlows; ++flow)
        for (const Load& load : streams.flows[flow])
          if (load.link != Link::kNone) kinds.emplace(load.link, load.is_held(), flow);
  }
  // Three links, held or streamed, on the small flow; and the bulk flow streams what a counter links.
  EXPECT_EQ(kinds.size(), 3 * 2 + 1);
}

}  // namespace
}  // namespace vdcores::testing
