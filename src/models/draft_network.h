// A network that drafts tokens for a model, the target: a few graphs over the same weights and KV caches.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "models/served_model.h"

namespace vdcores {

struct DraftSetting {
  ModelSource target;
  Fusions fusions;
  std::string quantization;
  bool is_gpu = false;
};

struct DraftFiles {
  std::shared_ptr<WeightSource> weights;
  std::set<std::string> other_tensors;  ///< Those that no graph need read.
  std::vector<float> token_ids;         ///< Of each column of the logits, unless it is the column's number.
};

/// What a graph is written with. The values have a row for each row of a pass.
struct DraftInputs {
  graph::Module own;     ///< The root of the draft's tensors.
  graph::Module target;  ///< The root of the target's. They are shared, so no pass may have merged them.
  graph::Value tokens;
  std::vector<graph::Value> features;  ///< The inputs of the target's layers that the network reads.
  graph::Value state;                  ///< What the pass before gave as its `state`.
};

struct DraftOutputs {
  graph::Value logits;
  graph::Value state;
};

enum class DraftRole : uint8_t {
  kFeeds,  // only appends to the KV caches, for steps of any size
  kDrafts,
  kDraftsInBlocks,    // whose rows all see each other
  kDraftsFromOneRow,  // of each sequence, which takes decoding's attention
};

class DraftNetwork {
 public:
  /// Fused. Its `ir::Indices` are the tokens and then the rows of its features or state, if it reads them.
  struct Graph {
    ir::Graph graph;
    DraftRole role;
    bool reads_tokens, reads_rows;
  };

  static constexpr auto kState = "draft.state", kTokenIds = "draft.token_ids";

  /// Layer n, for a target of n layers, stands for its last norm.
  DraftNetwork(DraftSetting setting, DraftFiles files, std::vector<int> target_layers = {},
               int state_cols = 0);

  /// Returns the graph's number.
  int add(DraftRole role, const std::function<DraftOutputs(const DraftInputs&)>& write);
  void keep_in_bf16(const std::string& weight) { weights_.at(weight).format = WeightFormat::kBf16; }

  [[nodiscard]] const std::vector<Graph>& graphs() const { return graphs_; }
  /// A graph with its weights in the formats that they have on the device.
  [[nodiscard]] ir::Graph graph_beside(const ServedModel& target, int index) const;
  [[nodiscard]] const DraftFiles& files() const { return files_; }
  [[nodiscard]] const std::vector<int>& target_layers() const { return target_layers_; }
  [[nodiscard]] int feature_cols() const { return setting_.target.config.hidden; }
  [[nodiscard]] int state_cols() const { return state_cols_; }
  /// Its own. These and its states have names that begin with "draft.".
  [[nodiscard]] const WeightSpecs& weights() const { return weights_; }
  [[nodiscard]] const std::map<std::string, std::vector<float>>& literals() const { return literals_; }
  /// They keep every position, whatever their windows, so that the first pool's pages serve them all.
  [[nodiscard]] const SequenceStates& states() const { return states_; }

 private:
  ir::Graph written(DraftRole role, const std::function<DraftOutputs(const DraftInputs&)>& write) const;
  void name_apart(ir::Graph& graph) const;

  DraftSetting setting_;
  DraftFiles files_;
  std::vector<int> target_layers_;
  int state_cols_;
  std::vector<Graph> graphs_;
  WeightSpecs weights_;
  std::map<std::string, std::vector<float>> literals_;
  SequenceStates states_;
};

}  // namespace vdcores
