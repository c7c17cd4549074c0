#include "random_adapters.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "base/require.h"
#include "checkpoint/checkpoint.h"

namespace vdcores::bench {
namespace {

namespace fs = std::filesystem;

struct Projection {
  const char* block;
  const char* name;
  int outputs;
  int inputs;
};

std::vector<Projection> projections_of(const ModelConfig& c) {
  const int q_width = c.heads * c.head_dim;
  const int kv_width = c.kv_heads * c.head_dim;
  return {{"self_attn", "q_proj", q_width, c.hidden},  {"self_attn", "k_proj", kv_width, c.hidden},
          {"self_attn", "v_proj", kv_width, c.hidden}, {"self_attn", "o_proj", c.hidden, q_width},
          {"mlp", "gate_proj", c.inner, c.hidden},     {"mlp", "up_proj", c.inner, c.hidden},
          {"mlp", "down_proj", c.hidden, c.inner}};
}

fs::path make_temporary_directory() {
  while (true) {
    fs::path path = fs::temp_directory_path() / fmt::format("vdcores-bench-{:08x}", std::random_device{}());
    if (fs::create_directory(path)) return path;
  }
}

void write_file(const fs::path& path, std::initializer_list<std::string_view> parts) {
  std::ofstream file(path, std::ios::binary);
  for (const std::string_view part : parts) file << part;
  require(file.flush().good(), "cannot write {}", path.string());
}

template <class T>
std::string_view bytes_of(const T* values, size_t count) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

int64_t write_weights(const fs::path& path, const ModelConfig& config, int seed, int rank) {
  const RandomWeights random(seed);
  nlohmann::json tensors;
  std::vector<bf16> values;
  const auto add = [&](const std::string& name, int64_t rows, int64_t cols) {
    const size_t first = values.size();
    values.resize(first + rows * cols);
    random.read_rows(name, rows, cols, 0, rows, &values[first]);
    tensors[name] = {{"dtype", "BF16"},
                     {"shape", {rows, cols}},
                     {"data_offsets", {first * sizeof(bf16), values.size() * sizeof(bf16)}}};
  };
  for (int layer = 0; layer < config.layers; ++layer) {
    for (const Projection& p : projections_of(config)) {
      const std::string module =
          fmt::format("base_model.model.model.layers.{}.{}.{}", layer, p.block, p.name);
      add(module + ".lora_A.weight", rank, p.inputs);
      add(module + ".lora_B.weight", p.outputs, rank);
    }
  }
  std::string header = tensors.dump();
  header.resize(round_up<size_t>(header.size(), 8), ' ');
  const uint64_t header_bytes = header.size();
  write_file(path, {bytes_of(&header_bytes, 1), header, bytes_of(values.data(), values.size())});
  return static_cast<int64_t>(values.size() * sizeof(bf16));
}

}  // namespace

RandomAdapters::~RandomAdapters() {
  std::error_code ignored;
  if (!root_.empty()) fs::remove_all(root_, ignored);
}

RandomAdapters::Adapter RandomAdapters::write(const ModelConfig& config, int index, int rank) {
  if (root_.empty()) root_ = make_temporary_directory();
  const fs::path folder = root_ / std::to_string(index);
  fs::create_directory(folder);
  nlohmann::json peft = {
      {"peft_type", "LORA"}, {"task_type", "CAUSAL_LM"}, {"r", rank}, {"lora_alpha", rank}};
  for (const Projection& projection : projections_of(config))
    peft["target_modules"].push_back(projection.name);
  write_file(folder / "adapter_config.json", {peft.dump()});
  return {folder, write_weights(folder / "adapter_model.safetensors", config, index, rank)};
}

}  // namespace vdcores::bench
