#include <filesystem>
#include <fstream>
#include <sstream>

#include "compiler/listings.h"
#include "ops/linear/linear.h"
#include "support/random_graph.h"

namespace vdcores::testing {
namespace {

class ScheduleFile : public ::testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove(path_); }

  Schedule read(const std::string& content) const {
    std::ofstream(path_, std::ios::binary) << content;
    return Schedule::parse(path_);
  }

  std::string path_ = fmt::format("{}k={}.schedule", ::testing::TempDir(), std::random_device()());
};

TEST(Schedule, LaterRulesWinAndTheRestIsInherited) {
  const Schedule schedule =
      Schedule::parse("ahead_in_flight=4,run_ahead=0 [*.mlp] tile=32, sms=0-2+7 [layers.1] tile=16 split=k");
  EXPECT_EQ(schedule.pacing.ahead_in_flight, 4);
  EXPECT_EQ(schedule.of("head").tile, 0);
  EXPECT_EQ(schedule.of("layers.0.mlp.up").tile, 32);
  const Schedule own = schedule.of("layers.1.mlp.up");
  EXPECT_EQ(own.tile, 16);
  EXPECT_EQ(own.split, Split::kK);
  EXPECT_EQ(own.sms, (std::vector{0, 1, 2, 7}));
  EXPECT_FALSE(own.run_ahead);
  EXPECT_EQ(schedule.unmatched({{"layers.0.mlp"}}), std::vector<std::string>{"layers.1"});
}

TEST(Schedule, PatternsMatchWholeNamesOrTheirDottedBeginnings) {
  const auto matches = [](const char* pattern, const char* name) {
    return Schedule::Rule{pattern}.matches(name);
  };
  EXPECT_TRUE(matches("*", "a.b"));
  EXPECT_TRUE(matches("layers.1", "layers.1.mlp"));
  EXPECT_TRUE(matches("*q_proj*", "attn.q_proj+k_proj"));
  EXPECT_TRUE(matches("*ab*ab", "aabaab"));
  EXPECT_FALSE(matches("layers.1", "layers.10.mlp"));
  EXPECT_FALSE(matches("mlp", "layers.1.mlp"));
  EXPECT_FALSE(matches("a.b", "a"));
}

TEST(Schedule, MistakesAreRefusedByName) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"prefech=1", R"(no option "prefech" for a program; the options are)"},
      {"[x] ahead_in_flight=1", R"(no option "ahead_in_flight" for an operator)"},
      {"run_ahead=2", R"(run_ahead takes a whole number from 0 to 1, not "2")"},
      {"tile=16x", "tile takes a whole number"},
      {"tile=99999999999", "tile takes a whole number"},
      {"tile= run_ahead", "tile takes a whole number"},
      {"link=fast", "link takes one of auto, local, polled, counter"},
      {"sms=3-1", "sms takes"},
      {"sms=0-3+2", "sms takes"},
      {"sms=1+", "sms takes"},
      {"[x tile=16", "lacks its closing bracket"},
      {"[] tile=16", "is no pattern"},
      {"missing.schedule", R"("missing.schedule": it is neither key=value options nor a file)"},
      {".", "neither key=value options nor a file"},
      {"vdcores-schedule 2", R"(version "2", and this build reads version 1)"},
      {"cores=133", "but h100 has 132"},
      {"shared_kib=228", "is more than h100 has"},
      {"shared_kib=1", "less than the runtime itself takes"},
      {"cores=8 [x] sms=4-8", "[x] has sms=4-8, but on h100 they go from 0 to 7"}};
  for (const auto& mistake : mistakes)
    EXPECT_THAT([&] { Graph(Machine::named("h100"), Schedule::parse(mistake.first)); },
                refuses(mistake.second));
}

TEST_F(ScheduleFile, HasAVersionAndOnlyWhatDiffersFromTheDefaults) {
  Schedule schedule{.run_ahead = false};
  schedule.set("*.down_proj", "sms=0+1+2+5,split=k").save(path_);
  EXPECT_EQ(Schedule::parse(path_).text(),
            "vdcores-schedule 1\nrun_ahead=0\n[*.down_proj] sms=0-2+5 split=k\n");
  EXPECT_THAT([&] { schedule.save(path_ + "/inside"); }, refuses("cannot be written"));
}

