// Operators that move and choose elements, state, and rows that change, on every back end.
#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "graph_api/fixture.h"
#include "runtime/host_backend.h"

namespace vdcores::graph {
namespace {

using ::testing::ElementsAre;

Tensor view_of(std::vector<int32_t>& indices, int rows = 1) {
  return {indices.data(), DType::kI32, rows, static_cast<int>(indices.size()) / rows};
}

TEST_P(GraphApi, SlicesAtAnyOffset) {
  const Matrix x = random(19, 2101);
  for (const auto& [begin, end] : {std::pair{0, 1}, {3, 8}, {5, 2101}, {2100, 2101}})
    check(slice(slice(input(x) * 1, 0, 7, 18), 1, begin, end),
          {11, end - begin, [&, first = begin](int i, int j) { return x(7 + i, first + j); }}, 0);
}

TEST_P(GraphApi, SplitRepeatsItsWidths) {
  const Matrix x = random(3, 24);
  check(split(input(x), {3, 5})[1], {3, 15, [&](int i, int j) { return x(i, j / 5 * 8 + 3 + j % 5); }}, 0);
  EXPECT_THROW(split(input(x), {3, 4}), InputError);
}

TEST_P(GraphApi, ConcatOfAnyWidths) {
  for (const int rows : {1, 11}) {
    const Matrix a = random(rows, 3), b = random(rows, 1), c = random(rows, 2054);
    const Value one = input(b, DType::kBf16) * 1;
    check(concat({input(a), one, one, input(c), one}),
          {rows, 2060,
           [&](int i, int j) { return j < 3                ? a(i, j)
                                      : j < 5 || j == 2059 ? b(i, 0)
                                                           : c(i, j - 5); }},
          0);
  }
  const Matrix top = random(3, 37), bottom = random(70, 37);
  check(concat({input(top), input(bottom)}, 0),
        {73, 37, [&](int i, int j) { return i < 3 ? top(i, j) : bottom(i - 3, j); }}, 0);
}

TEST_P(GraphApi, ReshapeAndTranspose) {
  for (const auto& [from, to] : {std::pair{1, 3465}, {3465, 1}, {3, 7}, {7, 3}, {3, 1}, {1, 3}, {99, 3}}) {
    const Matrix x = random(from, 3465 / from);
    check(reshape(input(x) * 1, to, -1),
          {to, 3465 / to, [&, cols = 3465 / to](int i, int j) { return x.values[i * cols + j]; }}, 0);
    check(transpose(input(x)), {x.cols, x.rows, [&](int i, int j) { return x(j, i); }}, 0);
  }
}

TEST_P(GraphApi, AnyOperatorReadsAWeight) {
  for (const auto& [rows, cols] : {std::pair{5, 16}, {70, 400}}) {
    const Matrix weight = random(rows, cols);
    check(graph_.weight("w", weight.view()) * 1, weight, 0);
  }
}

TEST_P(GraphApi, ComparisonsChooseWithWhere) {
  const Matrix x(9, 35, [](int i, int j) { return (i + j) % 3; }),
      row(1, 35, [](int, int j) { return j % 4; });
  const Matrix never(9, 1, [](int, int) { return NAN; });
  const std::pair<Function, std::function<bool(double, double)>> cases[] = {
      {Function::kEqual, std::equal_to{}},  {Function::kNotEqual, std::not_equal_to{}},
      {Function::kLess, std::less{}},       {Function::kLessEqual, std::less_equal{}},
      {Function::kGreater, std::greater{}}, {Function::kGreaterEqual, std::greater_equal{}}};
  for (const auto& [function, holds] : cases) {
    const Value a = input(x), chosen = where(map(function, a, input(row)), a, -5);
    check(where(a + 1, chosen, input(never)),
          {9, 35, [&, f = holds](int i, int j) { return f(x(i, j), row(i, j)) ? x(i, j) : -5; }}, 0);
  }
}

TEST_P(GraphApi, TopKIsAStableSort) {
  for (const auto& [rows, cols, k] : {std::tuple{1, 3, 3}, {10, 37, 4}, {2, 8201, 5}}) {
    Matrix x(rows, cols, [&](int, int) { return static_cast<int>(random_() % 2000) / 4; });
    x.values[0] = NAN, x.values[1] = -INFINITY;
    const TopK largest = top_k(input(x), k);
    graph_.output("values", largest.values);
    graph_.output("columns", largest.columns);
    const Tensors results = std::exchange(graph_, {}).compile(*device_)(std::exchange(inputs_, {}));
    std::vector<int32_t> columns(size_t{1} * rows * k), order(cols);
    device_->copy(results.at("columns"), view_of(columns, rows));
    const Matrix values = download(results.at("values"));
    x.values[0] = -INFINITY;
    for (int row = 0; row < rows; ++row) {
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {}, [&](int col) { return std::pair(-x(row, col), col); });
      for (int rank = 0; rank < k; ++rank) {
        EXPECT_EQ(columns[row * k + rank], order[rank]);
        EXPECT_EQ(values(row, rank), x(row, order[rank]));
      }
    }
  }
}

TEST_P(GraphApi, AGatherFollowsIndicesOfTheSameRun) {
  const Matrix table = random(40, 48);
  const Value scores = graph_.input("scores", DType::kF32, 3, 40), picks = top_k(scores, 2).columns;
  const Value plain = graph_.constant("plain", device_->upload(table.view(), DType::kF32));
  const Value stored = gather(plain, picks) + gather(graph_.weight("packed", table.view()), picks);
  // Here the indices are computed from the table itself.
  const Value doubled = plain * 2;
  graph_.output("y", concat({stored, gather(doubled, argmax(transpose(slice(doubled, 1, 0, 1))))}, 0));
  const Program program = graph_.compile(*device_);
  int tallest = 0;
  for (int row = 0; row < table.rows; ++row) tallest = table(row, 0) > table(tallest, 0) ? row : tallest;
  for (const int shift : {0, 17}) {
    const Matrix falling(3, 40, [&](int i, int j) { return -((j + 40 - shift - 5 * i) % 40); });
    expect_near(
        download(program({{"scores", device_->upload(falling.view(), DType::kF32)}}).at("y")),
        {7, 48, [&](int i, int j) { return 2 * table(i < 6 ? shift + i / 2 * 5 + i % 2 : tallest, j); }}, 0);
  }
}

TEST_P(GraphApi, StateIsReadAsItWasAndThenUpdated) {
  for (const int side : {3, 70}) {
    const Matrix start = random(side, side);
    const Tensor first = device_->upload(start.view(), DType::kF32),
                 second = device_->allocate(DType::kBf16, side, side);
    Graph graph;
    const Value a = graph.state("a", first), b = graph.state("b", second);
    graph.update(a, transpose(a) * 2);
    graph.update(b, a);
    const Program program = graph.compile(*device_);
    for (int run = 0; run < 3; ++run) program.run({});
    expect_near(download(first), {side, side, [&](int i, int j) { return 8 * start(j, i); }}, 0);
    expect_near(download(second), {side, side, [&](int i, int j) { return 4 * start(i, j); }}, 0);
  }
}

TEST_P(GraphApi, EachRunChoosesItsRows) {
  const Matrix weight = random(16, 32);
  const Value x = graph_.input("x", DType::kF32, kAnyRows, 32);
  graph_.output("y", reshape(linear(x, graph_.weight("w", weight.view())), -1, 8));
  graph_.output("gram", matmul(x, x, true));
  const Program program = graph_.compile(*device_);
  for (const int rows : {5, 1, 21, 5}) {
    const Matrix given = random(rows, 32);
    const auto dot = [&](int row, const Matrix& other, int at) {
      return total(32, [&](int k) { return given(row, k) * other(at, k); });
    };
    const Tensors results = program({{"x", device_->upload(given.view(), DType::kF32)}});
    expect_near(download(results.at("y")),
                {2 * rows, 8, [&](int i, int j) { return dot(i / 2, weight, i % 2 * 8 + j); }}, 1e-5);
    expect_near(download(results.at("gram")), {rows, rows, [&](int i, int j) { return dot(i, given, j); }},
                1e-5);
  }
}

TEST_P(GraphApi, HeadsAreNormedAndPartlyRotated) {
  const Matrix x = random(11, 48), gain = random(1, 16, 1);
  const std::vector<float> turns = {1, 0.5F, 0.1F};
  graph_.output("y", rope(head_norm(input(x), input(gain, DType::kBf16), 0), turns, {16, 2}));
  const auto normed = [&](int i, int j) {
    return x(i, j) * gain(0, j) /
           std::sqrt(total(16, [&](int k) { return std::pow(x(i, j / 16 * 16 + k), 2); }) / 16);
  };
  const auto rotated = [&](int i, int j) {
    if (j % 16 >= 6) return normed(i, j);
    const double angle = (i < 4 ? 20 + i : i - 4) * double{turns[j % 16 % 3]};
    return 2 * (normed(i, j) * std::cos(angle) +
                (j % 16 < 3 ? -normed(i, j + 3) : normed(i, j - 3)) * std::sin(angle));
  };
  expect_near(download(graph_.compile(*device_)(inputs_, {.sequences = {{4, 20}, {7, 0}}}).at("y")),
              {11, 48, rotated}, 1e-4);
}

/// Notes the streams that are made to follow its runs.
class FakeCard final : public HostBackend {
 public:
  FakeCard(int index, std::vector<void*>& streams)
      : HostBackend(Machine::named("h100"), {}), index_(index), streams_(streams) {}
  ~FakeCard() override { shut_down(); }

  std::string description() const override { return "a card"; }
  bool is_gpu() const override { return true; }
  int cuda_device() const override { return index_; }
  void use_stream(void* stream) override { streams_.push_back(stream); }
  double read_roof_ms(int64_t /*bytes*/) override { return 0; }

 private:
  void execute(int /*cores*/, const Frame& /*frame*/) override {}

  int index_;
  std::vector<void*>& streams_;
};

TEST(GraphStreams, AConsumersStreamFollowsEveryDeviceOfItsGpu) {
  std::vector<void*> streams;
  const auto open = [&](int index) { return DeviceState::wrap(std::make_unique<FakeCard>(index, streams)); };
  const Device first = open(7), second = open(7), elsewhere = open(8);
  open(7);  // and closed again
  order_stream_after_runs(7, &streams);
  EXPECT_THAT(streams, ElementsAre(&streams, &streams));
}

}  // namespace
}  // namespace vdcores::graph
