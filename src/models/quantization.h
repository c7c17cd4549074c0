// Which format each of a model's weights is held in.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "graph/ir.h"

namespace vdcores {

/// By default, every weight stays in bf16.
class Quantization {
 public:
  Quantization() = default;
  /// `option` is as for `EngineOptions::quantization`. Throws `InputError` if it does not suit the weights.
  Quantization(const std::string& option, const WeightSource& weights, bool is_gpu);

  static std::vector<std::string> options();

  /// Gives a checkpoint's quantized tensors their own formats. It comes before fusing, which merges only
  /// equals.
  void keep_stored(ir::Graph& graph) const;
  /// Then chooses for the bf16 weights that products read. `head` is the one that gives the logits.
  void round_the_rest(ir::Graph& graph, ir::Id head) const;

 private:
  const WeightSource* weights_ = nullptr;
  WeightFormat layers_ = WeightFormat::kBf16, head_ = WeightFormat::kBf16;
};

/// For one weight of a user's graph. Throws `InputError` for an option that names no format.
WeightFormat format_to_round_to(const std::string& option);
/// Throws `InputError` if anything but a product or a look-up reads a weight that is not in bf16.
void check_readers_of_formats(const ir::Graph& graph);

}  // namespace vdcores
