#include "checkpoint/checkpoint.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/require.h"
#include "checkpoint/json_value.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/text_names.h"

namespace vdcores {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse_folder_without_weights(const fs::path& folder, const std::string& expected) {
  std::set<fs::path> files;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) files.insert(entry.path().filename());
  const auto find = [&](std::initializer_list<std::string_view> extensions) {
    return std::ranges::find_if(files, [&](const fs::path& file) {
      return std::ranges::count(extensions, file.extension().string()) != 0;
    });
  };

  if (const auto shard = find({".safetensors"}); shard != files.end()) {
    refuse("{}: has {}, but neither {} nor the index {}.index.json", folder.string(),
           printable(shard->string()), expected, expected);
  }
  if (const auto other = find({".bin", ".gguf", ".pt", ".pth"}); other != files.end()) {
    refuse("{}: has {}, but only safetensors weights can be read; get or convert to {}", folder.string(),
           printable(other->string()), expected);
  }
  refuse("{}: has no weights; {} is missing", folder.string(), expected);
}

}  // namespace

bool is_ignorable(std::string_view name) {
  // Buffers that older versions of transformers stored, and scales for quantized activations and KV.
  constexpr std::string_view kLastParts[] = {"inv_freq",
                                             "cos_cached",
                                             "sin_cached",
                                             "position_ids",
                                             "input_scale",
                                             "output_scale",
                                             "input_global_scale",
                                             "input_zero_point",
                                             "activation_scale",
                                             "q_scale",
                                             "k_scale",
                                             "v_scale",
                                             "kv_scale",
                                             "prob_scale"};
  // Other senses than text, and the layers that draft tokens.
  constexpr std::string_view kModules[] = {
      "visual",       "vision_tower", "vision_model",    "vision_encoder", "multi_modal_projector",
      "mm_projector", "embed_vision", "vision_embedder", "audio_tower",    "embed_audio",
      "mtp"};
  if (name.starts_with("model.")) name.remove_prefix(name.find('.') + 1);
  return std::ranges::count(kLastParts, name.substr(name.rfind('.') + 1)) > 0 ||
         std::ranges::count(kModules, name.substr(0, name.find('.'))) > 0;
}

void WeightSource::read_codes(std::string_view name, WeightFormat format, int64_t /*rows*/, int64_t /*cols*/,
                              int64_t /*first_row*/, int64_t /*count*/, QuantizedRows& /*out*/) const {
  refuse("tensor {} is not in {}", printable(name), FormatInfo::of(format).name);
}

Checkpoint::Checkpoint(const fs::path& folder, const std::string& stem) {
  const std::string single = stem + ".safetensors";
  if (path_ = folder / single; is_listed(path_)) {
    const auto& file = files_[single] = std::make_unique<SafetensorsFile>(path_);
    for (const auto& [name, tensor] : file->tensors()) file_by_tensor_[name] = file.get();
  } else if (path_ += ".index.json"; is_listed(path_)) {
    open_shards();
  } else {
    refuse_folder_without_weights(folder, single);
  }
}

Checkpoint::~Checkpoint() = default;

void Checkpoint::open_shards() {
  for (const auto& [stored_name, entry] : JsonValue::read(path_)["weight_map"].members()) {
    const std::string tensor = text_name(stored_name), shard = entry.string();
    auto& file = files_[shard];
    if (!file) {
      if (!is_plain_file_name(shard)) entry.reject("a shard must be a file beside the index");
      if (!is_listed(path_.parent_path() / shard)) entry.reject("that shard is missing");
      file = std::make_unique<SafetensorsFile>(path_.parent_path() / shard);
    }
    if (!file->tensors().contains(tensor)) entry.reject("that shard has no such tensor");
    file_by_tensor_[tensor] = file.get();
  }
  // transformers takes every tensor of the shards, listed or not, and of two with one name the later.
  for (const auto& [shard, file] : files_)
    for (const auto& [tensor, stored] : file->tensors()) {
      const SafetensorsFile& chosen = *file_by_tensor_.try_emplace(tensor, file.get()).first->second;
      if (chosen.path() < file->path())
        refuse("{}: tensor {} is in both {} and {}", path_.string(), printable(tensor),
               chosen.path().filename().string(), shard);
    }
}

const SafetensorsFile& Checkpoint::file_of(std::string_view name) const {
  const auto found = file_by_tensor_.find(name);
  if (found == file_by_tensor_.end()) refuse("{}: has no tensor {}", path_.string(), printable(name));
  return *found->second;
}

bool Checkpoint::contains(std::string_view name) const { return file_by_tensor_.contains(name); }

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> names;
  names.reserve(file_by_tensor_.size());
  for (const auto& [name, file] : file_by_tensor_) names.push_back(name);
  return names;
}

const StoredTensor& Checkpoint::tensor(std::string_view name) const {
  return file_of(name).tensors().find(name)->second;
}

void Checkpoint::check_shape(std::string_view name, const std::vector<int64_t>& expected) const {
  const StoredTensor& stored = tensor(name);
  if (!stored.converts_to_bf16()) {
    refuse("{}: tensor {} has type {}, but only BF16, F16 and F32 can be read", file_of(name).path().string(),
           printable(name), printable(stored.dtype));
  }
  // A convolution's weight has an extent of 1 between its two, and a lone number may have none.
  std::vector<int64_t> shape = stored.shape.empty() ? std::vector<int64_t>{1} : stored.shape;
  if (shape.size() == 3 && shape[1] == 1) shape.erase(shape.begin() + 1);
  if (shape != expected) {
    refuse("{}: tensor {} has shape {}, but the model needs {}", file_of(name).path().string(),
           printable(name), stored.shape, expected);
  }
}

void Checkpoint::check(std::string_view name, int64_t rows, int64_t cols) const {
  check_shape(name, rows == 1 && tensor(name).shape.size() < 2 ? std::vector{cols} : std::vector{rows, cols});
}

void Checkpoint::read_rows(std::string_view name, int64_t rows, int64_t cols, int64_t first_row,
                           int64_t count, bf16* out) const {
  check(name, rows, cols);
  const SafetensorsFile& file = file_of(name);
  file.read(file.tensors().find(name)->second, first_row * cols, count * cols, out);
}

void Checkpoint::refuse_leftovers(const std::set<std::string>& used) const {
  std::vector<std::string> left = names();
  // A head that is not used has been found equal to the embeddings.
  std::erase_if(left, [&](const auto& name) {
    return used.contains(name) || name == kHeadWeight || is_ignorable(name);
  });
  if (left.empty()) return;
  refuse("{}: has tensor {}{}, which the model that config.json describes does not use", path_.string(),
         printable(left.front()), left.size() > 1 ? fmt::format(" and {} more", left.size() - 1) : "");
}

std::vector<std::string> Checkpoint::conversion_notices(const std::set<std::string>& exact) const {
  std::set<std::string_view> converted;
  for (const auto& [name, file] : file_by_tensor_) {
    const StoredTensor& tensor = file->tensors().at(name);
    if (!is_ignorable(name) && !exact.contains(name) && tensor.converts_to_bf16() && tensor.dtype != "BF16")
      converted.insert(tensor.dtype);
  }
  if (converted.empty()) return {};
  return {fmt::format("{}: converting {} weights to BF16", path_.parent_path().string(),
                      fmt::join(converted, " and "))};
}

}  // namespace vdcores