TEST_F(ScheduleFile, MayHaveCommentsAndComeFromWindows) {
  const Schedule schedule =
      read("\xEF\xBB\xBF# tuned\r\nvdcores-schedule 1\r\n[a b]# [c]\r\n  tile=32 # tile=48\r\n");
  EXPECT_EQ(schedule.text(), "vdcores-schedule 1\n[a b] tile=32\n");
}

// Users have stored these, so an option that is retired must still be read.
TEST_F(ScheduleFile, OfVersion1MayHaveEveryOption) {
  const std::string text =
      "vdcores-schedule 1\n"
      "polled_links=0 local_links=0 evict_first=0 prefetch=0 polled_rows=4 polled_kib=32\n"
      "ahead_in_flight=2 urgent_in_flight=5 bulk_slots=8 small_slots=4 balance_attention=0\n"
      "split_above_kib=128 cores=108 shared_kib=99 bulk_copies=0\n"
      "[a] sms=0-2+7 tile=32 split=k k_splits=2 link=counter run_ahead=0 poll_early=1\n"
      "small_chunk_bytes=2048\n";
  const Schedule schedule = read(text);
  std::istringstream words(text);
  for (std::string word; words >> word;) EXPECT_THAT(schedule.text(), ::testing::HasSubstr(word));
  EXPECT_EQ(schedule.cores, 108);
  EXPECT_EQ(schedule.of("a").link, LinkChoice::kCounter);
}

TEST_F(ScheduleFile, IsNamedInItsErrors) {
  EXPECT_THAT([&] { read("tile=16"); },
              refuses(".schedule\": a schedule file begins with 'vdcores-schedule 1'"));
  EXPECT_THAT([&] { read(std::string("\xFF\xFEv\0d\0", 6)); }, refuses(".schedule\": it is not UTF-8"));
  EXPECT_THAT([&] { read("vdcores-schedule 1\ntile=x"); }, refuses(".schedule\": tile takes"));
}

TEST_F(ScheduleFile, GivesTheSameProgramAgain) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const Machine machine = random_machine(seed);
    const Schedule schedule = random_schedule(seed, machine);
    schedule.save(path_);
    EXPECT_EQ(listing(compile(RandomGraph(seed, machine, Schedule::parse(path_)).graph())),
              listing(compile(RandomGraph(seed, machine, schedule).graph())));
  }
}

Program product(int rows, const std::string& schedule) {
  Graph graph = graph_on(8, schedule);
  const Value x = copy(graph, "x", bf16_input(graph, "in", rows, 1024));
  output(graph, "out", linear(graph, "y", x, weight(graph, "w", 128, 1024)));
  return verified(graph);
}

std::vector<Region> weight_tiles(const Program& program, int core) {
  std::vector<Region> tiles;
  for (const Load& load : program.cores[core].flow(Flow::kBulk)) tiles.push_back(load.region);
  return tiles;
}

TEST(Schedule, SetsAnOperatorsCoresAndTile) {
  EXPECT_EQ(cores_of(product(1, "[y] sms=2+5"), "y"), (std::vector{2, 5}));
  EXPECT_EQ(weight_tiles(product(1, "[y] sms=2+5 tile=32"), 5),
            (std::vector<Region>{{{64, 32}, {0, 1024}}, {{96, 32}, {0, 1024}}}));
}

TEST(Schedule, SplitsAProductByRowsOrByK) {
  EXPECT_EQ(weight_tiles(product(16, "[y] split=rows"), 7), (std::vector<Region>{{{112, 16}, {0, 1024}}}));
  for (const int rows : {1, 16}) {
    const Program program = product(rows, "[y] split=k k_splits=2 tile=32");
    EXPECT_EQ(weight_tiles(program, 7), (std::vector<Region>{{{96, 32}, {512, 512}}}));
    EXPECT_EQ(program.nodes.back().handler, "finish_product<32>");
  }
}

}  // namespace
}  // namespace vdcores::testing
