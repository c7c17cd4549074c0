// `experts` on every back end, against plain loops in double. The logits are an input, so no choice is in
// doubt.
#include "vdcores/experts.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "graph_api/fixture.h"
#include "ops/experts/plan.h"

namespace vdcores::graph {
namespace {

struct Mixture {
  int count = 6, hidden = 48, inner = 80;
  ExpertOptions options{.chosen = 2};
  bool has_biases = false, has_scales = false;
  bool is_layer = false;  // with a norm before it and a residual after
  std::string quantization = "none";
  std::string schedule;
};

class Experts : public GraphApi {
 protected:
  /// Exact in every format that bf16 can be rounded to. Rows differ in size, so that a wrong factor shows.
  Matrix stack(int rows, int cols) {
    const int exponent = -static_cast<int>(std::log2(16 * cols) / 2);
    return {rows, cols, [&](int row, int col) {
              return std::ldexp(col == row % cols ? 7 : static_cast<int>(random_() % 15) - 7,
                                exponent + row % 3 - 1);
            }};
  }

  void build(const Mixture& wanted) {
    const Mixture& m = mixture_ = wanted;
    tensors_.clear();
    Graph graph;
    const auto weight = [&](const char* name, Matrix values, bool is_wanted = true) {
      const Matrix& kept = tensors_
                               .insert_or_assign(name, is_wanted ? std::move(values)
                                                                 : Matrix(1, 1, [](int, int) { return 0; }))
                               .first->second;
      return is_wanted ? graph.weight(name, kept.view(), m.quantization) : Value{};
    };
    const ExpertWeights weights{weight("gate", stack(m.count * m.inner, m.hidden)),
                                weight("up", stack(m.count * m.inner, m.hidden)),
                                weight("down", stack(m.count * m.hidden, m.inner)),
                                weight("gate_bias", random(1, m.count * m.inner), m.has_biases),
                                weight("up_bias", random(1, m.count * m.inner), m.has_biases),
                                weight("down_bias", random(1, m.count * m.hidden), m.has_biases)};
    ExpertOptions options = m.options;
    options.scales = weight("scales", random(1, m.count, 2), m.has_scales);
    const Value gain =
        weight("gain", {1, m.hidden, [](int, int col) { return col % 2 == 0 ? 0.5 : 1; }}, m.is_layer);
    const Value x = graph.input("x", DType::kF32, kAnyRows, m.hidden);
    const Value y =
        experts(gain ? rms_norm(x, gain, 0) : x, graph.input("logits", DType::kF32, kAnyRows, m.count),
                weights, options, "mixture");
    graph.output("y", gain ? x + y : y);
    EXPECT_THAT(graph.listing(true), ::testing::Not(::testing::ContainsRegex("= (rms_norm|add)")));
    program_ = graph.compile(*device_, m.schedule);
  }

  Matrix run(const Matrix& x, const Matrix& logits) {
    return download((*program_)({{"x", device_->upload(x.view(), DType::kF32)},
                                 {"logits", device_->upload(logits.view(), DType::kF32)}})
                        .at("y"));
  }

  std::vector<double> expert_of(int expert, const std::vector<double>& x) const {
    const Mixture& m = mixture_;
    const auto product = [&](const std::string& name, int row, const std::vector<double>& in) {
      const Matrix& weight = tensors_.at(name);
      return std::inner_product(in.begin(), in.end(), &weight.values[row * weight.cols],
                                tensors_.at(name + "_bias")(0, row));
    };
    std::vector<double> inner(m.inner), y(m.hidden);
    const double limit = m.options.limit > 0 ? m.options.limit : HUGE_VAL;
    for (int i = 0; i < m.inner; ++i) {
      const double gate = std::min(product("gate", expert * m.inner + i, x), limit);
      const double active =
          m.options.activation == Function::kSilu
              ? gate / (1 + std::exp(-m.options.sharpness * gate))
              : gate * (1 + std::tanh(std::sqrt(2 / M_PI) * (gate + 0.044715 * std::pow(gate, 3)))) / 2;
      inner[i] =
          active * (std::clamp(product("up", expert * m.inner + i, x), -limit, limit) + m.options.up_offset);
    }
    for (int i = 0; i < m.hidden; ++i) y[i] = product("down", expert * m.hidden + i, inner);
    return y;
  }

  Matrix expected(const Matrix& x, const Matrix& logits) const {
    const Mixture& m = mixture_;
    Matrix y(x.rows, x.cols, [&](int row, int col) { return m.is_layer ? x(row, col) : 0; });
    for (int row = 0; row < x.rows; ++row) {
      std::vector<double> in(m.hidden);
      const double size =
          std::sqrt(total(m.hidden, [&](int col) { return x(row, col) * x(row, col); }) / m.hidden);
      for (int col = 0; col < m.hidden; ++col)
        in[col] = x(row, col) * (m.is_layer ? tensors_.at("gain")(0, col) / size : 1);
      std::vector<int> order(m.count);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {}, [&](int expert) { return std::pair{-logits(row, expert), expert}; });
      const auto term = [&](int expert) { return std::exp(logits(row, expert) * m.options.logit_scale); };
      const double all = total(m.options.renormalize ? m.options.chosen : m.count,
                               [&](int rank) { return term(order[rank]); });
      for (const int expert : std::span(order).first(m.options.chosen)) {
        const double share = term(expert) / all * (m.has_scales ? tensors_.at("scales")(0, expert) : 1);
        for (int col = 0; const double value : expert_of(expert, in))
          y.values[row * m.hidden + col++] += static_cast<float>(share * value);
      }
    }
    return y;
  }

