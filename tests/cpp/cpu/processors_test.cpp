#include "runtime/cpu/processors.h"

#include <numeric>
#include <vector>

#include "checkpoint/model_folder.h"

namespace vdcores::cpu {
namespace {

/// A made-up host's /sys and /proc.
class HostTest : public ModelFolderTest {
 protected:
  void put(const std::string& name, const std::string& line) const {
    std::filesystem::create_directories((folder_ / name).parent_path());
    write(name, line + "\n");
  }
  void describe(int processor, const std::string& name, const std::string& line) const {
    put("sys/devices/system/cpu/cpu" + std::to_string(processor) + "/" + name, line);
  }
  void pair_up(int a, int b) const {
    for (const int processor : {a, b})
      describe(processor, "topology/thread_siblings_list", std::to_string(a) + "," + std::to_string(b));
  }
  int threads_on(int processors) const {
    std::vector<int> all(processors);
    std::iota(all.begin(), all.end(), 0);
    return default_threads(folder_, all);
  }
};

TEST_F(HostTest, AHostThatSaysNothingGetsAThreadForEachProcessor) { EXPECT_EQ(threads_on(6), 6); }

TEST_F(HostTest, HyperthreadsShareAThread) {
  for (int core = 0; core < 4; ++core) pair_up(core, core + 4);
  EXPECT_EQ(threads_on(8), 4);
  EXPECT_EQ(default_threads(folder_, std::vector{1, 5, 6}), 2);
}

TEST_F(HostTest, EfficiencyCoresCountOnlyWhereTheyAreTheMajority) {
  for (int core = 0; core < 4; ++core) pair_up(2 * core, 2 * core + 1);
  put("sys/devices/cpu_atom/cpus", "8-10,11,12-15");
  EXPECT_EQ(threads_on(12), 4);
  EXPECT_EQ(threads_on(16), 12);
  EXPECT_EQ(default_threads(folder_, std::vector{8, 9}), 2);
}

TEST_F(HostTest, ArmsLittleCoresAreKnownByTheirCapacity) {
  for (int core = 0; core < 8; ++core)
    describe(core, "cpu_capacity", core < 3 ? "400" : core < 7 ? "870" : "1024");
  EXPECT_EQ(threads_on(8), 5);
}

TEST_F(HostTest, TheTightestControlGroupSetsTheQuota) {
  put("proc/self/cgroup", "1:name=systemd:/other\n0::/pods/one");
  put("sys/fs/cgroup/cpu.max", "max 100000");
  put("sys/fs/cgroup/pods/one/cpu.max", "800000 100000");
  EXPECT_EQ(threads_on(64), 8);
  EXPECT_EQ(threads_on(4), 4);
  put("sys/fs/cgroup/pods/cpu.max", "350000 100000");
  EXPECT_EQ(threads_on(64), 3);
  put("sys/fs/cgroup/cpu.max", "50000 100000");
  EXPECT_EQ(threads_on(64), 1);
}

TEST_F(HostTest, TheOlderControlGroupsSetAQuotaToo) {
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(threads_on(64), 64);
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000");
  EXPECT_EQ(threads_on(64), 2);
}

TEST(DefaultThreads, OnlyASmallModelGetsFewer) {
  EXPECT_EQ(default_threads_for(100 << 10), 1);
  EXPECT_EQ(default_threads_for(int64_t{1} << 40), default_threads());
}

}  // namespace
}  // namespace vdcores::cpu
