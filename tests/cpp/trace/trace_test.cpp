#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "../../../examples/solver.h"
#include "api/device.h"
#include "compiler/compiler.h"
#include "engine/examine.h"
#include "ops/linear/linear.h"
#include "support/devices.h"
#include "support/plain_model.h"
#include "support/rig.h"
#include "support/small_graphs.h"
#include "trace/inspect.h"

namespace vdcores::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

/// Core 0 copies 64 bytes for core 1, which polls for them.
Program relay(const std::string& name) {
  Graph graph(small_gpu(2));
  const Value a = graph.result("a", 1, 32), b = graph.result("b", 1, 32);
  copy_on(graph, 0, "step.0", bf16_input(graph, "x", 1, 32).all(), a.all());
  copy_on(graph, 1, name, a.all(), b.all());
  output(graph, "y", b);
  return compile(graph);
}

Timeline stamped_relay(const std::string& name) {
  Timeline timeline;
  timeline.add(relay(name), {},
               {.tasks = {{5000, 7000, 0, {500, 0}}, {5000, 9000, 0, {0, 3000}}},
                .loads = {{5000, 5000, 5100}, {5000, 5200, 8000}}});
  return timeline;
}

TEST(Summary, PutsStallsDownToTheirCauses) {
  EXPECT_EQ("\n" + summary(stamped_relay("reader")), R"(
  tasks  time (us)  share     bytes   GB/s | working memory polled counter  local | operator
      1        2.0  50.0%      64 B      0 |   75.0%  25.0%   0.0%    0.0%   0.0% | step.*
      1        2.0  50.0%      64 B      0 |   25.0%   0.0%  75.0%    0.0%   0.0% | reader
      2        4.0 100.0%     128 B      0 |   41.7%   8.3%  50.0%    0.0%   0.0% | all
)");
}

TEST(Timeline, LaysRunsEndToEndAndRefusesAnotherProgramsTrace) {
  Timeline timeline = stamped_relay("step.1");
  timeline.add(relay("step.1"), {}, {.tasks = {{70, 80}, {70, 170}}, .loads = {{}, {}}});
  EXPECT_EQ(timeline.duration(), 4100);
  EXPECT_EQ(timeline.families(), std::vector<std::string>{"step.*"});
  EXPECT_THAT([&] { timeline.add(relay("x"), {}, {}); }, refuses("the trace has 0 tasks"));
}

TEST(Timeline, NamesStayText) {
  const Timeline timeline = stamped_relay("<script>&\"\\\x1b\xff");
  const nlohmann::json events = nlohmann::json::parse(perfetto_json(timeline))["traceEvents"];
  EXPECT_EQ(std::count_if(events.begin(), events.end(),
                          [](const auto& event) { return event["name"] == R"(<script>&\"\\\x1b\xff)"; }),
            2);
  const std::string svg = picture(timeline, {.title = "</text>"});
  EXPECT_THAT(svg, HasSubstr(R"(>&lt;script&gt;&amp;\"\\\x1b\xff</text>)"));
  EXPECT_THAT(svg, HasSubstr(">&lt;/text&gt;</text>"));
  EXPECT_THAT(summary(timeline) + inspect(relay("\x1b"), {}, {1}), Not(HasSubstr("\x1b")));
}

TEST(Picture, ShowsTheWaitAndThenTheWork) {
  const std::string svg = picture(stamped_relay("reader"));
  EXPECT_THAT(svg, HasSubstr("<path stroke='#dddddd' d='M0 1h2508'/>"));
  EXPECT_THAT(svg, HasSubstr("d='M2508 1h836'"));
  EXPECT_THAT(picture(stamped_relay("reader"), {.window_us = 8}), HasSubstr("d='M1254 1h418'"));
}

TEST(Inspect, CountsBytesAndBalance) {
  Graph graph(small_gpu(4));
  output(graph, "out",
         linear(graph, "layers.7.y", bf16_input(graph, "x", 1, 512), weight(graph, "w", 48, 512)));
  const std::string text = inspect(compile(graph));
  EXPECT_THAT(
      text,
      HasSubstr("      3     3   49.2 kB    3.1 kB     75%      0      0       0  layers.*.y linear<1>\n"));
  EXPECT_THAT(
      text,
      HasSubstr(
          "    0-2     1   16.4 kB    1.0 kB       100%\n      3     0       0 B       0 B         0%\n"));
  EXPECT_THAT([&] { inspect(compile(graph), {}, {4}); }, refuses("there is no core 4"));
}

TEST(Inspect, ReadsAModelsKvBytesOffItsStepTable) {
  // 1,600 positions of 8 KV heads of 64, keys and values, in 16 layers.
  const std::string text =
      inspect_step(open_model("llama-3.2-1b"), {.contexts = {1599}}, Machine::named("rtx-pro-6000"),
                   {.schedule = "balance_attention=0"}, {});
  EXPECT_THAT(text, HasSubstr("rtx-pro-6000: 188 cores"));
  EXPECT_THAT(text, ContainsRegex("128 +8 +52.4 MB [^\n]*model.layers...self_attn.attention"));
}

