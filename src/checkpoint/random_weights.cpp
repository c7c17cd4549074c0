#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>

#include "checkpoint/checkpoint.h"

namespace vdcores {
namespace {

constexpr int kDrawsPerWord = sizeof(uint64_t) / sizeof(int16_t);
constexpr int64_t kBlock = 512;

/// The output of SplitMix64 at any index, without the ones before it.
uint64_t random_word(uint64_t key, uint64_t index) {
  uint64_t word = key + (index + 1) * 0x9E3779B97F4A7C15U;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9U;
  word = (word ^ word >> 27) * 0x94D049BB133111EBU;
  return word ^ word >> 31;
}

struct Spread {
  float mean;
  float deviation;
};

// A matrix keeps its input's scale. So does a tied embedding table, whose logits then have deviation 1.
Spread spread_of(std::string_view name, int64_t cols) {
  if (name.ends_with("bias")) return {0, 0.1F};
  if (name.find("norm") != std::string_view::npos) return {1, 0.1F};
  return {0, 1 / std::sqrt(static_cast<float>(cols))};
}

// Uniform values, in two plain loops so that the compiler vectorizes the second.
void fill_row(uint64_t key, Spread spread, int64_t cols, bf16* out) {
  const float step = spread.deviation * std::numbers::sqrt3_v<float> / 32768;
  std::array<int16_t, kBlock> draws;
  for (int64_t first = 0; first < cols; first += kBlock) {
    const int64_t count = std::min(kBlock, cols - first);
    for (int64_t i = 0; i < count; i += kDrawsPerWord) {
      const uint64_t word = random_word(key, first + i);
      std::memcpy(&draws[i], &word, sizeof word);
    }
    for (int64_t i = 0; i < count; ++i) {
      const float value = spread.mean + step * static_cast<float>(draws[i]);
      out[first + i].bits = static_cast<uint16_t>((bit_cast<uint32_t>(value) + 0x8000U) >> 16);
    }
  }
}

}  // namespace

void RandomWeights::read_rows(std::string_view name, int64_t /*rows*/, int64_t cols, int64_t first_row,
                              int64_t count, bf16* out) const {
  uint64_t key = seed_;
  for (const char letter : name) key = random_word(key, static_cast<unsigned char>(letter));
  const Spread spread = spread_of(name, cols);
  for (int64_t i = 0; i < count; ++i) fill_row(random_word(key, first_row + i), spread, cols, out + i * cols);
}

}  // namespace vdcores
