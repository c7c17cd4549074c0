// The ways in which quantized checkpoints are published. A configuration says which may occur in its files,
// and each module's own tensors say which of those it is in, so no pattern of module names is ever matched.
#pragma once

#include <functional>

#include "checkpoint/json_value.h"
#include "checkpoint/quantized/quantized_matrix.h"

namespace vdcores {

/// A tensor that may hold a weight's codes, and those that stand beside it.
class Siblings {
 public:
  Siblings(const Checkpoint& files, std::string tensor) : files_(files), tensor_(std::move(tensor)) {}

  /// Whether the tensor's name has this ending. If so, the other endings are meant in its place.
  bool ends_in(std::string_view ending);
  /// The name of the weight, as it was before it was quantized.
  std::string weight() const { return stem_.ends_with('.') ? stem_ + "weight" : stem_; }

  /// Empty if there is no such tensor.
  std::string dtype(const std::string& ending) const;
  const std::vector<int64_t>& shape(const std::string& ending) const {
    return files_.tensor(stem_ + ending).shape;
  }
  bool has(const std::string& ending) const { return files_.contains(stem_ + ending); }
  StoredTable take(const std::string& ending, DTypes dtypes, Arrangement arrangement = {});
  StoredTable take_scales(const std::string& ending, Arrangement arrangement = {});
  float take_number(const std::string& ending);
  /// For a tensor that adds nothing to the others. It need not be there.
  void pass_over(const std::string& ending) { taken_.push_back(stem_ + ending); }

  const std::vector<std::string>& taken() const { return taken_; }

 private:
  const Checkpoint& files_;
  std::string tensor_, stem_;
  std::vector<std::string> taken_;
};

struct Scheme {
  /// The values of `--quantization` that mean it, its own name first.
  std::vector<std::string> names;
  /// That of the layers, as far as the configuration tells.
  WeightFormat usual_format = WeightFormat::kBf16;
  /// Gives nothing for a tensor that holds no codes.
  std::function<std::optional<QuantizedMatrix>(Siblings&)> find;
};

/// Nothing for a folder that is not quantized. Throws `InputError` for a scheme that cannot be read.
std::optional<Scheme> read_scheme(const std::filesystem::path& folder);
/// Those of all schemes.
std::vector<std::string> scheme_names();

/// Each takes a `quantization_config`, and leaves the names to `read_scheme`.
namespace schemes {

Scheme awq(const JsonValue& config);
Scheme compressed_tensors(const JsonValue& config);
Scheme fp8(const JsonValue& config);
Scheme gptq(const JsonValue& config);
Scheme modelopt(const JsonValue& config);
Scheme mxfp4(const JsonValue& config);

/// An e4m3 `weight` with scales for the tensor, for each row, or for one of these blocks.
std::optional<QuantizedMatrix> find_fp8(Siblings& module, std::vector<Block> blocks);

/// The format for `block`. If there is none, `stated` is blamed.
WeightFormat checked_format(Code code, Block block, const JsonValue& stated);
/// Of a `group_size`, where -1 means whole rows.
Block int4_group(const JsonValue& stated);
/// Of a list of rows and columns.
Block fp8_block(const JsonValue& stated);
/// The text in lower case, which must be one of `choices`. The first is the default.
std::string one_of(const JsonValue& stated, const std::vector<std::string>& choices);
void require_four_bits(const JsonValue& stated);

}  // namespace schemes
}  // namespace vdcores