TEST(Inspect, TellsATiedHeadFromTheEmbeddings) {
  const std::string text = inspect_step(open_model("llama-3.2-1b"), {}, small_gpu(), {}, {});
  EXPECT_THAT(text, HasSubstr(" lm_head linear<1,packed12>"));
  EXPECT_THAT(text, Not(HasSubstr("embed_tokens linear")));
}

class Traces : public DeviceTest {};

TEST_P(Traces, OfAModelHaveEveryOperatorAndNoOverlapOnATrack) {
  for (const StepCase& step : {StepCase{.contexts = {40, 3}}, StepCase{.prefill = 20}}) {
    SetUp();
    std::vector<std::string> notices;
    const Timeline timeline =
        trace_step(tiny_model({.layers = 3}), step, std::move(backend_),
                   {.schedule = "[*.mpl] tile=16",
                    .on_notice = [&](const std::string& text) { notices.push_back(text); }});
    EXPECT_THAT(notices, ::testing::ElementsAre(HasSubstr("[*.mpl] matches no operator")));
    EXPECT_THAT(timeline.families(), ::testing::IsSupersetOf({"model.layers.*.mlp.down_proj", "lm_head"}));

    const nlohmann::json events = nlohmann::json::parse(perfetto_json(timeline))["traceEvents"];
    std::map<int, int64_t> free_from;
    for (const nlohmann::json& event : events) {
      if (event["ph"] != "X") continue;
      const int64_t begin = std::llround(event["ts"].get<double>() * 1e3),
                    length = std::llround(event["dur"].get<double>() * 1e3);
      ASSERT_GE(length, 0) << event;
      ASSERT_GE(begin, std::exchange(free_from[event["tid"].get<int>()], begin + length)) << event;
    }
    EXPECT_GE(std::ssize(free_from), 3 * 2);
  }
}

VD_TEST_ON_EVERY_DEVICE(Traces);

// The emulator's clock is virtual, so this does not depend on the speed of the host.
TEST(RunAhead, IndependentLoadsGoOnWhileAProducerIsLate) {
  const auto weights_come_first = [](const std::string& schedule) {
    const std::unique_ptr<Backend> backend = open(Device::kEmulator, small_gpu(2));
    Graph graph(backend->machine(), Schedule::parse(schedule + " [slow] sms=0 [product] sms=1"));
    const Value late = copy(graph, "slow", bf16_input(graph, "x", 1, 512), {.chunk_cols = 8});
    output(graph, "y", linear(graph, "product", late, weight(graph, "w", 16, 512)));
    Rig rig(*backend, graph);
    Trace trace;
    rig.run({}, &trace);
    Timeline timeline;
    timeline.add(rig.program(), {}, trace);
    const auto load =
        std::ranges::find_if(timeline.loads(), [](const auto& one) { return one.text.starts_with("w["); });
    return load->issued < timeline.tasks().front().end / 2;
  };
  EXPECT_TRUE(weights_come_first(""));
  EXPECT_FALSE(weights_come_first("run_ahead=0"));
}

TEST(RunAhead, TheSolversMatrixLoadsWhileItsRightSideIsLate) {
  const auto matrix_comes_first = [](const std::string& schedule) {
    const vg::Device device = vg::DeviceState::wrap(open(Device::kEmulator, small_gpu(2)));
    const vg::Tensor x = device.allocate(DType::kF32, 1, 32), b = device.allocate(DType::kF32, 1, 32);
    vg::Graph graph;
    vg::Value late = graph.input("b", DType::kF32, 1, 32);
    for (int hop = 0; hop < 20; ++hop) late = vg::map(Function::kAdd, late, 1, fmt::format("delay.{}", hop));
    graph.output("x", solve(graph.constant("a", device.pack({device.allocate(DType::kBf16, 32, 32)})), late));
    const vg::Profile profile =
        graph.compile(device, schedule + " [delay] sms=0 [product] sms=1").trace({{"b", b}, {"x", x}});

    double first_load = INFINITY, last_delay = 0;  // their ends
    const nlohmann::json events = nlohmann::json::parse(profile.perfetto_json)["traceEvents"];
    for (const nlohmann::json& event : events) {
      if (event["ph"] != "X") continue;
      const double end = event["ts"].get<double>() + event["dur"].get<double>();
      if (event["args"].value("load", "").starts_with("a[")) first_load = std::min(first_load, end);
      if (event["name"] == "delay.19") last_delay = std::max(last_delay, end);
    }
    EXPECT_TRUE(std::isfinite(first_load) && last_delay > 0);
    return first_load < last_delay / 2;
  };
  EXPECT_TRUE(matrix_comes_first(""));
  EXPECT_FALSE(matrix_comes_first("run_ahead=0"));
}

}  // namespace
}  // namespace vdcores::testing
