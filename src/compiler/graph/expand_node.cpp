// What each operator of a graph expands to.

#include <utility>

#include "compiler/graph/expand.h"
#include "compiler/graph/passes.h"
#include "ops/add_norm.h"
#include "ops/copy.h"
#include "ops/experts/experts.h"
#include "ops/formats/gather.h"
#include "ops/greedy.h"
#include "ops/layer_norm.h"
#include "ops/lora/lora.h"
#include "ops/matmul.h"
#include "ops/plugin.h"
#include "ops/recurrent/delta_rule.h"
#include "ops/rms_norm.h"
#include "ops/select/select.h"
#include "ops/sequence/handlers.h"
#include "ops/sequence/sequence.h"
#include "ops/shape/shape.h"
#include "ops/softmax.h"

namespace vdcores {
namespace {

class NodeExpander {
 public:
  using Results = std::vector<Value>;

  NodeExpander(Expansion& to, const ir::Graph& graph, const ir::Node& node, std::span<const Value> inputs)
      : to_(to), tasks_(to.tasks), graph_(graph), node_(node), name_(node.name), in_(inputs) {}

  Results operator()(const ir::Linear& op) const {
    using enum ir::Linear::Place;
    const LinearOptions options{{in_[kGain], op.eps},    in_[kBias], op.gate, in_[kAdd], graph_.is_model,
                                input(kWeight).format(), op.gelu};
    if (in_[kDownPool]) return {with_adapters(options)};
    if (!op.wide)
      return {(graph_.is_model && !op.gelu ? plugin().linear : linear)(tasks_, name_, in_[kX], in_[kWeight],
                                                                       options)};
    const auto [y, gained, squares] =
        wide_linear(tasks_, name_, in_[kX], in_[kWeight], options, *op.wide, {in_[kSquares], in_[kNextGain]});
    return {y, gained, squares};
  }

  Results operator()(const ir::Experts& op) const {
    using enum ir::Experts::Place;
    StepFormat& format = to_.format;
    const bool may_be_padded = graph_.is_model && in_[kX].rows == to_.shape.rows;
    if (may_be_padded && format.live_rows < 0) format.live_rows = format.layout.reserve(1);
    const ExpertOperands operands{.x = in_[kX],
                                  .logits = in_[kLogits],
                                  .gate_up = {in_[kGateUp], in_[kGateUpBias], input(kGateUp).format()},
                                  .down = {in_[kDown], in_[kDownBias], input(kDown).format()},
                                  .chosen = op.chosen,
                                  .renormalize = op.renormalize,
                                  .logit_scale = op.logit_scale,
                                  .gate = op.gate,
                                  .norm = {in_[kGain], op.eps},
                                  .scales = in_[kScales],
                                  .add = in_[kAdd],
                                  .live_rows = may_be_padded ? format.live_rows : -1,
                                  .tally = to_.expert_tally,
                                  .tally_row = to_.next_tally++,
                                  .spare_cores = input(kX).placement.cores.begin,
                                  .cores = node_.placement.cores,
                                  .norm_cores = node_.placement.norm_cores,
                                  .idle_cores = node_.placement.idle_cores,
                                  .side_work = std::exchange(to_.side_work, 0)};
    return {mix_of_experts(tasks_, name_, operands)};
  }

