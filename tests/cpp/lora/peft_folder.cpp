#include "lora/peft_folder.h"

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <random>
#include <tuple>
#include <utility>

#include "base/require.h"

namespace vdcores::testing {
namespace {

using Matrix = PeftFolder::Matrix;

std::string tensor_name(const std::string& module, char factor) {
  return fmt::format("base_model.model.{}.lora_{}.weight", module, factor);
}

Matrix random_matrix(int rows, int cols, float gain, std::mt19937& random) {
  std::normal_distribution<float> normal(0, gain / std::sqrt(static_cast<float>(cols)));
  Matrix matrix{rows, cols, std::vector<bf16>(size_t{1} * rows * cols)};
  for (bf16& value : matrix.values) value = bf16(normal(random));
  return matrix;
}

class MergedWeights final : public WeightSource {
 public:
  explicit MergedWeights(std::shared_ptr<WeightSource> base) : base_(std::move(base)) {}

  void merge(const std::string& name, const Matrix& a, const Matrix& b, float scale) {
    std::vector<bf16>& weight = merged_[name] = std::vector<bf16>(size_t{1} * b.rows * a.cols);
    base_->read_rows(name, b.rows, a.cols, 0, b.rows, weight.data());
    for (int row = 0; row < b.rows; ++row)
      for (int col = 0; col < a.cols; ++col) {
        float sum = 0;
        for (int rank = 0; rank < a.rows; ++rank)
          sum += b.values[row * b.cols + rank] * a.values[rank * a.cols + col];
        weight[row * a.cols + col] = bf16(weight[row * a.cols + col] + scale * sum);
      }
  }

  bool contains(std::string_view name) const override { return base_->contains(name); }
  void check(std::string_view name, int64_t rows, int64_t cols) const override {
    base_->check(name, rows, cols);
  }
  void read_rows(std::string_view name, int64_t rows, int64_t cols, int64_t first_row, int64_t count,
                 bf16* out) const override {
    const auto found = merged_.find(name);
    if (found == merged_.end()) return base_->read_rows(name, rows, cols, first_row, count, out);
    std::copy_n(&found->second[first_row * cols], count * cols, out);
  }

 private:
  std::shared_ptr<WeightSource> base_;
  std::map<std::string, std::vector<bf16>, std::less<>> merged_;
};

}  // namespace

PeftFolder::PeftFolder(const ModelConfig& config, const std::string& settings,
                       const std::function<Module(const std::string&)>& module_of) {
  std::string name = std::filesystem::temp_directory_path() / "vdcores-XXXXXX";
  require(mkdtemp(name.data()) != nullptr, "cannot make a temporary folder");
  folder_ = name;

  const int q = config.heads * config.head_dim, kv = config.kv_heads * config.head_dim,
            hidden = config.hidden;
  const std::tuple<const char*, int, int> shapes[] = {
      {"self_attn.q_proj", q, hidden},         {"self_attn.k_proj", kv, hidden},
      {"self_attn.v_proj", kv, hidden},        {"self_attn.o_proj", hidden, q},
      {"mlp.gate_proj", config.inner, hidden}, {"mlp.up_proj", config.inner, hidden},
      {"mlp.down_proj", hidden, config.inner}};
  static unsigned seed = 0;  // no two adapters are alike
  std::mt19937 random(++seed);
  for (int layer = 0; layer < config.layers; ++layer)
    for (const auto& [projection, outputs, inputs] : shapes) {
      const std::string module = fmt::format("model.layers.{}.{}", layer, projection);
      const auto [rank, scale] = module_of(module);
      if (rank == 0) continue;
      tensors_[tensor_name(module, 'A')] = random_matrix(rank, inputs, 1, random);
      tensors_[tensor_name(module, 'B')] = random_matrix(outputs, rank, 0.6F / scale, random);
      scales_[module] = scale;
    }
  write_config(settings);
  write_tensors();
}

PeftFolder::PeftFolder(const ModelConfig& config, int rank)
    : PeftFolder(config, fmt::format(R"("r": {}, "lora_alpha": {})", rank, 3 * rank),
                 [rank](const std::string&) { return Module{rank, 3}; }) {}

PeftFolder::~PeftFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

void PeftFolder::write_config(const std::string& settings) const {
  std::ofstream(folder_ / "adapter_config.json")
      << R"({"peft_type": "LORA", "target_modules": "all-linear", )" << settings << "}";
}

void PeftFolder::write_tensors() const {
  std::string entries, data;
  for (const auto& [name, matrix] : tensors_) {
    const size_t begin = data.size();
    data.append(reinterpret_cast<const char*>(matrix.values.data()), matrix.values.size() * sizeof(bf16));
    entries += fmt::format(R"({}"{}": {{"dtype": "BF16", "shape": [{}, {}], "data_offsets": [{}, {}]}})",
                           entries.empty() ? "" : ", ", name, matrix.rows, matrix.cols, begin, data.size());
  }
  const std::string header = "{" + entries + "}";
  const uint64_t size = header.size();
  std::ofstream(folder_ / "adapter_model.safetensors", std::ios::binary)
      << std::string_view(reinterpret_cast<const char*>(&size), sizeof size) << header << data;
}

ModelSource PeftFolder::merged_into(const ModelSource& base) const {
  auto weights = std::make_shared<MergedWeights>(base.weights);
  for (const auto& [module, scale] : scales_)
    weights->merge(module + ".weight", tensors_.at(tensor_name(module, 'A')),
                   tensors_.at(tensor_name(module, 'B')), scale);
  return {base.config, weights};
}

}  // namespace vdcores::testing
