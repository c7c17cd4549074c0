// Attention's options and large heads, as the passes fuse them, against their definition.

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <vector>

#include "graph_api/fixture.h"

namespace vdcores::graph {
namespace {

struct Case {
  int dim = 256, heads = 4, kv_heads = 2;
  int turning = 0;  // pairs; 0 for all
  int window = 0;
  bool norms = false;  // of queries, keys and values
  bool key_is_value = false, gated = false, sinks = false;
  float spread = 1;    // of the queries
  bool leaps = false;  // every 100 positions all scores rise by more than a float's exponent holds
  bool again = false;  // the result is that of a second set of queries
};

using Head = std::vector<double>;
constexpr float kEps = 1e-6F, kRopeScale = 1.125F;
constexpr int kLongest = 272, kSequences = 2, kPages = kLongest / 16;
constexpr int kDistinctRows = 53;  // after which the inputs repeat

class GeneralAttention : public GraphApi {
 protected:
  /// Prompts beside single tokens, and then decoding across the middle and the end of a page.
  void check_case(const Case& c) { run_steps(c, "", {{19, 1}, {11, 6}, {1, 1}, {1, 1}, {1, 1}}); }

  using Steps = std::vector<std::array<int, kSequences>>;  // the rows of each sequence

  void run_steps(const Case& c, const std::string& schedule, const Steps& steps) {
    make_inputs(c);
    checked_results(schedule, steps);
  }

  void make_inputs(const Case& c) {
    c_ = c;
    keys_.clear(), values_.clear();
    frequencies_.resize(c.turning > 0 ? c.turning : c.dim / 2);
    for (size_t i = 0; i < frequencies_.size(); ++i) frequencies_[i] = std::pow(0.9F, static_cast<float>(i));
    const Matrix q = random(kDistinctRows, q_cols()), k = random(kDistinctRows, kv_cols());
    const auto leaps = [&](int col) {
      return c.leaps && col % c.dim == c.dim - 1;
    };  // a column that does not turn
    q_ = Matrix(q.rows, q.cols, [&](int row, int col) { return leaps(col) ? 16 : c.spread * q(row, col); });
    k_ = !c.leaps ? k : Matrix(kLongest, k.cols, [&](int row, int col) {
      const int rise = row / 100 * 72;
      return leaps(col) ? rise : k(row, col);
    });
    v_ = c.key_is_value ? k_ : random(q_.rows, kv_cols());
    q_gain_ = random(1, c.dim), k_gain_ = random(1, c.dim), sinks_ = random(1, c.heads, 2);
  }

  /// By row.
  std::map<int, std::vector<float>> checked_results(const std::string& schedule, const Steps& steps) {
    const Program program = build(schedule);
    std::map<int, std::vector<float>> all;
    std::array<int, kSequences> positions{};
    for (const auto& counts : steps) {
      RunOptions options;
      std::vector<int> rows;
      for (int sequence = 0; sequence < kSequences; ++sequence) {
        Sequence& next = options.sequences.emplace_back(Sequence{counts[sequence], positions[sequence]});
        for (int page = kPages - 1; page >= 0; --page) next.pages.push_back(page * kSequences + sequence);
        for (int row = 0; row < next.rows; ++row) rows.push_back(sequence * kLongest + positions[sequence]++);
      }
      const int count = static_cast<int>(rows.size());
      const auto upload = [&](const Matrix& all) {
        const Matrix part(count, all.cols, [&](int row, int col) { return all(rows[row], col); });
        return device_->upload(part.view(), DType::kF32);
      };
      const Tensors results = program({{"q", upload(q_)}, {"k", upload(k_)}, {"v", upload(v_)}}, options);
      Head head;
      const Matrix expected(count, c_.heads * c_.dim, [&](int row, int col) {
        if (col % c_.dim == 0) head = attended(rows[row], col / c_.dim);
        return head[col % c_.dim];
      });
      const Matrix got = download(results.at("y"));
      expect_near(got, expected, 0.03);
      for (int i = 0; i < count * got.cols; ++i) all[rows[i / got.cols]].push_back(got.values[i]);
    }
    return all;
  }

