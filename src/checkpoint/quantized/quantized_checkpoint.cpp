#include "checkpoint/quantized/quantized_checkpoint.h"

#include <algorithm>

#include "base/require.h"
#include "checkpoint/stacked_experts.h"

namespace vdcores {
namespace {

/// "int4" also names "int4_by_32", and "fp8" names "fp8_blocks".
void add_name_of(WeightFormat format, std::vector<std::string>& names) {
  const std::string_view full = FormatInfo::of(format).name, name = full.substr(0, full.find('_'));
  if (std::ranges::count(names, name) == 0) names.emplace_back(name);
}

bool is_all_zero(const Checkpoint& files, const std::string& tensor) {
  const StoredTable table(files, tensor, {"BF16", "F16", "F32"});
  return std::ranges::all_of(table.read_numbers(0, table.rows()), [](float value) { return value == 0; });
}

class PresumedWeights final : public WeightSource {
 public:
  explicit PresumedWeights(const Scheme& scheme) : names_(scheme.names), format_(scheme.usual_format) {
    add_name_of(format_, names_);
  }

  bool contains(std::string_view /*name*/) const override { return true; }
  void check(std::string_view /*name*/, int64_t /*rows*/, int64_t /*cols*/) const override {}
  void read_rows(std::string_view name, int64_t /*rows*/, int64_t /*cols*/, int64_t /*first_row*/,
                 int64_t /*count*/, bf16* /*out*/) const override {
    refuse("tensor {} has not been downloaded", printable(name));
  }
  std::vector<std::string> quantization() const override { return names_; }
  WeightFormat format_of(std::string_view name) const override {
    // Routers are published in bf16, and so is all of gpt-oss but its experts.
    const bool is_plain = name.find("layers.") == std::string_view::npos || name.ends_with(".gate.weight") ||
                          (names_.front() == "mxfp4" && !is_of_experts(name));
    return is_plain ? WeightFormat::kBf16 : format_;
  }

 private:
  std::vector<std::string> names_;
  WeightFormat format_;
};

}  // namespace

QuantizedCheckpoint::QuantizedCheckpoint(std::shared_ptr<const Checkpoint> files, const Scheme& scheme)
    : files_(std::move(files)), names_(scheme.names) {
  for (const std::string& tensor : files_->names()) {
    if (is_never_read(tensor)) continue;
    Siblings siblings(*files_, tensor);
    if (std::optional<QuantizedMatrix> matrix = scheme.find(siblings)) {
      add_name_of(matrix->format(), names_);
      weights_.try_emplace(siblings.weight(), Weight{std::move(*matrix), siblings.taken()});
    }
  }
  if (weights_.empty()) names_.clear();
}

const QuantizedMatrix* QuantizedCheckpoint::find(std::string_view name) const {
  const auto found = weights_.find(name);
  return found == weights_.end() ? nullptr : &found->second.matrix;
}

bool QuantizedCheckpoint::contains(std::string_view name) const {
  return weights_.contains(name) || files_->contains(name);
}

void QuantizedCheckpoint::check(std::string_view name, int64_t rows, int64_t cols) const {
  const QuantizedMatrix* matrix = find(name);
  matrix != nullptr ? matrix->check(rows, cols) : files_->check(name, rows, cols);
}

void QuantizedCheckpoint::read_rows(std::string_view name, int64_t rows, int64_t cols, int64_t first_row,
                                    int64_t count, bf16* out) const {
  const QuantizedMatrix* matrix = find(name);
  if (matrix == nullptr) return files_->read_rows(name, rows, cols, first_row, count, out);
  matrix->check(rows, cols);
  matrix->read_rows(first_row, count, out);
}

WeightFormat QuantizedCheckpoint::format_of(std::string_view name) const {
  const QuantizedMatrix* matrix = find(name);
  return matrix != nullptr ? matrix->format() : WeightFormat::kBf16;
}

void QuantizedCheckpoint::read_codes(std::string_view name, WeightFormat format, int64_t rows, int64_t cols,
                                     int64_t first_row, int64_t count, QuantizedRows& out) const {
  const QuantizedMatrix* matrix = find(name);
  if (matrix == nullptr || matrix->format() != format)
    return WeightSource::read_codes(name, format, rows, cols, first_row, count, out);
  matrix->check(rows, cols);
  matrix->read_codes(first_row, count, out);
}

void QuantizedCheckpoint::refuse_leftovers(const std::set<std::string>& used) const {
  std::set<std::string> tensors;
  for (const std::string& name : used)
    if (!weights_.contains(name)) tensors.insert(name);
  for (const auto& [name, weight] : weights_) {
    if (!used.contains(name) && name != kHeadWeight) continue;
    tensors.insert(weight.tensors.begin(), weight.tensors.end());
    // AutoGPTQ gives every product a bias, which is zero where the model has none.
    const std::string bias = name.substr(0, name.rfind('.')) + ".bias";
    if (files_->contains(bias) && !used.contains(bias) && is_all_zero(*files_, bias)) tensors.insert(bias);
  }
  files_->refuse_leftovers(tensors);
}

std::vector<std::string> QuantizedCheckpoint::notices() const {
  std::set<std::string> exact;
  for (const auto& [name, weight] : weights_) exact.insert(weight.tensors.begin(), weight.tensors.end());
  return files_->conversion_notices(exact);
}

std::shared_ptr<WeightSource> presumed_weights(const Scheme& scheme) {
  return std::make_shared<PresumedWeights>(scheme);
}

}  // namespace vdcores
