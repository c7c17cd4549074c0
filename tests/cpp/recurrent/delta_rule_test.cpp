// The delta rule's handlers against its definition, in steps of every kind.
#include "ops/recurrent/delta_rule.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "ops/copy.h"
#include "support/devices.h"
#include "support/plain_model.h"
#include "support/rig.h"

namespace vdcores::testing {
namespace {

using Floats = std::vector<float>;
constexpr float kNormEps = 1e-6F;
constexpr int kBlocks = 4;

/// Seeded, and exact in bf16.
Floats normal_values(int count, uint64_t seed, float deviation, float mean = 0) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal(mean, deviation);
  Floats values(count);
  for (float& value : values) value = bf16(normal(random));
  return values;
}

struct Layer {
  delta::Shape shape;
  float gate_deviation = 1;
  float a_log = -2;
  bool repeats = false;  // every token is the same, so that all keys are parallel

  int input_cols() const { return shape.convolved_cols() + out_cols(); }
  int out_cols() const { return shape.value_heads * shape.value_dim; }
  Floats taps() const { return normal_values(shape.convolved_cols() * shape.taps, 1, 0.5); }
  Floats taps_by_head() const {
    const Floats all = taps();
    Floats rows;
    for (int head = 0; head < shape.value_heads; ++head)
      for (int part = 0; part < delta::kConvolved; ++part)
        std::copy_n(&all[shape.col_of(part, head) * shape.taps], shape.dim_of(part) * shape.taps,
                    std::back_inserter(rows));
    return rows;
  }
  Floats constants() const {
    Floats row = normal_values(shape.value_dim, 2, 0.2F, 1);
    for (const float value : normal_values(shape.value_heads, 3, 1, a_log)) row.push_back(value);
    for (const float value : normal_values(shape.value_heads, 4, 1)) row.push_back(value);
    return row;
  }
  Floats inputs(int token) const { return normal_values(input_cols(), repeats ? 5 : 100 + 2 * token, 1); }
  Floats gates(int token) const {
    return normal_values(2 * shape.value_heads, 101 + 2 * token, gate_deviation);
  }

  /// One head's results for a whole sequence, into their columns of `out`.
  void define(int head, const std::vector<Floats>& rows, const std::vector<int>& tokens, Floats& out) const {
    const Floats weights = taps(), fixed = constants();
    const int heads = shape.value_heads, keys = shape.key_dim, values = shape.value_dim;
    const auto silu = [](double x) { return x / (1 + std::exp(-x)); };
    const auto length = [](const std::vector<double>& x, double divisor) {
      return std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / divisor + kNormEps);
    };
    std::vector<std::vector<double>> matrix(values, std::vector<double>(keys));
    for (int at = 0; at < std::ssize(rows); ++at) {
      const auto convolved = [&](int first, int count) {
        std::vector<double> sums(count);
        for (int i = 0; i < count; ++i) {
          for (int back = 0; back < shape.taps && back <= at; ++back)
            sums[i] += rows[at - back][first + i] * weights[(first + i + 1) * shape.taps - 1 - back];
          sums[i] = silu(sums[i]);
        }
        return sums;
      };
      const int all_keys = shape.key_heads * keys, key_col = head / (heads / shape.key_heads) * keys;
      const auto q = convolved(key_col, keys), k = convolved(all_keys + key_col, keys),
                 v = convolved(2 * all_keys + head * values, values);
      const Floats b_and_a = gates(tokens[at]);
      const double beta = 1 / (1 + std::exp(-double{b_and_a[head]})), k_length = length(k, 1);
      const double step = std::log1p(std::exp(double{b_and_a[heads + head]} + fixed[values + heads + head]));
      const double decay = std::exp(-std::exp(fixed[values + head]) * step);
      std::vector<double> result(values);
      for (int col = 0; col < values; ++col) {
        std::vector<double>& row = matrix[col];
        const double known = decay * std::inner_product(k.begin(), k.end(), row.begin(), 0.0) / k_length;
        for (int i = 0; i < keys; ++i) row[i] = decay * row[i] + beta * (v[col] - known) * k[i] / k_length;
        result[col] =
            std::inner_product(q.begin(), q.end(), row.begin(), 0.0) / length(q, 1) / std::sqrt(keys);
      }
      for (int col = 0; col < values; ++col)
        out[at * out_cols() + head * values + col] =
            static_cast<float>(result[col] / length(result, values) * fixed[col] *
                               silu(rows[at][shape.convolved_cols() + head * values + col]));
    }
  }

