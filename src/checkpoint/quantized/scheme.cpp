#include "checkpoint/quantized/scheme.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <cmath>

namespace vdcores {
namespace {

constexpr int64_t kLongestSide = 1 << 24;

struct Method {
  std::vector<std::string> names;  // `quant_method`, and then vLLM's others
  Scheme (*read)(const JsonValue&);
};

std::vector<Method> methods() {
  return {{{"awq", "awq_marlin", "auto_awq"}, schemes::awq},
          {{"compressed-tensors", "compressed_tensors"}, schemes::compressed_tensors},
          {{"fp8"}, schemes::fp8},
          {{"gptq", "gptq_marlin", "auto_gptq"}, schemes::gptq},
          {{"modelopt", "modelopt_fp4", "modelopt_mixed"}, schemes::modelopt},
          {{"mxfp4"}, schemes::mxfp4}};
}

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

std::optional<Scheme> scheme_named(const std::string& name, const JsonValue& config) {
  for (const Method& method : methods())
    if (std::ranges::count(method.names, name) > 0) {
      Scheme scheme = method.read(config);
      scheme.names = method.names;
      return scheme;
    }
  return {};
}

}  // namespace

bool Siblings::ends_in(std::string_view ending) {
  if (!tensor_.ends_with(ending)) return false;
  // A module's name keeps its dot.
  stem_ = tensor_.substr(0, tensor_.size() - ending.size() + (ending.starts_with('.') ? 1 : 0));
  return true;
}

std::string Siblings::dtype(const std::string& ending) const {
  return has(ending) ? files_.file_of(stem_ + ending).tensors().at(stem_ + ending).dtype : "";
}

StoredTable Siblings::take(const std::string& ending, DTypes dtypes, Arrangement arrangement) {
  return {files_, taken_.emplace_back(stem_ + ending), dtypes, arrangement};
}

StoredTable Siblings::take_scales(const std::string& ending, Arrangement arrangement) {
  return take(ending, {"BF16", "F16", "F32", "F8_E8M0"}, arrangement);
}

float Siblings::take_number(const std::string& ending) {
  const StoredTable table = take_scales(ending);
  if (table.rows() != 1 || table.cols() != 1) table.reject_shape("it must be one number");
  const float number = table.read_numbers(0, 1).front();
  if (!std::isnormal(number)) table.reject("is zero, or next to it");
  return number;
}

std::optional<Scheme> read_scheme(const std::filesystem::path& folder) {
  const JsonValue json = JsonValue::read(folder / "config.json");
  if (json["quantization"]) json["quantization"].reject("MLX's quantized checkpoints are not supported");
  const JsonValue config = json["quantization_config"]  ? json["quantization_config"]
                           : json["compression_config"] ? json["compression_config"]
                                                        : json["text_config"]["quantization_config"];
  const JsonValue method = config["quant_method"];
  if (!method) {
    if (config["quant_algo"]) return scheme_named("modelopt", config);
    if (const auto file = folder / "hf_quant_config.json"; is_listed(file))
      return scheme_named("modelopt", JsonValue::read(file)["quantization"]);
    if (!config) return {};
  } else if (auto scheme = scheme_named(lower_case(method.string()), config)) {
    return scheme;
  }
  std::vector<std::string> names;
  for (const Method& known : methods()) names.push_back(known.names.front());
  method.reject(fmt::format("the supported methods are {}", fmt::join(names, ", ")));
}

std::vector<std::string> scheme_names() {
  std::vector<std::string> names;
  for (const Method& method : methods()) names.insert(names.end(), method.names.begin(), method.names.end());
  return names;
}

namespace schemes {

WeightFormat checked_format(Code code, Block block, const JsonValue& stated) {
  if (const auto format = format_for(code, block)) return *format;
  stated.reject(code == Code::kE4m3   ? "FP8 weights must share a scale by a multiple of 128 columns"
                : code == Code::kInt4 ? "INT4 weights must share a scale by a multiple of 32 columns"
                                      : "FP4 weights must share a scale by 16 or 32 columns");
}

Block int4_group(const JsonValue& stated) {
  constexpr int64_t kUsualGroup = 128;
  const int64_t cols = stated ? stated.integer(-1, kLongestSide) : kUsualGroup;
  const Block block{1, cols > 0 ? cols : Block::kAll};
  checked_format(Code::kInt4, block, stated);
  return block;
}

Block fp8_block(const JsonValue& stated) {
  const std::vector<JsonValue> sides = stated.items();
  if (sides.size() != 2) stated.reject("it must have two entries");
  const Block block{sides[0].integer(1, kLongestSide), sides[1].integer(1, kLongestSide)};
  checked_format(Code::kE4m3, block, sides[1]);
  return block;
}

std::string one_of(const JsonValue& stated, const std::vector<std::string>& choices) {
  std::string text = stated ? lower_case(stated.string()) : choices.front();
  if (std::ranges::count(choices, text) == 0)
    stated.reject(fmt::format("only {} can be read", fmt::join(choices, ", ")));
  return text;
}

void require_four_bits(const JsonValue& stated) {
  if (stated && stated.number() != 4) stated.reject("integer weights are supported only in 4 bits");
}

}  // namespace schemes
}  // namespace vdcores
