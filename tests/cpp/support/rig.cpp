#include "support/rig.h"

#include <cstring>
#include <random>

#include "compiler/compiler.h"

namespace vdcores::testing {

Rig::Rig(Backend& backend, const Graph& graph) : backend_(backend), program_(compile(graph)) {
  for (const Tensor& tensor : graph.externals()) {
    const External& external =
        externals_[tensor.name] = {tensor.layout, backend.allocate(tensor.layout.bytes())};
    if (tensor.storage == Storage::kArgument) arguments_.push_back(external.memory.get());
  }
  executable_ =
      backend.load(program_, [&](const Tensor& tensor) { return externals_.at(tensor.name).memory.get(); });
}

void Rig::write(const std::string& name, const std::vector<float>& values) {
  const auto& [layout, memory] = externals_.at(name);
  std::vector<std::byte> bytes(layout.bytes());
  for (int index = 0; index < layout.rows * layout.cols; ++index) {
    const bf16 rounded(values.at(index));
    std::memcpy(&bytes[layout.offset(index / layout.cols, index % layout.cols)],
                layout.dtype == DType::kBf16 ? static_cast<const void*>(&rounded) : &values[index],
                size_of(layout.dtype));
  }
  backend_.upload(memory.get(), bytes.data(), layout.bytes());
}

std::vector<float> Rig::read(const std::string& name) const {
  const auto& [layout, memory] = externals_.at(name);
  std::vector<std::byte> bytes(layout.bytes());
  backend_.download(bytes.data(), memory.get(), layout.bytes());
  std::vector<float> values(size_t{1} * layout.rows * layout.cols);
  for (int index = 0; index < std::ssize(values); ++index) {
    const std::byte* at = &bytes[layout.offset(index / layout.cols, index % layout.cols)];
    values[index] = layout.dtype == DType::kBf16 ? *reinterpret_cast<const bf16*>(at)
                                                 : *reinterpret_cast<const float*>(at);
  }
  return values;
}

void Rig::launch(std::span<const int32_t> table, Trace* trace) {
  backend_.launch(executable_, {table, arguments_, trace});
}

std::vector<float> whole_numbers(int count, uint64_t seed, int most) {
  std::mt19937_64 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(static_cast<int>(random() % (2 * most + 1)) - most);
  return values;
}

}  // namespace vdcores::testing
