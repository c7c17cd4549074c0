#pragma once

#include "checkpoint/quantized/scheme.h"

namespace vdcores {

/// Shows a quantized checkpoint's weights under the names that they had before.
class QuantizedCheckpoint final : public WeightSource {
 public:
  /// Throws `InputError` if a module's tensors do not suit the scheme or each other.
  QuantizedCheckpoint(std::shared_ptr<const Checkpoint> files, const Scheme& scheme);

  bool contains(std::string_view name) const override;
  void check(std::string_view name, int64_t rows, int64_t cols) const override;
  void read_rows(std::string_view name, int64_t rows, int64_t cols, int64_t first_row, int64_t count,
                 bf16* out) const override;
  std::vector<std::string> quantization() const override { return names_; }
  WeightFormat format_of(std::string_view name) const override;
  void read_codes(std::string_view name, WeightFormat format, int64_t rows, int64_t cols, int64_t first_row,
                  int64_t count, QuantizedRows& out) const override;
  void refuse_leftovers(const std::set<std::string>& used) const override;
  std::vector<std::string> notices() const override;

 private:
  struct Weight {
    QuantizedMatrix matrix;
    std::vector<std::string> tensors;
  };

  /// Null for a weight that is not quantized.
  const QuantizedMatrix* find(std::string_view name) const;

  std::shared_ptr<const Checkpoint> files_;
  std::map<std::string, Weight, std::less<>> weights_;
  std::vector<std::string> names_;
};

/// Stands in for a quantized checkpoint whose weights are not there. It has formats, and no values.
std::shared_ptr<WeightSource> presumed_weights(const Scheme& scheme);

}  // namespace vdcores