 private:
  int q_cols() const { return (c_.gated ? 2 : 1) * c_.heads * c_.dim; }
  int kv_cols() const { return c_.kv_heads * c_.dim; }

  Program build(const std::string& schedule) {
    Graph graph;
    const Value both = graph.input("q", DType::kF32, kAnyRows, q_cols());
    const Value k = graph.input("k", DType::kF32, kAnyRows, kv_cols());
    Value v = graph.input("v", DType::kF32, kAnyRows, kv_cols());
    if (c_.key_is_value) v = k;
    const std::vector<Value> parts = c_.gated ? split(both, {c_.dim, c_.dim}) : std::vector{both};
    const auto prepared = [&](const Value& x, const char* name, const Matrix& gain) {
      return rope(c_.norms ? head_norm(x, graph.weight(name, gain.view()), kEps) : x, frequencies_,
                  {c_.dim, kRopeScale});
    };
    const Value queries = prepared(parts[0], "q_gain", q_gain_), keys = prepared(k, "k_gain", k_gain_);
    Value y = attend(c_.again ? prepared(parts[0], "other_gain", k_gain_) : queries, keys,
                     c_.norms ? head_norm(v, c_.dim, kEps) : v,
                     graph.constant("cache", device_->kv_cache(kSequences * kPages, c_.kv_heads, c_.dim)),
                     {c_.dim, c_.window, 0, c_.sinks ? graph.weight("sinks", sinks_.view()) : Value{}});
    if (c_.again) y = attend_again(queries, y);
    graph.output("y", c_.gated ? y * map(Function::kSigmoid, parts[1]) : y);
    EXPECT_THAT(graph.listing(true),
                ::testing::Not(::testing::ContainsRegex("(rope|norm|slice|multiply)\\(")));
    return graph.compile(*device_, schedule);
  }

  Head head_of(const Matrix& x, int row, int first, const Matrix* gain) const {
    const double squares = total(c_.dim, [&](int i) { return std::pow(x(row, first + i), 2); });
    Head head(c_.dim);
    for (int i = 0; i < c_.dim; ++i)
      head[i] = x(row, first + i) *
                (c_.norms ? (gain != nullptr ? (*gain)(0, i) : 1) / std::sqrt(squares / c_.dim + kEps) : 1);
    const size_t half = gain != nullptr ? frequencies_.size() : 0;
    for (size_t i = 0; i < half; ++i) {
      const double angle = row % kLongest * double{frequencies_[i]}, low = head[i], high = head[i + half];
      head[i] = (low * std::cos(angle) - high * std::sin(angle)) * kRopeScale;
      head[i + half] = (high * std::cos(angle) + low * std::sin(angle)) * kRopeScale;
    }
    for (double& value : head) value = bf16(static_cast<float>(value));
    return head;
  }

  Head attended(int row, int head) {
    const int first = head * q_cols() / c_.heads, kv_first = head / (c_.heads / c_.kv_heads) * c_.dim;
    const Head q = head_of(q_, row, first, &q_gain_);
    Head sum(c_.dim);
    double weights = c_.sinks ? std::exp(sinks_(0, head)) : 0;
    for (int seen = std::max(row - row % kLongest, c_.window > 0 ? row + 1 - c_.window : 0); seen <= row;
         ++seen) {
      Head &k = keys_[{seen, kv_first}], &v = values_[{seen, kv_first}];
      if (k.empty()) k = head_of(k_, seen, kv_first, &k_gain_), v = head_of(v_, seen, kv_first, nullptr);
      const double weight = std::exp(total(c_.dim, [&](int i) { return q[i] * k[i]; }) / std::sqrt(c_.dim));
      weights += weight;
      for (int i = 0; i < c_.dim; ++i) sum[i] += weight * v[i];
    }
    for (int i = 0; i < c_.dim; ++i)
      sum[i] /= weights * (c_.gated ? 1 + std::exp(-q_(row, first + c_.dim + i)) : 1);
    return sum;
  }

