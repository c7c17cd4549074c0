// How narrow products are cut and linked.
#include <gmock/gmock.h>

#include "isa/listing.h"
#include "ops/formats/formats.h"
#include "ops/linear/operands.h"
#include "support/shape_programs.h"

namespace vdcores::testing {
namespace {

using ::testing::ElementsAre;

std::vector<std::string> handlers_of_product(int rows, int k, int weight_rows, const std::string& schedule,
                                             WeightFormat format = WeightFormat::kBf16) {
  Graph graph(Machine::named("h100"), Schedule::parse(schedule));
  linear(graph, "y", graph.result("x", rows, k), weight_constant(graph, "w", weight_rows, k, format),
         {.format = format});
  std::vector<std::string> handlers;
  for (const Node& node : graph.nodes()) handlers.push_back(node.handler);
  return handlers;
}

TEST(NarrowProducts, AreCutAlongKWhereThatPaysAndKSplitsAloneCutsNoOther) {
  EXPECT_THAT(handlers_of_product(8, 8192, 2048, ""), ElementsAre("linear<8>", "sum_parts<8>"));
  EXPECT_THAT(handlers_of_product(8, 8192, 2048, "split=rows"), ElementsAre("linear<8>"));
  EXPECT_THAT(handlers_of_product(8, 2048, 2048, "k_splits=4"), ElementsAre("linear<8>"));
  EXPECT_THAT(handlers_of_product(8, 2048, 2048, "narrow_rows=16 k_splits=4"),
              ElementsAre("linear<8>", "sum_parts<8>"));
}

TEST(NarrowProducts, ThatAreDeterministicAreCutOnlyBetweenTheirParts) {
  EXPECT_THAT(handlers_of_product(8, 8192, 2048, "deterministic=1"),
              ElementsAre("linear_ordered<8>", "sum_parts<8>"));
  // Three parts are no group of rows.
  EXPECT_THAT(handlers_of_product(8, 8192, 2048, "deterministic=1 k_splits=3"),
              ElementsAre("linear_ordered<8>"));
}

TEST(NarrowProducts, ThatAreDeterministicHaveMorePartsIfTheyAreLong) {
  const auto parts_of = [](int k) { return k / ordered_part_cols(Machine::named("h100"), {}, k, 2048); };
  EXPECT_EQ(parts_of(4096), 4);
  EXPECT_EQ(parts_of(8192), 8);
}

TEST(NarrowProducts, AreStackedFromEightRowsOnByTheirFormat) {
  constexpr WeightFormat kFp8 = formats::kId<formats::Fp8>, kInt4 = formats::kId<formats::Int4<128>>;
  EXPECT_THAT(handlers_of_product(8, 2048, 16384, "", kFp8), ElementsAre("linear_stacked<8,fp8>"));
  EXPECT_THAT(handlers_of_product(8, 2048, 16384, "tile=64", kFp8), ElementsAre("linear<8,fp8>"));
  EXPECT_THAT(handlers_of_product(4, 2048, 16384, "", kFp8), ElementsAre("linear<4,fp8>"));
  EXPECT_THAT(handlers_of_product(8, 2048, 4096, "", kFp8), ElementsAre("linear<8,fp8>"));
  EXPECT_THAT(handlers_of_product(8, 2048, 4096, "", kInt4), ElementsAre("linear_stacked<8,int4>"));
  EXPECT_THAT(handlers_of_product(8, 2048, 16384, ""), ElementsAre("linear<8>"));
  EXPECT_THAT(handlers_of_product(8, 2048, 16384, "narrow_rows=16 tile=128"), ElementsAre("linear<8>"));
  EXPECT_THAT(handlers_of_product(8, 2048, 4096, "tile=128", kFp8), ElementsAre("linear_stacked<8,fp8>"));
}

TEST(NarrowProducts, GiveTheFirstCoresTheSmallerShares) {
  EXPECT_THAT(narrow_shares(6 * kWeightGroup, 4),
              ElementsAre(Span{0, 1}, Span{1, 1}, Span{2, 2}, Span{4, 2}));
  EXPECT_THAT(narrow_shares(kWeightGroup + 1, 4), ElementsAre(Span{0, 1}, Span{1, 1}));
}

TEST(NarrowProducts, InTwelveBitsHaveMoreSlotsOnTheCoresThatReadNoKv) {
  const auto ring_of = [](int core, const char* schedule) {
    const Program program = compile_shape("llama-3.1-8b", "h100", {Stage::kWhole, {}}, schedule, "packed12");
    const Ring ring = program.bulk_ring_of(program.cores[core]);
    return std::pair(ring.slots, ring.slot_bytes);
  };
  EXPECT_EQ(ring_of(0, ""), std::pair(11, 16 << 10));
  EXPECT_EQ(ring_of(40, ""), std::pair(14, 12 << 10));
  EXPECT_EQ(ring_of(40, "bulk_slots=6").first, 6);
  EXPECT_THAT(memory_plan(compile_shape("llama-3.1-8b", "h100", {Stage::kWhole, {}}, "", "packed12")),
              ::testing::HasSubstr("bulk ring 11x16384 or 14x12288,"));
}

TEST(NarrowProducts, PrefetchUntilXIsMuchOfTheTraffic) {
  const auto prefetches = [](int rows) {
    return compile_shape("llama-3.1-8b", "h100", {Stage::kLayers, {rows}}).pacing.prefetched > 0;
  };
  EXPECT_TRUE(prefetches(1));
  EXPECT_TRUE(prefetches(8));
  EXPECT_FALSE(prefetches(16));
}

TEST(NarrowProducts, PollSixteenRowsUnlessALargeHandlerHasTheRegisters) {
  const auto polls_attention = [](const char* shape, int rows) {
    const Program program = compile_shape(shape, "h100", {Stage::kWhole, {.rows = rows}});
    return std::ranges::any_of(program.tensors, [](const Tensor& tensor) {
      return tensor.name.ends_with("v_proj") && tensor.storage == Storage::kPolled;
    });
  };
  EXPECT_TRUE(polls_attention("llama-3.1-8b", 16));
  EXPECT_FALSE(polls_attention("llama-3.1-8b", 32));
  EXPECT_TRUE(polls_attention("gemma-4-31b", 8));
  EXPECT_FALSE(polls_attention("gemma-4-31b", 16));
}

}  // namespace
}  // namespace vdcores::testing
