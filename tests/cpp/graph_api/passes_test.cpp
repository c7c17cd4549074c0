// Each pass, on the listing of a graph before and after it.
#include "compiler/graph/passes.h"

#include <gmock/gmock.h>

#include <sstream>

#include "api/builder.h"
#include "checkpoint/config.h"
#include "models/served_model.h"
#include "ops/formats/formats.h"

namespace vdcores::graph {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::SizeIs;

using Lines = std::vector<std::string>;

/// The listing's lines for operators, without their shapes.
Lines operators_of(const ir::Graph& graph) {
  std::istringstream listing(ir::listing(graph));
  Lines lines;
  for (const ir::Node& node : graph.nodes) {
    std::string line;
    std::getline(listing, line);
    if (!node.inputs.empty()) lines.push_back(node.name + line.substr(line.find(" = ")));
  }
  return lines;
}

class Passes : public ::testing::Test {
 protected:
  Value weight(const std::string& name, int rows, int cols = 64) {
    return graph_.weight(name, device_.allocate(DType::kBf16, rows, cols));
  }
  Value product(const Value& x, const std::string& name, int rows = 64) {
    return linear(x, weight(name + ".w", rows, x.cols()), {}, name);
  }
  Value attended(const Value& q, const Value& k, const Value& v) {
    return attend(q, k, v, graph_.constant("cache", device_.kv_cache(1, 2, 16)), {16}, "y");
  }

  /// Makes `y` an output, and returns the nodes as they are written.
  ir::Graph finished(const Value& y) {
    graph_.output("out" + std::to_string(outputs_++), y);
    return Builder::of("", {y}, 1).graph;
  }
  Lines after(void (*pass)(passes::Rewriter&, ir::Id), const Value& y, const std::string& schedule = "") {
    ir::Graph graph = finished(y);
    passes::Rewriter::run(graph, Schedule::parse(schedule).rules, pass);
    return operators_of(graph);
  }
  ir::Graph tiled(const Value& y, int rows, const std::string& schedule = "") {
    ir::Graph graph = finished(y);
    passes::fuse(graph, {});
    graph.set_rows(rows);
    passes::choose_tiles(graph, Machine::named("h100"), Schedule::parse(schedule));
    return graph;
  }