  Floats define(const std::vector<int>& tokens) const {
    std::vector<Floats> rows(tokens.size());
    std::ranges::transform(tokens, rows.begin(), [&](int token) { return inputs(token); });
    Floats out(tokens.size() * out_cols());
    for (int head = 0; head < shape.value_heads; ++head) define(head, rows, tokens, out);
    return out;
  }
};

/// A sequence's rows in a step.
struct Share {
  int block = 0;
  int rows = 1;
  int drafts = 0;
  int rejected = 0;
};

/// Runs steps of one layer, and keeps the tokens and results that each block's sequence has accepted.
class Stepper {
 public:
  Stepper(Backend& backend, const Layer& layer, const Schedule& schedule = {})
      : backend_(backend),
        layer_(layer),
        schedule_(schedule),
        blocks_(kBlocks * layer.shape.block_floats()) {}

  void step(const std::vector<Share>& shares, int rows, AttentionMode mode = AttentionMode::kCausal) {
    TableLayout layout;
    if (schedule_.deterministic && mode == AttentionMode::kCausal) mode = AttentionMode::kOrdered;
    const DeltaPlan plan(layer_.shape, mode, rows, schedule_.narrowed(backend_.machine()), layout);
    std::vector<AttentionSequence> sequences;
    Floats inputs, gates;
    for (const auto& [block, count, drafts, rejected] : shares) {
      std::vector<int>& tokens = tokens_[block];
      sequences.push_back(
          {.rows = count, .position = static_cast<int>(tokens.size()), .block = block, .drafts = drafts});
      for (int row = 0; row < count; ++row) {
        const bool stays = row < count - rejected;
        const int token = stays ? 1000 * block + static_cast<int>(tokens.size()) : 5000 + row;
        if (stays) tokens.push_back(token);
        std::ranges::copy(layer_.inputs(token), std::back_inserter(inputs));
        std::ranges::copy(layer_.gates(token), std::back_inserter(gates));
      }
    }
    inputs.resize(size_t{1} * rows * layer_.input_cols(), NAN);
    gates.resize(size_t{2} * rows * layer_.shape.value_heads, NAN);
    StepTable table;
    table.reset(layout);
    plan.write(sequences, table);

    const Floats out = run(plan, inputs, gates, table);
    auto next = out.begin();
    for (const Share& share : shares) {
      results[share.block].insert(results[share.block].end(), next,
                                  next + (share.rows - share.rejected) * layer_.out_cols());
      next += share.rows * layer_.out_cols();
    }
    EXPECT_TRUE(std::all_of(next, out.end(), [](float value) { return value == 0; })) << "padding";
  }

  /// Rounding the convolution's results to bf16 gives errors of about 0.003, and a wrong row some 0.3.
  void expect_the_definition() const {
    const auto cols = static_cast<size_t>(layer_.out_cols());
    for (int block = 1; block < kBlocks; ++block) {
      const Floats expected = layer_.define(tokens_[block]);
      if (expected.empty()) continue;
      EXPECT_LT(relative_error(results[block], expected), 0.012) << "block " << block;
      for (size_t at = 0; at < expected.size(); at += cols)
        EXPECT_LT(relative_error({&results[block][at], cols}, {&expected[at], cols}), 0.05)
            << "block " << block << ", position " << at / cols;
    }
  }

  Floats results[kBlocks];

 private:
  Floats run(const DeltaPlan& plan, const Floats& inputs, const Floats& gates, const StepTable& table) {
    const delta::Shape& shape = layer_.shape;
    Graph graph(backend_.machine(), schedule_);
    // Copies, so that they come by the links that a product's results would take.
    const auto computed = [&](const char* name, int cols) {
      return copy(graph, name + std::string(".copy"), graph.argument(name, {DType::kBf16, plan.rows(), cols}),
                  DType::kBf16, plan.rows());
    };
    const Value b_and_a = computed("gates", 2 * shape.value_heads);
    const Value y = delta_rule(
        graph, "rule", plan,
        {computed("inputs", layer_.input_cols()),
         graph.state("blocks", {DType::kF32, kBlocks, shape.block_floats()}), b_and_a,
         graph.constant("taps", {DType::kBf16, shape.value_heads * (2 * shape.key_dim + shape.value_dim),
                                 shape.taps, 16}),
         graph.constant("constants", {DType::kBf16, 1, shape.value_dim + 2 * shape.value_heads}), kNormEps});
    graph.export_to(y, graph.argument("out", {DType::kF32, y.rows, y.cols}));
    Rig rig(backend_, graph);
    rig.write("inputs", inputs);
    rig.write("gates", gates);
    rig.write("blocks", blocks_);
    rig.write("taps", layer_.taps_by_head());
    rig.write("constants", layer_.constants());
    rig.write("out", Floats(size_t{1} * y.rows * y.cols, NAN));
    rig.run(table.words());
    blocks_ = rig.read("blocks");
    return rig.read("out");
  }

