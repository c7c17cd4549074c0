#include "engine/harness.h"

namespace vdcores {
namespace {

TEST(Adapters, HundredsShareAFewSlots) {
  Harness h({.adapter_slots = 3});
  h.runner->polls_per_load = 1;
  for (int i = 0; i < 300; ++i) {
    const std::string name = std::to_string(i);
    h.load_adapter(name, "folder " + name);
    h.add(request_of({1, 2}, 1 + i % 7, name));
  }
  h.finish();
  EXPECT_EQ(h.runner->adapter_loads, 300);
}

TEST(Adapters, TheLeastRecentlyUsedLeavesTheDevice) {
  Harness h;
  for (const char* name : {"a", "b", "c"}) h.load_adapter(name, name);
  for (const char* name : {"a", "b", "a", "c", "a"}) h.run(request_of({1}, 2, name));
  EXPECT_EQ(h.runner->adapter_loads, 3);
}

TEST(Adapters, ASlowLoadStallsNobody) {
  Harness h;
  h.runner->polls_per_load = 30;
  h.load_adapter("a", "a");
  const RequestId slow = h.add(request_of({1}, 5, "a"));
  const RequestId base = h.add(request_of({1}, 50));
  h.step(20);
  EXPECT_TRUE(h.replies[slow].tokens.empty());
  EXPECT_EQ(h.replies[base].tokens.size(), 20);
  h.finish();
}

TEST(Adapters, ALongQueueForASlowLoadStallsNobody) {
  Harness h;
  h.runner->polls_per_load = 30 * kMaxNumSeqs;
  h.load_adapter("a", "a");
  for (int i = 0; i < 10 * kMaxNumSeqs; ++i) h.add(request_of({1}, 1, "a"));
  const RequestId base = h.add(request_of({1}, 50));
  h.step(20);
  EXPECT_EQ(h.replies[base].tokens.size(), 20);
  EXPECT_EQ(h.engine.stats().running, 1);  // The load would have ended if each step polled for each request.
  h.finish();
}

TEST(Adapters, AQueueForSlotsDoesNotHoldUpTheBaseModel) {
  Harness h({.adapter_slots = 1});
  for (const char* name : {"running", "waiting"}) h.load_adapter(name, name);
  h.add(request_of({1}, 50, "running"));
  for (int i = 0; i < 200; ++i) h.add(request_of({1}, 1, "waiting"));
  const RequestId base = h.add(request_of({1}, 50));
  h.step(20);
  EXPECT_EQ(h.replies[base].tokens.size(), 20);
  h.finish();
}

TEST(Adapters, ABusyAdapterDoesNotKeepItsSlotForever) {
  Harness h({.adapter_slots = 1});
  for (const char* name : {"busy", "rare"}) h.load_adapter(name, name);
  h.add(request_of({1}, 5, "busy"));
  const RequestId rare = h.add(request_of({1}, 5, "rare"));
  for (int i = 0; i < 30; ++i) {
    h.add(request_of({1}, 5, "busy"));
    h.step();
  }
  EXPECT_TRUE(h.replies[rare].last.finish_reason);
  h.finish();
}

TEST(Adapters, UnloadingWaitsForTheRequestsThatUseThem) {
  Harness h;
  h.load_adapter("a", "a");
  h.add(request_of({1}, 20, "a"));
  h.engine.unload_adapter("a");
  EXPECT_TRUE(h.engine.adapters().empty());
  EXPECT_THAT([&] { h.add(request_of({1}, 1, "a")); }, refused_with("no adapter named 'a'"));
  h.step(10);
  EXPECT_EQ(h.runner->registered_adapters(), 1);
  h.finish();
  EXPECT_EQ(h.runner->registered_adapters(), 0);
}

TEST(Adapters, AnIdleOneIsFreedAtOnceAndItsSlotGoesFirst) {
  Harness h;
  for (const char* name : {"a", "b", "c"}) h.load_adapter(name, name);
  for (const char* name : {"a", "b"}) h.run(request_of({1}, 2, name));
  h.engine.unload_adapter("b");
  EXPECT_EQ(h.runner->registered_adapters(), 2);
  for (const char* name : {"c", "a"}) h.run(request_of({1}, 2, name));
  EXPECT_EQ(h.runner->adapter_loads, 3);
}

TEST(Adapters, AreNotBlamedForTheDeviceThatFailsToTakeThem) {
  Harness h;
  h.expects_errors = true;
  h.load_adapter("a", FakeRunner::kFaultingFolder);
  EXPECT_TRUE(h.run(request_of({1}, 5, "a")).last.device_fault);
  EXPECT_FALSE(h.engine.stats().healthy);
  EXPECT_EQ(h.engine.stats().device_faults, 1);
  EXPECT_EQ(h.run(request_of({1}, 5)).last.finish_reason, FinishReason::kLength);
  EXPECT_TRUE(h.engine.stats().healthy);
}

TEST(Adapters, BadOnesAreRefusedAndTheEngineGoesOn) {
  Harness h;
  h.expects_errors = true;
  h.load_adapter("a", "a");
  EXPECT_THAT([&] { h.load_adapter("b", FakeRunner::kUnsupportedFolder); }, refused_with("use_dora"));
  EXPECT_THAT([&] { h.load_adapter("a", "again"); }, refused_with("already loaded"));
  EXPECT_THAT([&] { h.load_adapter("", "a"); }, refused_with("must not be empty"));
  EXPECT_THAT([&] { h.engine.unload_adapter("b"); }, refused_with("no adapter named 'b'"));
  EXPECT_THAT(h.engine.adapters(), testing::ElementsAre("a"));

  h.load_adapter("cut", FakeRunner::kUnreadableFolder);
  const RequestId first = h.add(request_of({1}, 5, "cut"));
  const RequestId second = h.add(request_of({1}, 5, "cut"));
  EXPECT_EQ(h.run(request_of({1}, 5, "a")).last.finish_reason, FinishReason::kLength);
  for (const RequestId id : {first, second}) {
    EXPECT_THAT(h.replies[id].last.error, testing::HasSubstr("cut short"));
    EXPECT_FALSE(h.replies[id].last.device_fault);
  }
  EXPECT_EQ(h.runner->registered_adapters(), 2);
}

}  // namespace
}  // namespace vdcores
