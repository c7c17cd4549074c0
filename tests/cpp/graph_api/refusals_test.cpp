#include <gmock/gmock.h>

#include <cmath>

#include "vdcores/graph.h"

namespace vdcores::graph {
namespace {

using ::testing::HasSubstr;

void expect_refusal(const std::function<void()>& action, const std::string& message) {
  EXPECT_THAT(action, ::testing::ThrowsMessage<InputError>(HasSubstr(message)));
}

class GraphRefusals : public ::testing::Test {
 protected:
  Tensor floats(int rows, int cols) const { return device_.allocate(DType::kF32, rows, cols); }

  Device device_{"cpu", 1};
  Graph graph_;
  Value x_ = graph_.input("x", DType::kF32, 2, 48);
};

TEST_F(GraphRefusals, AnOperatorNamesItselfAndTheValue) {
  const Value other = graph_.input("other", DType::kF32, 3, 32),
              picks = graph_.input("picks", DType::kI32, 1, 48);
  const Value packed = graph_.constant("packed", device_.pack({floats(2, 48)}));
  expect_refusal([&] { map(Function::kAdd, x_, other, "sum"); }, "sum: 'x' is 2 x 48 and 'other' is 3 x 32");
  expect_refusal([&] { linear(x_, other); }, "linear: the weight 'other' is not packed");
  expect_refusal([&] { linear(other, packed, {}, "up"); }, "up: 'other' has 32 columns and 'packed' has 48");
  expect_refusal([&] { matmul(x_, other, false, "scores"); },
                 "scores: 'x' has 48 columns, but 'other' has 3 rows");
  expect_refusal([&] { layer_norm(x_, other); }, "'other' is 3 x 32, and should be 1 x 48");
  expect_refusal([&] { softmax(picks, "p"); }, "p: cannot read 'picks', which is i32, as f32");
  expect_refusal([&] { softmax(packed, "p"); }, "p: 'packed' is packed");
  expect_refusal([&] { gather(x_, other); }, "gather: 'other' does not hold indices");
  expect_refusal([&] { reduce(Reduction::kSum, x_, 2); }, "the axis must be 0, 1, -2 or -1, not 2");
  expect_refusal([&] { softmax({}); }, "softmax: an operand is missing");
  expect_refusal([&] { softmax(x_, "other"); }, "the graph has a 'other' already");
  expect_refusal([&] { x_ + Graph().input("z", DType::kF32, 1, 1); }, "'z' belongs to another graph");
  expect_refusal([&] { call("mine", {x_}); }, "there is no operator 'mine'");
  expect_refusal([&] { graph_.input("none", DType::kF32, 0, 4); }, "'none' is 0 x 4");
  expect_refusal([&] { static_cast<void>(graph_.compile(device_)); }, "the graph has no output");

  graph_.output("y", x_ * 2);  // none of that left anything behind
  std::vector<int32_t> zeros(48);
  const Tensors inputs = {
      {"x", floats(2, 48)}, {"other", floats(3, 32)}, {"picks", {zeros.data(), DType::kI32, 1, 48}}};
  EXPECT_EQ(graph_.compile(device_)(inputs).at("y").cols, 48);
}

TEST_F(GraphRefusals, ARunRefusesWhatWouldNeedACopy) {
  graph_.output("y", x_ * 2);
  const Program program = graph_.compile(device_);
  const Tensor array = floats(4, 100), y = floats(2, 48);
  const auto view = [&](int offset, int stride) {
    return Tensor{static_cast<float*>(array.data) + offset, DType::kF32, 2, 48, stride};
  };
  const auto expect = [&](const Tensors& tensors, const std::string& message) {
    expect_refusal([&] { program.run(tensors); }, message);
  };
  Tensor elsewhere = y, fixed = y;
  elsewhere.cuda_device = 1;
  fixed.read_only = true;
  expect({{"x", view(1, 100)}, {"y", y}}, "'x' does not begin at a multiple of 16 bytes");
  expect({{"x", view(0, 49)}, {"y", y}}, "the rows of 'x' are 196 bytes apart");
  expect({{"x", view(100, -100)}, {"y", y}}, "overlap or go backwards");
  expect({{"x", elsewhere}, {"y", y}}, "'x' is on cuda:1");
  expect({{"x", array}, {"y", y}}, "'x' is 4 x 100 of f32, but the graph has 2 x 48 of f32");
  expect({{"x", view(0, 100)}, {"y", fixed}}, "'y' is read-only");
  expect({{"x", y}}, "the run has no tensor for 'y'");
  expect({{"x", y}, {"z", y}}, "no input or output 'z'");
  for (const int offset : {0, 44, 56, 100})
    expect({{"x", view(0, 100)}, {"y", view(offset, 100)}}, "'y' overlaps 'x'");
}

TEST_F(GraphRefusals, IndicesAndPagesAreChecked) {
  const Value cache = graph_.constant("cache", device_.kv_cache(2, 1, 16)),
              turns = graph_.constant("f", floats(1, 8));
  const Value rows = gather(x_, graph_.input("picks", DType::kI32, 1, 2));
  graph_.output("y", attention(rows, cache, turns, {1, 1}, "first"));
  expect_refusal([&] { attention(rows, cache, turns, {1, 1}); }, "'cache' is the cache of first already");

  const Program program = graph_.compile(device_);
  const auto expect = [&](std::vector<int32_t> picks, const std::vector<Sequence>& sequences,
                          const std::string& message) {
    const Tensors inputs = {{"x", floats(2, 48)}, {"picks", {picks.data(), DType::kI32, 1, 2}}};
    expect_refusal([&] { program(inputs, {.sequences = sequences}); }, message);
  };
  expect({0, 2}, {{2, 0, {0}}}, "'picks' has the index 2, but its table has 2 rows");
  expect({0, -1}, {{2, 0, {0}}}, "'picks' has the index -1");
  expect({0, 1}, {}, "have 0 rows, but the graph's attention has 2");
  expect({0, 1}, {{2, 15, {0}}}, "2 rows from position 15, but 1 pages of 16");
  expect({0, 1}, {{2, 0, {2}}}, "has page 2, but a cache has 2 pages");
  expect({0, 1}, {{1, 0, {1}}, {1, 3, {1}}}, "sequence 1 appends to page 1");
}

TEST_F(GraphRefusals, ShapesThatDoNotFit) {
  const Value any = graph_.input("any", DType::kF32, kAnyRows, 48),
              tall = graph_.input("tall", DType::kF32, 16, 48);
  expect_refusal([&] { slice(x_, 1, 40, 49); }, "slice: 40:49 is empty, or not within the 48 of 'x'");
  expect_refusal([&] { slice(any, 0, 0, 1); }, "slice: that side of 'any' changes between runs");
  expect_refusal([&] { concat({x_, tall}, 1, "both"); }, "both: 'x' is 2 x 48 and 'tall' is 16 x 48");
  expect_refusal([&] { concat({}); }, "concat: an operand is missing");
  expect_refusal([&] { concat({any, x_}, 0); }, "must be fixed, or a multiple of the run's rows");
  expect_refusal([&] { any + tall; }, "do not broadcast");
  expect_refusal([&] { reshape(x_, 5, -1); }, "reshape: 'x' is 2 x 48, which cannot become 5 x");
  expect_refusal([&] { reshape(x_, -1, 7); }, "cannot be put in rows of 7");
  expect_refusal([&] { where(x_, tall, 0); }, "'x' is 2 x 48, which does not broadcast to 16 x 48");
  expect_refusal([&] { top_k(x_, 49); }, "k must be from 1 to 48 for 'x', not 49");
  expect_refusal([&] { softmax(top_k(x_, 2, "best").columns); }, "cannot read 'best.columns', which is i32");
}

TEST_F(GraphRefusals, StateHasOneUpdateAndItsOwnMemory) {
  const Tensor kept = floats(2, 48);
  const Value state = graph_.state("kept", kept);
  expect_refusal([&] { graph_.update(x_, state); }, "update: 'x' is not a state");
  expect_refusal([&] { graph_.update(state, transpose(x_, "turned")); },
                 "'turned' is 48 x 2, but 'kept' is 2 x 48");
  graph_.update(state, x_);
  expect_refusal([&] { graph_.update(state, x_); }, "'kept' is updated already");
  expect_refusal([&] { graph_.compile(device_).run({{"x", kept}}); }, "the input 'x' overlaps 'kept.state'");
}

TEST_F(GraphRefusals, NotANegativeAxisOrANameLikeTheDefault) {
  EXPECT_EQ(softmax(softmax(x_, "softmax_2")).name(), "softmax_3");
  EXPECT_EQ(reduce(Reduction::kSum, x_, -1).cols(), 1);
  EXPECT_EQ(reduce(Reduction::kSum, x_, -2).rows(), 1);
}

TEST_F(GraphRefusals, NumbersThatCannotBeMeant) {
  const Value row = graph_.input("row", DType::kF32, 1, 1 << 20),
              column = graph_.input("column", DType::kF32, 1 << 20, 1);
  expect_refusal([&] { map(Function::kAdd, row, column, "sum"); }, "'sum' is 1048576 x 1048576");
  expect_refusal([&] { graph_.input("huge", DType::kF32, 1 << 20, 1 << 20); }, "'huge' is 1048576 x 1048576");
  expect_refusal([&] { rms_norm(row, row, -1, "norm"); }, "norm: eps must be 0 or more, not -1");
  expect_refusal([&] { layer_norm(row, row, {}, NAN); }, "layer_norm: eps must be 0 or more, not nan");
}

}  // namespace
}  // namespace vdcores::graph
