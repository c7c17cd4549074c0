// Flows, links and the reuse of memory, as the listings of small graphs show them.
#include <algorithm>

#include "compiler/listings.h"
#include "ops/gather_rows.h"
#include "ops/linear/linear.h"

namespace vdcores::testing {
namespace {

using ::testing::HasSubstr;

Graph residual_block(const std::string& schedule = "") {
  Graph graph = graph_on(2, schedule);
  const Value x = linear(graph, "x", bf16_input(graph, "in", 1, 32), weight(graph, "w0", 32, 32));
  const Value h = linear(graph, "h", x, weight(graph, "w1", 64, 32));
  output(graph, "out", linear(graph, "y", h, weight(graph, "w2", 32, 64), {.add = x}));
  return graph;
}

TEST(Links, WeightsRunAheadActivationsArePolledAndTheResidualStays) {
  EXPECT_EQ(listing_of(residual_block(), 1), R"(
core 1
   0 linear<1> x
       bulk   w0[16:32, :] by 16x512
       small  in[:, :] by 1x2048
       store  x[:, 16:32] bf16 polled
       store  x local
   1 linear<1> h
       bulk   w1[32:64, :] by 16x512
       small  x[:, :] by 1x2048 polled after 1
       store  h[:, 32:64] bf16 polled
   2 linear<1> y
       bulk   w2[16:32, :] by 16x512
       small  h[:, :] by 1x2048 polled after 2
       local  x
       store  out[:, 16:32] f32
)");
}

TEST(Links, CountersCanCarryEverythingAndLoadsCanWaitTheirTurn) {
  EXPECT_EQ(listing_of(residual_block("link=counter [h] run_ahead=0"), 1), R"(
core 1
   0 linear<1> x
       bulk   w0[16:32, :] by 16x512
       small  in[:, :] by 1x2048
       store  x[:, 16:32] f32
       store  x[:, 16:32] bf16
       signal counter 0
   1 linear<1> h
       bulk   w1[32:64, :] by 16x512 after 1
       small  x[:, :] by 1x2048 counter 0 after 1
       store  h[:, 32:64] bf16
       signal counter 1
   2 linear<1> y
       bulk   w2[16:32, :] by 16x512
       small  h[:, :] by 1x2048 counter 1
       small  x[:, 16:32] held counter 0
       store  out[:, 16:32] f32
)");
}

TEST(Links, TheBulkFlowStandsStillOnlyIfNoOperatorRunsAhead) {
  EXPECT_EQ(verified(residual_block("run_ahead=0")).pacing.ahead_in_flight, 0);
  EXPECT_GT(verified(residual_block("run_ahead=0 [h] run_ahead=1")).pacing.ahead_in_flight, 0);
}

TEST(Links, IndependentRowBlocksHaveCountersOfTheirOwnAndACoreSignalsOnce) {
  Graph graph = graph_on(2, "local_links=0");
  const Value a = copy(graph, "a", bf16_input(graph, "x", 16, 16), {.row_blocks = 2, .col_blocks = 2});
  output(graph, "y", copy(graph, "b", a, {.row_blocks = 2}));
  EXPECT_EQ(verified(graph).counters, (std::vector{1, 1}));
  EXPECT_EQ(listing_of(graph, 1), R"(
core 1
   0 gather_rows a
       bulk   x[8:16, 0:8] by 1x64
       store  a[8:16, 0:8] bf16
   1 gather_rows a
       bulk   x[8:16, 8:16] by 1x64
       store  a[8:16, 8:16] bf16
       signal counter 1
   2 gather_rows b
       small  a[8:16, :] by 1x64 counter 1
       store  y[8:16, :] f32
)");
}

/// "first" writes two rows of a value, on cores 0 and 1, and "second" the other two. Core 2 reads all four.
Program with_two_writers(bool second_reads_first, int second_cores) {
  Graph graph = graph_on(3, "link=counter");
  const Value x = bf16_input(graph, "x", 2, 16), both = graph.result("both", 4, 16),
              y = graph.result("y", 4, 16);
  const auto add_writer = [&](const std::string& name, Value from, Span rows, int cores) {
    graph.add<GatherRows>(name, [=](Tasks<GatherRows>& tasks) {
      for (int core = 0; core < cores; ++core) {
        tasks.pin_to(core);
        tasks.add({}, from.row_range({0, 2 / cores}), both.row_range(rows.part(core, cores)));
      }
    });
  };
  add_writer("first", x, {0, 2}, 2);
  add_writer("second", second_reads_first ? both : x, {2, 2}, second_cores);
  copy_on(graph, 2, "reader", both.all(), y.all());
  output(graph, "y", y);
  return verified(graph);
}

// In one counter with the second's signals, the first's would never be complete for the second.
TEST(Links, AReaderOfTwoOperatorsWaitsOnlyForTheLaterOnACoreThatRunsBoth) {
  const Program program = with_two_writers(true, 2);
  const auto awaited_by = [&](int core) { return program.cores[core].flow(Flow::kSmall).back().counter; };
  EXPECT_EQ(program.counters, (std::vector{1, 2}));
  EXPECT_EQ(awaited_by(1), program.cores[0].tasks[0].signal);
  for (const int core : {0, 1}) EXPECT_EQ(awaited_by(2), program.cores[core].tasks[1].signal);
}

TEST(Links, ItStillWaitsForTheEarlierOnACoreThatRunsOnlyThat) {
  const Program program = with_two_writers(false, 1);
  EXPECT_EQ(program.counters, std::vector{2});
  EXPECT_LT(program.cores[0].tasks[0].signal, 0);
  EXPECT_EQ(program.cores[0].tasks[1].signal, 0);
  EXPECT_EQ(program.cores[1].tasks[0].signal, 0);
}

TEST(Links, WhatCannotBePolledGoesByCounter) {
  const auto storage_of = [](int rows, int cols, const std::string& schedule) {
    Graph graph = graph_on(2, schedule + " [b] sms=1");
    output(graph, "y", copy(graph, "b", copy(graph, "a", bf16_input(graph, "x", rows, cols))));
    return verified(graph).tensors.back().storage;
  };
  EXPECT_EQ(storage_of(8, 16, ""), Storage::kPolled);
  EXPECT_EQ(storage_of(9, 16, ""), Storage::kArena);
  EXPECT_EQ(storage_of(9, 16, "link=polled"), Storage::kPolled);
  EXPECT_EQ(storage_of(1, 12, "link=polled"), Storage::kArena);  // its last unit is not all written
  EXPECT_EQ(storage_of(1, 16, "polled_links=0"), Storage::kArena);
}

TEST(Fusion, AStreamTakesAPartOfSeveralProducersFromSharedMemory) {
  Graph graph = graph_on(2);
  const Value x = bf16_input(graph, "x", 2, 64), a = graph.result("a", 2, 64), b = graph.result("b", 1, 16);
  for (const Span cols : {Span{32, 16}, Span{48, 16}})
    copy_on(graph, 1, "a", x.col_range(cols), a.col_range(cols));
  copy_on(graph, 1, "b", a.at({1, 1}, {40, 16}), b.all());
  output(graph, "y", b);
  EXPECT_EQ(listing_of(graph, 1), R"(
core 1
   0 gather_rows a
       bulk   x[:, 32:48] by 2x16
       store  a local
   1 gather_rows a
       bulk   x[:, 48:64] by 2x16
       store  a local
   2 gather_rows b
       small  a[1:2, 8:24] by 1x16 local after 2
       store  y[:, :] f32
)");
}

TEST(Fusion, AHeldPortSeesSeveralProducersInPlaceAndGetsACopyOfAPart) {
  const auto listing_with = [](int producers, const std::string& schedule) {
    Graph graph = graph_on(1, schedule);
    const Value x = bf16_input(graph, "x", 1, 32), a = copy(graph, "a", x, {.col_blocks = producers});
    output(graph, "out", linear(graph, "y", x, weight(graph, "w", 32, 32), {.add = a}));
    return listing_of(graph, 0);
  };
  EXPECT_THAT(listing_with(4, ""), HasSubstr("       local  a\n"));
  EXPECT_THAT(listing_with(1, "tile=16"), HasSubstr("small  a[:, 16:32] held local after 1\n"));
}

Graph two_copies(const std::string& schedule, Cut second, int cols = 64) {
  Graph graph = graph_on(8, schedule);
  output(graph, "y",
         copy(graph, "b", copy(graph, "a", bf16_input(graph, "x", 2, cols), {.row_blocks = 2}), second));
  return graph;
}

TEST(Fusion, ConsumersFollowTheirProducersUnlessThatCostsParallelism) {
  const Cut same{.row_blocks = 2}, finer{.row_blocks = 2, .col_blocks = 2};
  EXPECT_EQ(cores_of(verified(two_copies("[a] sms=3+7", same)), "b"), (std::vector{3, 7}));
  EXPECT_EQ(cores_of(verified(two_copies("local_links=0 [a] sms=3+7", same)), "b"), (std::vector{0, 4}));
  EXPECT_EQ(cores_of(verified(two_copies("[a] sms=3+7 [b] sms=0-3", same)), "b"), (std::vector{2, 3}));
  EXPECT_EQ(cores_of(verified(two_copies("[a] sms=3+7", finer)), "b"), (std::vector{0, 2, 4, 6}));
  EXPECT_EQ(cores_of(verified(two_copies("[a] sms=3+7 [b] link=local", finer)), "b"),
            (std::vector{3, 3, 7, 7}));
}

TEST(Fusion, LargeValuesAndTunedGraphsFuseOnlyOnRequest) {
  const auto is_fused = [](const Graph& graph) {
    return verified(graph).tensors.back().storage == Storage::kLocal;
  };
  const auto tuned = [](Graph graph) { return graph.mark_as_tuned(), graph; };
  const Cut cut{.row_blocks = 2};
  EXPECT_TRUE(is_fused(two_copies("", cut)));
  EXPECT_FALSE(is_fused(tuned(two_copies("", cut))));
  EXPECT_TRUE(is_fused(tuned(two_copies("link=local", cut))));
  EXPECT_FALSE(is_fused(two_copies("", cut, 16384)));
  EXPECT_TRUE(is_fused(two_copies("link=local", cut, 16384)));
  EXPECT_FALSE(is_fused(two_copies("link=local", cut, 65536)));
}

TEST(Memory, TasksOfOneOperatorShareAHeldRange) {
  Graph graph = graph_on(1, "tile=16");
  const Norm norm{bf16_input(graph, "gain", 1, 32)};
  output(graph, "out", linear(graph, "y", bf16_input(graph, "x", 1, 32), weight(graph, "w", 48, 32), {norm}));
  const Program program = verified(graph);
  EXPECT_EQ(program.cores[0].tasks.size(), 3);
  EXPECT_EQ(std::ranges::count_if(program.cores[0].flow(Flow::kBulk), &Load::is_held), 1);
}

TEST(Memory, ALongChainNeedsNoMoreArenaThanAShortOne) {
  const auto chain = [](int length, const std::string& schedule) {
    Graph graph = graph_on(2, schedule);
    Value x = bf16_input(graph, "x", 2, 64);
    for (int index = 0; index < length; ++index)
      x = copy(graph, fmt::format("copy.{}", index), x, index % 2 == 0 ? Cut{2, 1} : Cut{1, 2});
    output(graph, "y", x);
    return verified(graph);
  };
  constexpr int kValueBytes = 256;
  EXPECT_EQ(chain(20, "link=counter").arena_bytes, chain(6, "link=counter").arena_bytes);
  EXPECT_LE(chain(20, "link=counter").arena_bytes, 4 * kValueBytes);
  EXPECT_EQ(chain(20, "link=polled").polled_bytes, 19 * kValueBytes);
}

}  // namespace
}  // namespace vdcores::testing