  Results operator()(const ir::Attention& op) const {
    using enum ir::Attention::Place;
    for (const Value& row : in_.subspan(kFrequencies))
      if (row.rows > 1)
        refuse("{}: '{}' has {} rows, and should have one", name_, tasks_.name_of(row), row.rows);
    AttentionShape heads =
        passes::shape_of(op, in_[kCache].cols / (op.fp8_cache ? 1 : 2) / op.kv_heads * op.heads);
    // A plugin's attention need know none of these.
    const bool is_plain = !in_[kSinks] && !op.norms_values && !op.key_is_value && !op.gated &&
                          !op.lends_cache && !op.borrows_cache && 2 * in_[kFrequencies].cols == heads.dim;
    heads.is_plain = is_plain && !is_large_head(heads.dim) && !plugin().changes_models;
    heads.in_order = tasks_.schedule().deterministic;
    const AttentionPlan& plan = to_.format.attention
                                    .try_emplace(heads, heads, to_.shape.mode, in_[kQkv].rows,
                                                 to_.shape.splits, tasks_.machine().cores, to_.format.layout)
                                    .first->second;
    const Value appended = op.lends_cache ? tasks_.updated(in_[kCache]) : Value{};
    const Value qkv = op.query_growth.rate == 0
                          ? in_[kQkv]
                          : grow_queries(tasks_, name_ + ".growth", in_[kQkv],
                                         {op.query_growth.rate, op.query_growth.every,
                                          in_[kQkv].cols / op.kv_heads, heads.group() * heads.dim},
                                         row_table());
    return {(graph_.is_model && is_plain ? plugin().attention : attention)(
                tasks_, name_, qkv, plan,
                {in_[kCache], in_[kFrequencies], op.rope_scale, in_[kQGain], in_[kKGain], op.eps,
                 op.score_scale, in_[kSinks], op.norms_values, appended}),
            appended};
  }

  Results operator()(const ir::Gather& /*op*/) const {
    const DType dtype = input(0).layout.dtype == DType::kBf16 ? DType::kBf16 : DType::kF32;
    if (!input(1).is<ir::Indices>()) {
      const int count = in_[1].rows * in_[1].cols;
      const StepFormat::ComputedIndices& place =
          to_.format.computed.emplace_back(Span{to_.format.layout.reserve(count), count},
                                           std::exchange(to_.next_carried, to_.next_carried + count));
      return {gather_computed(tasks_, name_, in_[0], dtype, in_[1],
                              {to_.carried, place.carried, place.words.begin})};
    }
    const int first = to_.first_index[node_.inputs[1]];
    return {dtype == DType::kBf16
                ? gather_weights(tasks_, name_, in_[0], input(0).format(), first, in_[1].cols)
                : copy(tasks_, name_, in_[0], dtype, in_[1].cols, first)};
  }

  Results operator()(const ir::Call& op) const {
    const auto& operators = plugin().operators;
    if (const auto found = operators.find(op.op); found != operators.end())
      return {found->second(tasks_, name_, {in_, op.parameters})};
    std::string known;
    for (const auto& [other, build] : operators) known += (known.empty() ? "the plugin has " : ", ") + other;
    refuse("there is no operator '{}'; {}", op.op,
           known.empty() ? "no plugin with operators is loaded" : known);
  }

  Results operator()(const ir::TopK& op) const {
    const auto [values, columns] = top_k(tasks_, name_, in_[0], op.k);
    return {values, columns};
  }

