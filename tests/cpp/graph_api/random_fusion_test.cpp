// Seeded random graphs, made of the patterns that passes look for and of near misses.
#include <numeric>
#include <set>

#include "graph_api/fixture.h"

namespace vdcores::graph {
namespace {

constexpr const char* kPasses[] = {"fold_biases",    "fold_rope",  "fold_head_norms", "fold_gates",
                                   "merge_siblings", "fold_norms", "fold_residuals",  "split_norms"};
constexpr int kCols = 64, kHeadDim = 16;

class RandomGraph {
 public:
  RandomGraph(const Device& device, int seed) : device_(device), random_(seed) {
    values_ = {graph.input("x", DType::kF32, kAnyRows, kCols)};
    for (int block = 0; block < 4; ++block) values_.push_back(any_block());
    graph.output("y", values_.back() + values_[1]);
    graph.output("other", any_value());
  }

  Tensor numbers(int rows, int cols, float mean, float spread) {
    const Matrix matrix(rows, cols,
                        [&](int, int) { return std::normal_distribution<float>(mean, spread)(random_); });
    return device_.upload(matrix.view(), DType::kF32);
  }

  Graph graph;
  bool attends = false;

 private:
  bool mostly() { return random_() % 5 != 0; }
  bool half() { return random_() % 2 == 0; }
  std::string next_name() { return "t" + std::to_string(tensors_++); }
  Value any_value() { return values_[random_() % values_.size()]; }
  Value row(int cols, float mean) { return graph.weight(next_name(), numbers(1, cols, mean, 0.3F)); }

  Value product(const Value& x, int cols, bool bias) {
    const Value y = linear(x, graph.weight(next_name(), numbers(cols, x.cols(), 0, 1 / std::sqrt(x.cols()))));
    if (!mostly() && cols == kCols) values_.push_back(y);  // so that others may read it
    return bias == mostly() ? y + row(cols, 0) : y;
  }

  Value attention_of(const Value& x, bool bias) {
    const bool norms = half();
    const float scale = half() ? 1 : 1.25F;
    const std::vector<float> turns = {1, 0.5F, 0.3F, 0.2F, 0.1F, 0.05F, 0.02F, 0.01F};
    const auto prepared = [&](Value heads) {
      if (norms) heads = head_norm(heads, row(kHeadDim, 1));
      return rope(heads, turns, {.scale = mostly() ? scale : 0.75F});
    };
    const Value q = prepared(product(x, kCols, bias)), keys = product(x, kCols / 2, bias), k = prepared(keys);
    Value v = mostly() ? product(x, kCols / 2, bias) : keys;
    if (half()) v = head_norm(v, kHeadDim, mostly() ? 1e-5F : 0.1F);
    attends = true;
    return attend(q, k, v, graph.constant(next_name(), device_.kv_cache(16, 2, kHeadDim)),
                  {kHeadDim, half() ? 0 : 5});
  }

  Value gated_attention_of(const Value& x) {
    constexpr int kDim = 256;
    const std::vector<Value> halves = split(product(x, 2 * kDim, false), {kDim, kDim});
    const Value k = product(x, kDim, false), v = product(x, kDim, false);
    const Value mixed =
        attend(halves[0], k, v, graph.constant(next_name(), device_.kv_cache(16, 1, kDim)), {kDim});
    attends = true;
    return mixed * map(mostly() ? Function::kSigmoid : Function::kTanh, halves[1]);
  }

  Value any_block() {
    const Value source = mostly() ? values_.back() : any_value(),
                x = mostly() ? rms_norm(source, row(kCols, 1)) : source;
    const bool bias = half();
    Value inner;
    if (const auto kind = random_() % 5; kind == 0) {
      inner = attention_of(x, bias);
    } else if (kind == 2) {
      inner = half() ? gated_attention_of(x) : attention_of(x, bias);
    } else if (kind == 3) {
      const Value first = rms_norm(x, row(kCols, 1)), other = any_value();
      inner = concat({first, rms_norm(other, row(kCols, 1), mostly() ? 1e-5F : 0.1F)});
    } else {
      const Value a = product(x, kCols, bias), b = product(mostly() ? x : source, kCols, bias);
      inner = kind == 1 ? concat({a, b}) : b * map(mostly() ? Function::kSilu : Function::kTanh, a);
    }
    Value y = product(inner, kCols, bias);
    if (!mostly()) y = rms_norm(y, row(kCols, 1));
    return half() ? source + y : y + any_value();
  }

  const Device& device_;
  std::mt19937 random_;
  std::vector<Value> values_;
  int tensors_ = 0;
};

double relative_error(const Matrix& got, const Matrix& expected) {
  const auto size = static_cast<int>(got.values.size());
  return std::sqrt(total(size, [&](int i) { return std::pow(got.values[i] - expected.values[i], 2); }) /
                   total(size, [&](int i) { return std::pow(expected.values[i], 2); }));
}

TEST(RandomFusion, AnyPassMayBeOff) {
  const Device device("cpu", 2);
  std::string none;
  std::vector<std::string> schedules = {""};
  for (const std::string pass : kPasses) none += schedules.emplace_back(pass + "=0 ");

  std::set<std::string> mattered;
  std::string listings;
  for (int seed = 0; seed < 32; ++seed) {
    RandomGraph made(device, seed);
    listings += made.graph.listing(true);
    const int rows = seed % 2 == 0 ? 3 : 19;
    const Tensors inputs = {{"x", made.numbers(rows, kCols, 0, 1)}};
    RunOptions options;
    if (made.attends)
      options.sequences = seed % 4 == 0 ? std::vector<Sequence>{{1, 3, {0}}, {1, 0, {1}}, {1, 9, {2}}}
                                        : std::vector<Sequence>{{rows, 0, {0, 1}}};
    const auto results = [&](const std::string& schedule) {
      std::vector<Matrix> all;
      for (const auto& [name, tensor] : made.graph.compile(device, schedule)(inputs, options))
        device.copy(tensor, all.emplace_back(rows, kCols, [](int, int) { return 0; }).view());
      return all;
    };
    const std::vector<Matrix> unfused = results(none);
    const std::string usual = made.graph.inspect("h100", "cores=4", {0}, rows);
    for (const std::string& schedule : schedules) {
      if (!schedule.empty() && made.graph.inspect("h100", schedule + "cores=4", {0}, rows) == usual) continue;
      mattered.insert(schedule);
      // Fusion moves roundings to bf16, each of which is within 0.4%.
      for (size_t output = 0; const Matrix& result : results(schedule))
        EXPECT_LT(relative_error(result, unfused[output++]), 0.02) << seed << " " << schedule << "\n"
                                                                   << made.graph.listing(true, schedule);
    }
  }
  EXPECT_EQ(mattered.size(), schedules.size());
  // Of the passes that share an option with another.
  for (const char* fused :
       {"norms_values=true", "key_is_value=true", "gated=true", "joined_norms(", "add_norm("})
    EXPECT_NE(listings.find(fused), std::string::npos) << fused;
}

}  // namespace
}  // namespace vdcores::graph
