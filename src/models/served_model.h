// A family's graph for one configuration, and all that the engine learns from it.
#pragma once

#include <span>
#include <string>

#include "checkpoint/adapter.h"
#include "checkpoint/config.h"
#include "graph/ir.h"
#include "graph/schedule.h"
#include "graph/sequence_state.h"
#include "models/quantization.h"
#include "ops/attention/plan.h"

namespace vdcores {

/// The family's graph as it is written. Its one input is the tokens, and its one output the logits.
ir::Graph graph_of(const ModelConfig& config);

/// What a fused graph keeps for each sequence.
SequenceStates states_of(const ir::Graph& graph);
/// One `ir::Experts` of a graph.
struct Mixture {
  int experts = 0, chosen = 0;
  int64_t expert_bytes = 0;

  double distinct_if_uniform(int rows) const;
};
std::vector<Mixture> mixtures_of(const ir::Graph& graph);

/// What a run reads of the weights. Of a table that is only looked up in, that is next to nothing.
/// Of experts, it counts as many as `rows` choose if all are equally likely.
int64_t streamed_bytes_of(const ir::Graph& graph, int rows = 1);

struct ServedModel {
  /// Throws `InputError` for a graph in which one token could see another sequence's. The inputs of
  /// `read_layers` become further outputs, for a draft network; the layer after the last is the last norm.
  explicit ServedModel(const ModelConfig& config, const Fusions& fusions = {},
                       const Quantization& quantization = {}, std::span<const int> read_layers = {});

  /// The name of such an output.
  static std::string features_name(size_t index) { return "features." + std::to_string(index); }

  /// Halves every KV cache.
  void cache_in_fp8();
  /// Enlarges the blocks, so that a step may have so many `AttentionSequence::drafts` for each sequence.
  void make_room_for_drafts(int most);
  void keep_in_bf16(const std::string& weight);

  /// From the tokens to what the head reads, and the further outputs.
  ir::Graph layers() const;
  /// From some rows of `saved`, which the "tokens" name, to their logits.
  ir::Graph head(const std::string& saved, const Layout& layout) const;
  int vocab() const { return graph[graph.outputs.front().value].layout.cols; }
  int hidden_cols() const { return graph[hidden].layout.cols; }

  int64_t streamed_bytes(int rows = 1) const { return streamed_bytes_of(graph, rows); }
  /// The name of the format that most of those bytes are in.
  const char* main_format() const;

  ir::Graph graph;  // fused
  ir::Id hidden;    // the input of the last product, which only sampled rows need go through
  WeightSpecs weights;
  Projections projections;
  SequenceStates states;
  AttentionShape widest_attention;  // no heads if there is none
};

}  // namespace vdcores
