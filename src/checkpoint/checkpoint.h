#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "ops/formats/storage.h"

namespace vdcores {

class SafetensorsFile;
struct StoredTensor;

inline constexpr std::string_view kHeadWeight = "lm_head.weight";

/// Whether a tensor has no part in what a text model computes from bf16 activations.
bool is_ignorable(std::string_view name);
/// Whether it has none in drafting tokens either.
inline bool is_never_read(std::string_view name) { return is_ignorable(name) && !name.starts_with("mtp."); }

/// A model's tensors by their Hugging Face names. A vector is one row. Any thread may call any member.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  virtual bool contains(std::string_view name) const = 0;

  /// Throws `InputError` unless the tensor is there, has this shape and can be read as bf16.
  virtual void check(std::string_view name, int64_t rows, int64_t cols) const = 0;

  /// Checks the tensor, and writes `count * cols` values, row after row, from `first_row` on.
  virtual void read_rows(std::string_view name, int64_t rows, int64_t cols, int64_t first_row, int64_t count,
                         bf16* out) const = 0;
  /// Whether its file has a column for each row, so that reading a few takes as many calls as reading many.
  virtual bool is_transposed(std::string_view /*name*/) const { return false; }

  /// The values of `--quantization` that name how these weights are stored; none if they are not quantized.
  virtual std::vector<std::string> quantization() const { return {}; }
  /// The format that holds a tensor's stored values exactly. `read_rows` rounds them to bf16.
  virtual WeightFormat format_of(std::string_view /*name*/) const { return WeightFormat::kBf16; }
  /// As `read_rows`, for a tensor that is in `format`.
  virtual void read_codes(std::string_view name, WeightFormat format, int64_t rows, int64_t cols,
                          int64_t first_row, int64_t count, QuantizedRows& out) const;
  /// Random weights are in any format of four bits that is asked for.
  virtual bool is_random() const { return false; }

  /// Throws `InputError` if there is a tensor that matters and is not in `used`: the files were then made
  /// for another model than the one that was built from them.
  virtual void refuse_leftovers(const std::set<std::string>& /*used*/) const {}

  /// What the user should be told about these weights.
  virtual std::vector<std::string> notices() const { return {}; }
};

/// The safetensors files of a Hugging Face folder. They stay open, and must not be written to.
class Checkpoint final : public WeightSource {
 public:
  /// Opens `STEM.safetensors`, or else the shards that `STEM.safetensors.index.json` names.
  /// The stem of a PEFT adapter is "adapter_model".
  explicit Checkpoint(const std::filesystem::path& folder, const std::string& stem = "model");
  ~Checkpoint() override;

  bool contains(std::string_view name) const override;
  void check(std::string_view name, int64_t rows, int64_t cols) const override;
  void read_rows(std::string_view name, int64_t rows, int64_t cols, int64_t first_row, int64_t count,
                 bf16* out) const override;
  void refuse_leftovers(const std::set<std::string>& used) const override;
  std::vector<std::string> notices() const override { return conversion_notices({}); }

  void forget(const std::string& name) { file_by_tensor_.erase(name); }
  /// The names of all tensors, sorted.
  std::vector<std::string> names() const;
  /// Throws `InputError` if there is no such tensor.
  const SafetensorsFile& file_of(std::string_view name) const;
  const StoredTensor& tensor(std::string_view name) const;
  /// As `check`, for any number of extents.
  void check_shape(std::string_view name, const std::vector<int64_t>& expected) const;
  const std::filesystem::path& path() const { return path_; }
  /// Says which types are rounded to bf16, if all tensors but the `exact` ones are.
  std::vector<std::string> conversion_notices(const std::set<std::string>& exact) const;

 private:
  void open_shards();

  std::filesystem::path path_;  // the one file, or the index
  std::map<std::string, std::unique_ptr<SafetensorsFile>> files_;
  std::map<std::string, const SafetensorsFile*, std::less<>> file_by_tensor_;
};

/// Every tensor that is asked for, at a scale that keeps a deep model's activations ordinary.
/// A value depends only on the seed, the tensor's name and shape, and its place.
class RandomWeights final : public WeightSource {
 public:
  /// For a model with experts, `experts` is the format that their matrices pass for being stored in: bf16, or
  /// one of four bits. Its routers then choose about uniformly.
  explicit RandomWeights(uint64_t seed = 0, std::optional<WeightFormat> experts = {})
      : seed_(seed), experts_(experts) {}

  bool contains(std::string_view /*name*/) const override { return true; }
  void check(std::string_view /*name*/, int64_t /*rows*/, int64_t /*cols*/) const override {}
  void read_rows(std::string_view name, int64_t rows, int64_t cols, int64_t first_row, int64_t count,
                 bf16* out) const override;
  void read_codes(std::string_view name, WeightFormat format, int64_t rows, int64_t cols, int64_t first_row,
                  int64_t count, QuantizedRows& out) const override;
  bool is_random() const override { return true; }
  std::vector<std::string> quantization() const override;
  WeightFormat format_of(std::string_view name) const override;

 private:
  uint64_t key_of(std::string_view name) const;

  uint64_t seed_;
  std::optional<WeightFormat> experts_;
};

struct ModelSource {
  ModelConfig config;
  std::shared_ptr<WeightSource> weights;
};

/// Opens a Hugging Face folder, or else one of `shape_names()` with random weights.
ModelSource open_model(const std::string& folder_or_shape);
/// The same for those who read no values. A folder's weights may be absent, or partly downloaded.
ModelSource open_structure(const std::string& folder_or_shape);

}  // namespace vdcores