  Results operator()(const ir::Matmul& op) const {
    return {matmul(tasks_, name_, in_[0], in_[1], op.transpose_b)};
  }
  Results operator()(const ir::RmsNorm& op) const {
    return {rms_norm(tasks_, name_, in_[0], in_[1], op.eps)};
  }
  Results operator()(const ir::AddNorm& op) const {
    using enum ir::AddNorm::Place;
    return {add_norm(tasks_, name_, in_[kX], in_[kGain], op.eps, in_[kAdd], in_[kFactor])};
  }
  Results operator()(const ir::JoinedNorms& op) const { return {joined_norms(tasks_, name_, in_, op.eps)}; }
  Results operator()(const ir::HeadNorm& op) const {
    return {head_norm(tasks_, name_, in_[0], in_[1], op.eps)};
  }
  Results operator()(const ir::LayerNorm& op) const {
    return {layer_norm(tasks_, name_, in_[0], in_[1], in_[2], op.eps)};
  }
  Results operator()(const ir::Softmax& /*op*/) const { return {softmax(tasks_, name_, in_[0])}; }
  Results operator()(const ir::Rope& op) const {
    return {rope(tasks_, name_, in_[0], in_[1], op.head_dim, op.scale, row_table())};
  }
  Results operator()(const ir::Previous& op) const {
    to_.format.kept_rows = op.most_drafts + 1;
    return {previous_rows(tasks_, name_, in_[0], in_[1], row_table())};
  }
  Results operator()(const ir::DeltaRule& op) const {
    const DeltaPlan& plan =
        to_.format.delta
            .try_emplace(op.shape, op.shape, to_.shape.mode, in_[0].rows, tasks_.machine(), to_.format.layout)
            .first->second;
    return {delta_rule(tasks_, name_, plan, {in_[0], in_[1], in_[2], in_[3], in_[4], op.eps})};
  }
  Results operator()(const ir::Argmax& /*op*/) const {
    return {choose_greedily(tasks_, name_, in_[0], in_[0].cols).tokens};
  }
  Results operator()(const ir::Map& op) const {
    return {map(tasks_, name_, op.function, in_[0], in_.size() > 1 ? in_[1] : Value{}, op.number)};
  }
  Results operator()(const ir::Where& op) const {
    return {where(tasks_, name_, in_[0], {in_[1], op.if_true}, {in_[2], op.if_false})};
  }
  Results operator()(const ir::Reduce& op) const {
    return {(op.axis == 0 ? reduce_columns : reduce_rows)(tasks_, name_, op.reduction, in_[0])};
  }
  Results operator()(const ir::Slice& op) const {
    if (op.runs > 1) return {slice_runs(tasks_, name_, in_[0], op.span, op.runs)};
    const Region all = in_[0].all().region;
    return {
        slice(tasks_, name_, in_[0], op.axis == 0 ? Region{op.span, all.cols} : Region{all.rows, op.span})};
  }
  Results operator()(const ir::Concat& op) const {
    return {op.axis == 0 ? concat_rows(tasks_, name_, in_) : concat_cols(tasks_, name_, in_, op.runs)};
  }
  Results operator()(const ir::Reshape& op) const { return {reshape(tasks_, name_, in_[0], op.cols)}; }
  Results operator()(const ir::Transpose& /*op*/) const { return {transpose(tasks_, name_, in_[0])}; }
  Results operator()(const ir::Copy& /*op*/) const {
    return {copy(tasks_, name_, in_[0], input(0).layout.dtype, in_[0].rows)};
  }
  Results operator()(const ir::Update& /*op*/) const {
    using enum ir::Update::Place;
    return {overwrite(tasks_, name_, in_[kState], in_[kCopy], in_[kValue])};
  }

  /// Leaves and `ir::Result` name values, and compute nothing.
  template <class Leaf>
  Results operator()(const Leaf& /*op*/) const {
    refuse("{}: a {} is no operator", name_, Leaf::kName);
  }

 private:
  const ir::Node& input(int place) const { return graph_[node_.inputs[place]]; }

  Value with_adapters(const LinearOptions& options) const {
    using enum ir::Linear::Place;
    const Projection projection = passes::projection_of(graph_, node_).second;
    const LoraPlan& plan = to_.format.lora
                               .try_emplace(projection.kind, to_.shape.rows, to_.shape.lora_depth,
                                            projection.parts(), tasks_.machine().cores, to_.format.layout)
                               .first->second;
    return adapted_linear(tasks_, name_, in_[kX], in_[kWeight], options, plan,
                          {in_[kDownPool], in_[kUpPool], projection.part_map()});
  }

  RowTable row_table() const {
    StepFormat& format = to_.format;
    if (const int rows = in_[0].rows; format.row_blocks.size == 0) {
      format.row_blocks = {format.layout.reserve(rows), rows};
      format.row_records = format.layout.reserve(rows * kWordsOf<RowInSequence>);
    }
    return {format.row_records, format.row_blocks.begin};
  }

  Expansion& to_;
  Graph& tasks_;
  const ir::Graph& graph_;
  const ir::Node& node_;
  const std::string& name_;
  std::span<const Value> in_;
};

}  // namespace

std::vector<Value> expand_node(Expansion& to, const ir::Graph& graph, const ir::Node& node,
                               std::span<const Value> inputs) {
  return std::visit(NodeExpander(to, graph, node, inputs), node.op);
}

}  // namespace vdcores
