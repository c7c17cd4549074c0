// Every public operator on every back end, against plain loops in double.
#include <algorithm>
#include <numbers>
#include <numeric>

#include "graph_api/fixture.h"

namespace vdcores::graph {
namespace {

// One element, odd sizes, more rows than cores, and rows too long to hold.
constexpr std::pair<int, int> kShapes[] = {{1, 1}, {1, 300}, {3, 37}, {70, 9}, {2, 4203}};

double gelu_by_tanh(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

TEST_P(GraphApi, EveryFunction) {
  const Matrix a = random(2, 35), b = random(2, 35, 8);
  const std::pair<Function, double (*)(double, double)> cases[] = {
      {Function::kAdd, [](double x, double y) { return x + y; }},
      {Function::kSubtract, [](double x, double y) { return x - y; }},
      {Function::kMultiply, [](double x, double y) { return x * y; }},
      {Function::kDivide, [](double x, double y) { return x / y; }},
      {Function::kMaximum, [](double x, double y) { return std::max(x, y); }},
      {Function::kMinimum, [](double x, double y) { return std::min(x, y); }},
      {Function::kAbs, [](double x, double) { return std::abs(x); }},
      {Function::kExp, [](double x, double) { return std::exp(x); }},
      {Function::kLog, [](double, double y) { return std::log(y); }},
      {Function::kSqrt, [](double, double y) { return std::sqrt(y); }},
      {Function::kRsqrt, [](double, double y) { return 1 / std::sqrt(y); }},
      {Function::kTanh, [](double x, double) { return std::tanh(x); }},
      {Function::kSigmoid, [](double x, double) { return 1 / (1 + std::exp(-x)); }},
      {Function::kSilu, [](double x, double) { return x / (1 + std::exp(-x)); }},
      {Function::kGelu, [](double x, double) { return x * std::erfc(-x / std::sqrt(2)) / 2; }},
      {Function::kGeluTanh, [](double x, double) { return gelu_by_tanh(x); }},
      {Function::kSoftCap, [](double x, double y) { return y * std::tanh(x / y); }},
      {Function::kRelu, [](double x, double) { return std::max(x, 0.0); }}};
  for (const auto& [function, plain] : cases) {
    SCOPED_TRACE(static_cast<int>(function));
    const Value x = input(a), y = input(b);
    const bool needs_positive = function >= Function::kLog && function <= Function::kRsqrt;
    const bool is_binary = function <= Function::kMinimum || function == Function::kSoftCap;
    check(is_binary ? map(function, x, y) : map(function, needs_positive ? y : x),
          {a.rows, a.cols, [&, f = plain](int row, int col) { return f(a(row, col), b(row, col)); }});
  }
}

TEST_P(GraphApi, MapsBroadcastRowsColumnsAndNumbers) {
  for (const auto& [rows, cols] : kShapes) {
    const Matrix x = random(rows, cols), row = random(1, cols), column = random(rows, 1),
                 one = random(1, 1, 5);
    const Value a = input(x, DType::kBf16), b = input(row), c = input(column), d = input(one);
    check((2 - a) * b + (c - b) / d * 3, {rows, cols, [&](int i, int j) {
                                            return (2 - x(i, j)) * row(i, j) +
                                                   (column(i, j) - row(i, j)) / one(i, j) * 3;
                                          }});
  }
}

TEST_P(GraphApi, ReductionsAlongBothAxes) {
  for (const auto& [rows, cols] : kShapes)
    for (const int axis : {0, 1})
      for (const Reduction reduction :
           {Reduction::kSum, Reduction::kMean, Reduction::kMax, Reduction::kMin}) {
        // Of one sign, so that a stray zero would win.
        const Matrix x = random(rows, cols, reduction == Reduction::kMax ? -9 : 9);
        const auto reduced = [&](int row, int col) {
          std::vector<double> line(axis == 0 ? x.rows : x.cols);
          for (int i = 0; i < std::ssize(line); ++i) line[i] = axis == 0 ? x(i, col) : x(row, i);
          if (reduction >= Reduction::kMax)
            return reduction == Reduction::kMax ? std::ranges::max(line) : std::ranges::min(line);
          return std::reduce(line.begin(), line.end()) /
                 static_cast<double>(reduction == Reduction::kMean ? line.size() : 1);
        };
        check(reduce(reduction, input(x), axis), {axis == 0 ? 1 : rows, axis == 0 ? cols : 1, reduced});
      }
}

TEST_P(GraphApi, SoftmaxOfLargeAndMaskedScores) {
  for (const auto& [rows, cols] : kShapes) {
    Matrix x = random(rows, cols, 100);
    if (cols > 1) x.values[1] = -INFINITY;
    const Matrix sums(
        rows, 1, [&](int i, int) { return total(x.cols, [&](int j) { return std::exp(x(i, j) - 100); }); });
    check(softmax(input(x)),
          {rows, cols, [&](int i, int j) { return std::exp(x(i, j) - 100) / sums(i, 0); }});
  }
}

TEST_P(GraphApi, LayerNormWithALargeMean) {
  for (const auto& [rows, cols] : kShapes) {
    const Matrix x = random(rows, cols, 100), gain = random(1, cols), bias = random(1, cols);
    const Matrix mean(rows, 1,
                      [&](int i, int) { return total(x.cols, [&](int j) { return x(i, j); }) / x.cols; });
    const Matrix deviation(rows, 1, [&](int i, int) {
      return std::sqrt(total(x.cols, [&](int j) { return std::pow(x(i, j) - mean(i, 0), 2); }) / x.cols +
                       0.5);
    });
    const bool biased = rows != 3;
    const Value a = input(x), b = input(gain, DType::kBf16), c = input(bias);
    check(layer_norm(a, b, biased ? c : Value{}, 0.5F),
          {rows, cols,
           [&](int i, int j) {
             return (x(i, j) - mean(i, 0)) / deviation(i, 0) * gain(0, j) + (biased ? bias(0, j) : 0);
           }},
          1e-4);
  }
}

TEST_P(GraphApi, ANormWithAnAddendAndAFactor) {
  for (const auto& [rows, cols] : {std::pair{1, 8}, {2, 5384}, {40, 4104}}) {
    const Matrix x = random(rows, cols, 1), gain = random(1, cols), add = random(rows, cols),
                 factor = random(1, 1, 3);
    const Matrix rms(rows, 1, [&](int i, int) {
      return std::sqrt(total(x.cols, [&](int j) { return x(i, j) * x(i, j); }) / x.cols + 0.5);
    });
    const Value normed = rms_norm(input(x) * 1, graph_.weight("gain", gain.view()), 0.5F);
    check((input(add) * 1 + normed) * graph_.weight("factor", factor.view()),
          {rows, cols,
           [&](int i, int j) { return (x(i, j) / rms(i, j) * gain(i, j) + add(i, j)) * factor(i, j); }});
  }
}

TEST_P(GraphApi, AGateOfGelu) {
  for (const int rows : {1, 8, 40}) {
    const Matrix x = random(rows, 16), gate = random(24, 16), up = random(24, 16);
    const Value in = input(x) / 4;
    const auto product = [&](const Matrix& weight, int i, int j) {
      return total(x.cols, [&](int k) { return x(i, k) * weight(j, k); }) / 4;
    };
    check(map(Function::kGeluTanh, linear(in, graph_.weight("gate", gate.view()))) *
              linear(in, graph_.weight("up", up.view())),
          {rows, gate.rows,
           [&](int i, int j) { return gelu_by_tanh(product(gate, i, j)) * product(up, i, j); }},
          1e-4);
  }
}

TEST_P(GraphApi, ProductsOfTwoActivations) {
  for (const auto& [m, k, n] : {std::tuple{1, 1, 1}, {1, 32, 48}, {5, 70, 19}, {33, 48, 131}, {20, 531, 6}})
    for (const bool transposed : {false, true}) {
      const Matrix a = random(m, k), b = transposed ? random(n, k) : random(k, n);
      const Value left = input(a, DType::kBf16), right = input(b, transposed ? DType::kBf16 : DType::kF32);
      check(matmul(left * 2, right, transposed),
            {m, n, [&](int i, int j) {
               return total(a.cols,
                            [&](int at) { return 2 * a(i, at) * (transposed ? b(j, at) : b(at, j)); });
             }});
    }
}

TEST_P(GraphApi, LinearWithEveryOption) {
  for (const int rows : {1, 3, 8, 20}) {
    const Matrix x = random(rows, 64), gain = random(1, 64), gate = random(64, 64), up = random(64, 64),
                 bias = random(1, 128);
    const Matrix normed(rows, 64, [&](int i, int j) {
      return x(i, j) * gain(0, j) /
             std::sqrt(total(64, [&](int at) { return x(i, at) * x(i, at); }) / 64 + 50);
    });
    const Value in = input(x, DType::kBf16),
                weight = graph_.constant("w", device_->pack_gated(gate.view(), up.view()));
    const Value gains = input(gain), biases = input(bias, DType::kBf16);
    const auto expected = [&](int i, int j) {
      const auto product = [&](const Matrix& w, int offset) {
        return total(64, [&](int at) { return normed(i, at) * w(j, at); }) +
               bias(0, j / 8 * 16 + j % 8 + offset);
      };
      return product(gate, 0) / (1 + std::exp(-product(gate, 0))) * product(up, 8) + x(i, j);
    };
    check(linear(in, weight, {gains, 50, biases, in}), {rows, 64, expected}, 0.02);
  }
}

TEST_P(GraphApi, GatherFromPlainPackedAndComputedTables) {
  const Matrix table = random(40, 48);
  std::vector<int32_t> picks = {39, 0, 7, 7, 21, 3, 3, 9, 38, 1, 2};
  for (const int count : {1, 3, 11})
    for (int kind = 0; kind < 4; ++kind) {
      const Tensor on_host{picks.data(), DType::kI32, 1, count};
      const Value plain = input(table, kind == 0 ? DType::kBf16 : DType::kF32);
      const Value source = kind < 2    ? plain
                           : kind == 2 ? plain + 0
                                       : graph_.constant("t", device_->pack({table.view()}));
      inputs_["picks"] = kind % 2 == 0 ? on_host : device_->upload(on_host, DType::kI32);
      check(gather(source, graph_.input("picks", DType::kI32, 1, count)),
            {count, 48, [&](int i, int j) { return table(picks[i], j); }}, 0);
    }
}

TEST_P(GraphApi, ARunsIndicesFeedTheNext) {
  const Matrix successor(5, 16, [](int row, int col) { return col == (row + 2) % 5 ? 1 : 0; });
  graph_.output("next", argmax(gather(input(successor), graph_.input("now", DType::kI32, 1, 2))));
  const Program program = graph_.compile(*device_);
  std::vector<int32_t> places = {0, 4};
  const Tensor on_host{places.data(), DType::kI32, 1, 2};
  inputs_["now"] = inputs_["next"] = device_->upload(on_host, DType::kI32);
  for (int run = 0; run < 11; ++run) program.run(inputs_);
  device_->copy(inputs_["next"], on_host);
  EXPECT_EQ(places, (std::vector{2, 1}));
}

TEST_P(GraphApi, AttentionOverAPromptAndThenSingleTokens) {
  constexpr int kDim = 16, kTokens = 20;  // one KV head: two queries, a key and a value
  const Matrix qkv = random(kTokens, 4 * kDim),
               frequencies(1, kDim / 2, [](int, int j) { return std::pow(0.4, j); });
  const auto rotated = [&](int token, int head, int j) {
    const double angle = token * frequencies(0, j), other = qkv(token, head * kDim + (j + kDim / 2) % kDim);
    return qkv(token, head * kDim + j) * std::cos(angle) + (j < kDim / 2 ? -other : other) * std::sin(angle);
  };
  const auto mixed = [&](int token, int col) {
    const auto weight = [&](int key) {
      return std::exp(total(kDim, [&](int j) { return rotated(token, col / kDim, j) * rotated(key, 2, j); }) /
                      4);
    };
    return total(token + 1, [&](int key) { return weight(key) * qkv(key, 3 * kDim + col % kDim); }) /
           total(token + 1, weight);
  };
  const Tensor cache = device_->kv_cache(3, 1, kDim);
  for (int position = 0; const int rows : {12, 3, 1, 1, 3}) {
    Graph graph;
    const Value x = graph.input("qkv", DType::kBf16, rows, 4 * kDim), pages = graph.constant("cache", cache);
    graph.output(
        "y",
        attention(x, pages, graph.constant("f", device_->upload(frequencies.view(), DType::kF32)), {2, 1}));
    const Matrix part(rows, qkv.cols, [&](int i, int j) { return qkv(position + i, j); });
    const Tensors out = graph.compile(*device_)({{"qkv", device_->upload(part.view(), DType::kBf16)}},
                                                {.sequences = {{rows, position, {2, 0}}}});
    expect_near(download(out.at("y")), {rows, 2 * kDim, [&](int i, int j) { return mixed(position + i, j); }},
                0.03);
    position += rows;
  }
}

TEST_P(GraphApi, StridedViewsAreUsedInPlace) {
  const Matrix whole = random(11, 40);
  const Tensor array = device_->upload(whole.view(), DType::kF32);
  const auto columns = [&](int first) {
    Tensor view = array;
    view.data = static_cast<float*>(array.data) + first;
    view.cols = 7;
    return view;
  };
  graph_.output("y", graph_.input("x", DType::kF32, 11, 7) * graph_.constant("c", columns(28)));
  graph_.compile(*device_).run({{"x", columns(4)}, {"y", columns(12)}});
  expect_near(
      download(array),
      {11, 40,
       [&](int i, int j) { return j >= 12 && j < 19 ? whole(i, j - 8) * whole(i, j + 16) : whole(i, j); }},
      0);
}

VD_TEST_ON_EVERY_DEVICE(GraphApi);

}  // namespace
}  // namespace vdcores::graph