  Backend& backend_;
  Layer layer_;
  Schedule schedule_;
  Floats blocks_;
  std::vector<int> tokens_[kBlocks];
};

class DeltaRuleTest : public DeviceTest {
 protected:
  void check_steps_of_every_kind(const Layer& layer) {
    Stepper stepper(*backend_, layer);
    stepper.step({{1}}, 1, AttentionMode::kDecode);
    stepper.step({{2, 35}, {1, 2}, {3, 1}}, 48);
    stepper.step({{3}, {1}, {2}, {0}}, 4, AttentionMode::kDecode);
    stepper.step({{1, 17}, {2, 1}, {3, 5}}, 23);
    stepper.step({{2, 3}, {1, 4}}, 8);
    stepper.expect_the_definition();
  }
};

TEST_P(DeltaRuleTest, HeadsOfThePublishedSizeMatchTheDefinition) {
  check_steps_of_every_kind({{1, 2, 128, 128, 4}});
}

TEST_P(DeltaRuleTest, SmallerHeadsAndFewerTapsDoToo) {
  check_steps_of_every_kind({{2, 2, 48, 16, 2}});
  check_steps_of_every_kind({{2, 6, 16, 32, 3}});
}

TEST_P(DeltaRuleTest, GatesMayBeShutOrWideOpen) {
  check_steps_of_every_kind({.shape = {1, 2, 32, 32, 4}, .gate_deviation = 40, .a_log = 3});
  check_steps_of_every_kind({.shape = {1, 2, 32, 32, 4}, .gate_deviation = 8, .a_log = -12, .repeats = true});
}

TEST_P(DeltaRuleTest, AStepOfManyRowsTransposesItsGates) {
  Stepper stepper(*backend_, {{2, 8, 16, 16, 4}});
  stepper.step({{1, 3}, {2, 36}}, 272);
  stepper.expect_the_definition();
}

// One head has several long sequences on a core, and a share has more tiles than a core has warps.
TEST_P(DeltaRuleTest, LongSequencesGoInTilesAfterTheirLogAndLeaveOne) {
  Stepper stepper(*backend_, {{1, 1, 32, 16, 4, 3}}, Schedule::parse("cores=1"));
  stepper.step({{1, 4, 3, 1}, {3, 36}}, 40);
  stepper.step({{1, 32}, {2, 150}, {3, 33}}, 224);
  stepper.step({{1}, {2}, {3}}, 3, AttentionMode::kDecode);
  stepper.expect_the_definition();
}

TEST_P(DeltaRuleTest, RejectedDraftsLeaveNoTrace) {
  Stepper stepper(*backend_, {{1, 2, 32, 32, 4, delta::kMostDrafts}});
  stepper.step({{1, 16, 15, 0}, {2, 4, 3, 3}, {3, 21, 2, 1}}, 48);
  stepper.step({{1, 16, 15, 15}, {2, 4, 3, 1}}, 32);
  stepper.step({{1}, {2}, {3}, {0}}, 4, AttentionMode::kDecode);
  stepper.step({{1, 8, 7, 0}}, 8);
  stepper.step({{1, 2, 1, 1}}, 2);
  stepper.step({{1, 18}, {2, 2}, {3, 2}}, 32);
  stepper.expect_the_definition();
}

TEST_P(DeltaRuleTest, ADeterministicScheduleGivesTheSameBitsHoweverASequenceIsCut) {
  const Layer layer{{1, 2, 32, 32, 4, 3}};
  Stepper whole(*backend_, layer, Schedule::parse("deterministic=1"));
  Stepper cut(*backend_, layer, Schedule::parse("deterministic=1"));
  whole.step({{1, 32}}, 32);
  cut.step({{2, 2}, {1, 5}}, 16);
  cut.step({{1, 4, 3, 2}}, 16);
  cut.step({{1}}, 1, AttentionMode::kDecode);
  cut.step({{1, 24}}, 24);
  EXPECT_EQ(whole.results[1], cut.results[1]);
  whole.expect_the_definition();
}

VD_TEST_ON_EVERY_DEVICE(DeltaRuleTest);

}  // namespace
}  // namespace vdcores::testing