  Case c_;
  std::map<std::pair<int, int>, Head> keys_, values_;  // by row and first column
  std::vector<float> frequencies_;
  Matrix q_{0, 0, {}}, k_ = q_, v_ = q_, q_gain_ = q_, k_gain_ = q_, sinks_ = q_;
};

TEST_P(GeneralAttention, LargeHeads) {
  check_case({.dim = 256, .window = 12});
  check_case({.dim = 512, .heads = 3, .kv_heads = 1});
  check_case({.dim = 512, .heads = 2, .window = 5});
}

TEST_P(GeneralAttention, MoreThanEightLargeHeadsShareAKey) {
  for (const int dim : {256, 512}) check_case({.dim = dim, .heads = 9, .kv_heads = 1, .turning = 8});
}

TEST_P(GeneralAttention, PartOfAHeadTurns) { check_case({.dim = 128, .turning = 48}); }

TEST_P(GeneralAttention, Sinks) {
  for (const int dim : {32, 64, 256}) check_case({.dim = dim, .window = 9, .sinks = true});
}

TEST_P(GeneralAttention, NormedValuesThatAreTheKeys) {
  for (const int dim : {64, 512}) check_case({.dim = dim, .norms = true, .key_is_value = true});
}

TEST_P(GeneralAttention, Gates) {
  check_case({.dim = 256, .heads = 6, .turning = 32, .norms = true, .gated = true});
  check_case({.dim = 512, .heads = 2, .kv_heads = 1, .gated = true});
}

TEST_P(GeneralAttention, ABorrowedCache) {
  for (const int dim : {32, 512})
    check_case({.dim = dim, .heads = 2, .kv_heads = 1, .window = 20, .norms = true, .again = true});
}

TEST_P(GeneralAttention, ACutContextHasItsSinkAndItsGateOnce) {
  const Steps steps = {{190, 1}, {1, 1}, {1, 9}};
  run_steps({.dim = 64, .heads = 1, .kv_heads = 1, .sinks = true}, "split_above_kib=1", steps);
  run_steps({.dim = 512, .heads = 1, .kv_heads = 1, .turning = 8, .gated = true, .sinks = true},
            "split_above_kib=1", steps);
}

TEST_P(GeneralAttention, WarpgroupsShareALongPromptOfLargeHeads) {
  run_steps({.dim = 256, .heads = 3, .kv_heads = 1, .turning = 8, .window = 120, .gated = true}, "cores=2",
            {{2, 37}, {255, 1}});
}

TEST_P(GeneralAttention, WarpgroupsFollowScoresThatGrowLate) {
  run_steps({.dim = 128, .heads = 4, .kv_heads = 1, .spread = 8}, "cores=2", {{255, 1}});
  run_steps({.dim = 64, .heads = 3, .kv_heads = 1, .turning = 8, .leaps = true}, "cores=2", {{224, 32}});
}

TEST_P(GeneralAttention, WarpgroupsKeepTheBitsThatShortStepsGive) {
  for (const Case& c : {Case{.dim = 128, .heads = 4, .kv_heads = 1, .turning = 48, .leaps = true},
                        Case{.dim = 128, .heads = 4, .kv_heads = 1, .window = 150, .spread = 8}}) {
    make_inputs(c);
    const std::string schedule = "cores=2 deterministic=1";
    const auto in_short_steps = checked_results(schedule, {{110, 1}, {1, 1}, {1, 1}, {100, 1}, {28, 12}});
    EXPECT_TRUE(checked_results(schedule, {{240, 16}}) == in_short_steps);
  }
}

TEST_P(GeneralAttention, WarpgroupsTakeACoresTokensInTurn) {
  for (const int dim : {64, 128})
    run_steps({.dim = dim, .heads = 6, .kv_heads = 3}, "cores=2 balance_attention=0",
              {{143, 3}, {1, 1}, {1, 1}});
}

VD_TEST_ON_EVERY_DEVICE(GeneralAttention);

}  // namespace
}  // namespace vdcores::graph