  Device device_{"cpu", 1};
  Graph graph_;
  Value x_ = graph_.input("x", DType::kF32, kAnyRows, 64);
  int outputs_ = 0;
};

TEST_F(Passes, AListingHasEveryNodeWithItsShape) {
  graph_.output("y", reshape(product(x_, "up", 32) * 2, -1, 16, "halves"));
  EXPECT_EQ(graph_.listing(), R"(x: rows x 64 = input(f32)
up.w: 32 x 64 = weight(up.w)
up: rows x 32 = linear(x, up.w)
map_3: rows x 32 = multiply(up, 2)
halves: 2*rows x 16 = reshape(map_3)
output y = halves
)");
}

TEST_F(Passes, FoldBiases) {
  const Value bias = weight("b", 1), exact = graph_.constant("f32", device_.allocate(DType::kF32, 1, 64));
  const Value first = bias + product(x_, "p");
  EXPECT_THAT(after(passes::fold_biases, map(Function::kAdd, product(first, "q"), exact, "sum")),
              ElementsAre("p = linear(x, p.w, bias=b)", "q = linear(p, q.w)", "sum = add(q, f32)"));
}

TEST_F(Passes, FoldResiduals) {
  const Value first = x_ + product(x_, "p"), second = product(first, "q"), third = product(first, "r");
  EXPECT_THAT(after(passes::fold_residuals, third + second),
              ElementsAre("p = linear(x, p.w, add=x)", "q = linear(p, q.w)", "r = linear(p, r.w, add=q)"));
}

TEST_F(Passes, AValueThatOthersReadOrARuleNamesStays) {
  const Value shared = product(x_, "p"), sum = map(Function::kAdd, shared, x_, "sum");
  EXPECT_THAT(after(passes::fold_residuals, sum, "[sum] sms=0"), SizeIs(2));
  EXPECT_THAT(after(passes::fold_residuals, sum, "[*] sms=0"), SizeIs(1));
  EXPECT_THAT(after(passes::fold_residuals, shared), SizeIs(2));
}

TEST_F(Passes, FoldNorms) {
  const Value normed = rms_norm(x_, weight("g", 1), 0.5F, "n"), first = product(normed, "p");
  EXPECT_THAT(after(passes::fold_norms, concat({first, product(normed, "q")}, 1, "y")),
              ElementsAre("p = linear(x, p.w, gain=g, eps=0.5)", "q = linear(x, q.w, gain=g, eps=0.5)",
                          "y = concat(p, q)"));
  EXPECT_THAT(after(passes::fold_norms, softmax(normed)), Contains("p = linear(n, p.w)"));
}

TEST_F(Passes, FoldGates) {
  const Value up = product(x_, "mlp.up"), gate = map(Function::kSilu, product(x_, "mlp.gate"));
  EXPECT_THAT(after(passes::fold_gates, up * gate),
              ElementsAre("mlp.gate+up = linear(x, mlp.gate+up.w, gate=true)"));
  EXPECT_THAT(graph_.listing(true),
              HasSubstr("mlp.gate+up.w: 128 x 64 = weight(mlp.gate.w, mlp.up.w, runs=8)"));
}

TEST_F(Passes, FoldAGateOfGelu) {
  const Value gate = map(Function::kGeluTanh, product(x_, "gate"));
  EXPECT_THAT(after(passes::fold_gates, gate * product(x_, "up")),
              ElementsAre(HasSubstr("gate=true, gelu=true)")));
}

TEST_F(Passes, FoldPostNorms) {
  const Value sum = x_ + rms_norm(product(x_, "p"), weight("g", 1), 0.5F, "n");
  EXPECT_THAT(after(passes::fold_post_norms, sum * weight("factor", 1, 1)),
              ElementsAre("p = linear(x, p.w)", "n = add_norm(p, g, x, factor, eps=0.5)"));
}

TEST_F(Passes, JoinNormsOfOneEps) {
  const auto norm = [&](const std::string& name, float eps) {
    return rms_norm(x_, weight(name + ".g", 1), eps, name);
  };
  EXPECT_THAT(after(passes::join_norms, concat({concat({norm("a", 0.5F), norm("b", 0.5F)}),
                                                concat({norm("c", 0.5F), norm("d", 1)})})),
              ::testing::IsSupersetOf(
                  {HasSubstr("joined_norms(x, a.g, x, b.g, eps=0.5)"), HasSubstr("concat(c, d")}));
}

TEST_F(Passes, MergeSiblings) {
  const Value q = product(x_, "q"), k = product(x_, "k", 32), v = product(x_, "v", 32), y = attended(q, k, v);
  EXPECT_THAT(after(passes::merge_siblings, y),
              ElementsAre("q+k+v = linear(x, q+k+v.w)",
                          "y = attention(q+k+v, cache, no_rotation, heads=4, kv_heads=2)"));
  EXPECT_THAT(graph_.listing(true), HasSubstr("weight(q.w, k.w, v.w, runs=2)"));

  ir::Graph mixed = finished(y);
  std::ranges::find(mixed.nodes, "k.w", &ir::Node::name)->as<ir::Weight>()->spec.format =
      formats::kId<formats::Fp8>;
  passes::fuse(mixed, {});
  EXPECT_THAT(operators_of(mixed), Contains("y.qkv = concat(q, k, v, runs=2)"));
}

TEST_F(Passes, AWeightIsNeverHeldTwice) {
  const Value shared = weight("w", 64), first = linear(x_, shared), both = concat({first, product(x_, "q")});
  EXPECT_THAT(after(passes::merge_siblings, linear(slice(both, 1, 0, 64), shared)), SizeIs(5));
}

TEST_F(Passes, FoldRopeAndThenHeadNorms) {
  const std::vector<float> turns(8, 0.5F);
  const Value kv = graph_.input("kv", DType::kF32, kAnyRows, 32);
  const Value q = rope(head_norm(x_, weight("a", 1, 16), 0.5F, "qn"), turns, {.scale = 2});
  const Value k = rope(head_norm(kv, weight("b", 1, 16), 0.5F, "kn"), turns, {.scale = 2});
  ir::Graph graph = finished(attended(q, k, kv));
  passes::Rewriter::run(graph, {}, passes::fold_rope);
  EXPECT_THAT(
      operators_of(graph),
      ElementsAre("qn = head_norm(x, a, eps=0.5)", "kn = head_norm(kv, b, eps=0.5)",
                  "y.qkv = concat(qn, kn, kv, runs=2)",
                  "y = attention(y.qkv, cache, rope_frequencies, heads=4, kv_heads=2, rope_scale=2)"));
  passes::Rewriter::run(graph, {}, passes::fold_head_norms);
  EXPECT_THAT(operators_of(graph),
              ElementsAre("y.qkv = concat(x, kv, kv, runs=2)", HasSubstr("q_gain=a, k_gain=b")));
}

TEST_F(Passes, FoldValuesThatAreTheNormedKeys) {
  const Value kv = graph_.input("kv", DType::kF32, kAnyRows, 32);
  EXPECT_THAT(after(passes::fold_values, attended(x_, kv, head_norm(kv, 16, 0.5F))),
              ElementsAre("y.qkv = concat(x, kv, runs=2)",
                          AllOf(HasSubstr("norms_values=true"), HasSubstr("key_is_value=true"))));
}

TEST_F(Passes, FoldOutputGates) {
  const Value kv = graph_.input("kv", DType::kF32, kAnyRows, 256);
  const std::vector<Value> halves = split(graph_.input("qg", DType::kF32, kAnyRows, 1024), {256, 256});
  const Value y =
      attend(halves[0], kv, kv, graph_.constant("cache", device_.kv_cache(1, 1, 256)), {256}, "y");
  EXPECT_THAT(after(passes::fold_output_gates, y * map(Function::kSigmoid, halves[1])),
              ElementsAre(HasSubstr("y.qkv = concat(qg, kv, kv"), HasSubstr("gated=true")));
}

TEST_F(Passes, ARopeOfPartOfAHeadStays) {
  const std::vector<float> turns(4, 0.5F);
  const Value kv = graph_.input("kv", DType::kF32, kAnyRows, 32);
  EXPECT_THAT(after(passes::fold_rope, attended(rope(x_, turns, {16}), rope(kv, turns, {16}), kv)),
              SizeIs(4));
}

TEST_F(Passes, ChooseTiles) {
  const Value y = product(graph_.input("long", DType::kF32, kAnyRows, 1024), "p", 256);
  EXPECT_THAT(operators_of(tiled(y, 16)), ElementsAre("p = linear(long, p.w)"));
  EXPECT_THAT(operators_of(tiled(y, 17)), ElementsAre("p = linear(long, p.w, tile=16, k_splits=4)"));
  EXPECT_THAT(operators_of(tiled(y, 17, "[p] split=rows tile=64")),
              ElementsAre("p = linear(long, p.w, tile=64)"));
}

TEST_F(Passes, SplitNorms) {
  const Value hidden = product(x_, "p") + x_, y = product(rms_norm(hidden, weight("g", 1), 0.5F), "q");
  ir::Graph graph = tiled(y, 32);
  passes::Rewriter::run(graph, {}, passes::split_norms);
  EXPECT_THAT(operators_of(graph),
              ElementsAre("p = linear(x, p.w, add=x, next_gain=g, tile=16)", "p.gained = result(p, 1)",
                          "p.squares = result(p, 2)",
                          "q = linear(p.gained, q.w, squares=p.squares, eps=0.5, tile=16)"));
}

TEST_F(Passes, AModelsLayerIsFiveOperatorsAndAllButTheHeadTakeAdapters) {
  ModelConfig config = named_shape("qwen3-0.6b").value();
  config.layers = 1;
  ir::Graph graph = ServedModel(config).graph;
  passes::insert_adapters(graph, 1);
  const auto adapted = [](const std::string& name) {
    return HasSubstr("lora_B=model.layers.0." + name + ".lora_B");
  };
  EXPECT_THAT(
      operators_of(graph),
      ElementsAre("model.embed_tokens = gather(model.embed_tokens.weight, tokens)",
                  adapted("self_attn.q_proj+k_proj+v_proj"), HasSubstr("self_attn.attention = attention("),
                  adapted("self_attn.o_proj"), adapted("mlp.gate_proj+up_proj"), adapted("mlp.down_proj"),
                  "lm_head = linear(model.layers.0.mlp.down_proj, model.embed_tokens.weight, "
                  "gain=model.norm.weight, eps=1e-06)"));
}

}  // namespace
}  // namespace vdcores::graph