  /// x, the gated values and each expert's result may be rounded to bf16.
  void check_rows(const Matrix& logits) {
    const Matrix x = random(logits.rows, mixture_.hidden);
    expect_near(run(x, logits), expected(x, logits), 1. / 32);
  }

  /// Each size runs twice, so that what the first choices leave behind would show.
  void check_sizes(std::initializer_list<int> sizes) {
    for (const int rows : sizes)
      for (int time = 0; time < 2; ++time) check_rows(random(rows, mixture_.count));
  }

  Mixture mixture_;
  std::map<std::string, Matrix> tensors_;
  std::optional<Program> program_;
};

TEST_P(Experts, TakeAnyNumberOfRows) {
  build({});
  check_sizes({1, 2, 3, 8, 9, 37});
}

TEST_P(Experts, FoldTheNormAndTheResidualOfALayer) {
  for (const int chosen : {4, 8}) {
    build({.count = 11, .hidden = 96, .inner = 32, .options = {.chosen = chosen}, .is_layer = true});
    check_sizes({1, 5, 12});
  }
}

TEST_P(Experts, HaveBiasesScalesAndOtherGates) {
  build({.options = {.chosen = 4, .sharpness = 1.7F, .limit = 1, .up_offset = 1}, .has_biases = true});
  check_sizes({1, 7, 20});
  build(
      {.options = {.chosen = 3, .renormalize = false, .logit_scale = 0.5, .activation = Function::kGeluTanh},
       .has_scales = true});
  check_sizes({1, 4, 10});
}

TEST_P(Experts, ReadFewerBitsAndManyChunks) {
  for (const char* quantization : {"none", "packed12", "fp8"}) {
    build({.count = 5,
           .hidden = 592,
           .inner = 48,
           .options = {.chosen = 4},
           .has_biases = true,
           .is_layer = true,
           .quantization = quantization,
           .schedule = "cores=2"});
    for (const int rows : {1, 8, 11}) check_rows(random(rows, 5));
  }
}

TEST_P(Experts, DropNoRowWhenAllChooseAlike) {
  build({.options = {.chosen = 1}, .schedule = "expert_rows=16"});
  for (const int rows : {8, 70}) check_rows({rows, 6, [](int, int expert) { return expert == 4; }});
}

TEST_P(Experts, GiveATieToTheFirst) {
  build({.count = 9, .options = {.chosen = 3}});
  for (const int rows : {1, 6, 13})
    check_rows({rows, 9, [](int row, int expert) { return (expert + row) % 2 == 0 ? -0.0 : 0.0 - row % 2; }});
}

TEST_P(Experts, KeepGarbageToItsOwnRow) {
  build({});
  for (const int rows : {4, 20}) {
    Matrix x = random(rows, 48), logits = random(rows, 6), wanted = expected(x, logits);
    std::fill_n(x.values.begin(), x.cols, NAN), std::fill_n(logits.values.begin(), logits.cols, NAN);
    Matrix y = run(x, logits);
    EXPECT_TRUE(std::isnan(y(0, 0)));
    std::copy_n(wanted.values.begin(), y.cols, y.values.begin());
    expect_near(y, wanted, 1. / 32);
  }
}

TEST_P(Experts, FollowAnySchedule) {
  for (const char* schedule :
       {"sum_experts=0 local_links=0", "polled_links=0 run_ahead=0", "bulk_copies=0 expert_rows=32",
        "bulk_slots=1 small_slots=1", "[mixture] sms=1"}) {
    SCOPED_TRACE(schedule);
    build(
        {.inner = 32, .options = {.chosen = 4}, .has_biases = true, .is_layer = true, .schedule = schedule});
    for (const int rows : {1, 3, 9}) check_rows(random(rows, 6));
  }
}

TEST_P(Experts, GiveARowTheSameBitsInAnyBatchIfAsked) {
  build({.is_layer = true, .schedule = "deterministic=1"});
  const Matrix x = random(40, 48), logits = random(40, 6), all = run(x, logits);
  for (const int rows : {1, 7}) {
    const auto last_of = [&](const Matrix& whole) {
      return Matrix(rows, whole.cols, [&](int row, int col) { return whole(whole.rows - rows + row, col); });
    };
    EXPECT_EQ(run(last_of(x), last_of(logits)).values, last_of(all).values);
  }
}

VD_TEST_ON_EVERY_DEVICE(Experts);

TEST(ExpertUnits, CoverEachTileOnceAndEvenly) {
  for (const int16_t cores : {1, 5, 132})
    for (const int16_t tiles : {1, 6, 96, 361})
      for (const auto& [blocks, unit_tiles] : {std::pair<int, uint8_t>{1, 8}, {4, 6}, {8, 3}, {51, 8}}) {
        vdcores::experts::Plan plan{.cores = cores, .tiles = {tiles}, .unit_tiles = unit_tiles};
        std::vector<int> reads(size_t{1} * blocks * tiles), by_core(cores);
        for (; plan.core < cores; ++plan.core) {
          const vdcores::experts::Deal deal(plan, 0, blocks);
          for (int round = 0; round < deal.size(); ++round)
            for (int tile = 0; tile < deal[round].tiles.size; ++tile, ++by_core[plan.core])
              ++reads.at(deal[round].block * tiles + deal[round].tiles.begin + tile);
        }
        EXPECT_THAT(reads, ::testing::Each(1));
        EXPECT_LT(std::ranges::max(by_core),
                  ceil_div(blocks * round_up<int>(tiles, unit_tiles), int{cores}) + unit_tiles);
      }
}

}  // namespace
}  // namespace vdcores::graph
