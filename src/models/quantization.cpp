#include "models/quantization.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/require.h"
#include "checkpoint/quantized/scheme.h"
#include "ops/formats/formats.h"
#include "ops/plugin.h"

namespace vdcores {
namespace {

using formats::kId;

struct Choice {
  const char* option;
  WeightFormat format;
  bool suits_a_bf16_model;  // four bits need a calibration that we do not make
};
constexpr Choice kChoices[] = {
    {"none", WeightFormat::kBf16, true},   {"packed12", kId<formats::Packed12>, true},
    {"fp8", kId<formats::Fp8>, true},      {"int4", kId<formats::Int4<128>>, false},
    {"mxfp4", kId<formats::MxFp4>, false}, {"nvfp4", kId<formats::NvFp4>, false}};

/// How a graph reads each of its nodes.
struct Uses {
  bool multiplied = false, looked_up = false, otherwise = false;
  bool steers = false;  // a small weight whose errors would weigh far more than its bytes

  bool allow(WeightFormat format) const {
    return multiplied && !otherwise && !(looked_up && FormatInfo::of(format).group_cols > 0);
  }
};

std::vector<Uses> uses_in(const ir::Graph& graph) {
  std::vector<Uses> uses(graph.nodes.size());
  for (const ir::Node& node : graph.nodes)
    for (size_t place = 0; place < node.inputs.size(); ++place) {
      if (node.inputs[place] == ir::kAbsent) continue;
      Uses& use = uses[node.inputs[place]];
      const bool is_table = node.is<ir::Gather>() && graph[node.inputs[1]].is<ir::Indices>();
      const bool is_factor = node.is<ir::Experts>()
                                 ? place == ir::Experts::kGateUp || place == ir::Experts::kDown
                                 : node.is<ir::Linear>() && place == ir::Linear::kWeight;
      (is_factor ? use.multiplied : is_table ? use.looked_up : use.otherwise) = true;
      use.steers |= is_factor && node.layout.cols == 1;
      const bool steers = (node.is<ir::DeltaRule>() && place == ir::DeltaRule::kGates) ||
                          (node.is<ir::Experts>() && place == ir::Experts::kLogits);
      if (const ir::Node& input = graph[node.inputs[place]]; steers && input.is<ir::Linear>())
        uses[input.inputs[ir::Linear::kWeight]].steers = true;
    }
  return uses;
}

}  // namespace

std::vector<std::string> Quantization::options() {
  std::vector<std::string> all = {"auto"};
  for (const Choice& choice : kChoices) all.emplace_back(choice.option);
  for (const std::string& name : scheme_names())
    if (std::ranges::count(all, name) == 0) all.push_back(name);
  return all;
}

Quantization::Quantization(const std::string& option, const WeightSource& weights, bool is_gpu)
    : weights_(&weights) {
  // Fewer bytes gain a CPU less than unpacking them costs, and a plugin's product may know only bf16.
  const WeightFormat unchanged =
      is_gpu && !plugin().changes_models ? kId<formats::Packed12> : WeightFormat::kBf16;
  layers_ = head_ = unchanged;
  if (option == "auto") return;
  const std::vector<std::string> known = options(), stored = weights.quantization();
  require(std::ranges::count(known, option) > 0, "quantization must be one of {}, not '{}'",
          fmt::join(known, ", "), option);

  const auto* choice = std::ranges::find(kChoices, option, &Choice::option);
  const bool is_format = choice != std::end(kChoices);
  if (is_format && FormatInfo::of(choice->format).words > formats::Fp8::kWords) {
    layers_ = head_ = choice->format;
  } else if (!stored.empty()) {
    require(std::ranges::count(stored, option) > 0,
            "quantization is '{}', but the checkpoint is in {} already; leave the option out", option,
            stored.front());
  } else {
    require(
        is_format && (choice->suits_a_bf16_model || weights.is_random()),
        "quantization '{}' needs a checkpoint that has been quantized so; bf16 weights can be rounded only "
        "to packed12 or fp8",
        option);
    layers_ = choice->format;
  }
}

void Quantization::keep_stored(ir::Graph& graph) const {
  if (weights_ == nullptr) return;
  const std::vector<Uses> uses = uses_in(graph);
  for (ir::Id id = 0; id < graph.size(); ++id)
    if (auto* weight = graph[id].as<ir::Weight>()) {
      const WeightFormat stored = weights_->format_of(weight->spec.parts.front().name);
      if (uses[id].allow(stored)) weight->spec.format = stored;
    }
}

void Quantization::round_the_rest(ir::Graph& graph, ir::Id head) const {
  const std::vector<Uses> uses = uses_in(graph);
  for (ir::Id id = 0; id < graph.size(); ++id) {
    auto* weight = graph[id].as<ir::Weight>();
    const WeightFormat wanted = id == head || uses[id].steers ? head_ : layers_;
    if (weight != nullptr && weight->spec.format == WeightFormat::kBf16 && uses[id].allow(wanted))
      weight->spec.format = wanted;
  }
}

WeightFormat format_to_round_to(const std::string& option) {
  const auto names = []<class... Format>(TypeList<formats::Bf16, Format...> /*all*/) {
    return std::vector<std::string>{"none", Format::kName...};
  }(formats::All{});
  const auto found = std::ranges::find(names, option);
  require(found != names.end(), "a weight's quantization must be one of {}, not '{}'", fmt::join(names, ", "),
          option);
  return static_cast<WeightFormat>(found - names.begin());
}

void check_readers_of_formats(const ir::Graph& graph) {
  std::vector<Uses> uses = uses_in(graph);
  for (const ir::Output& output : graph.outputs) uses[output.value].otherwise = true;
  for (ir::Id id = 0; id < graph.size(); ++id)
    require(graph[id].format() == WeightFormat::kBf16 || !uses[id].otherwise,
            "'{}' is in {}, so it can only be a weight of linear or experts{}", graph[id].name,
            FormatInfo::of(graph[id].format()).name,
            FormatInfo::of(graph[id].format()).group_cols > 0
                ? ""
                : ", or gather's table for indices that are an input");
}

}  // namespace vdcores
