#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numbers>

#include "checkpoint/checkpoint.h"
#include "checkpoint/stacked_experts.h"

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
//
// Biases, and attention that averages at random, make all tokens alike within a few layers. Routers would
// then choose a quarter of their experts, so in a model that has any, both are faint.
Spread spread_of(std::string_view name, int64_t cols, bool has_experts) {
  const bool ends_mixer = name.ends_with("o_proj.weight") || name.ends_with("out_proj.weight");
  const float weight = has_experts && (ends_mixer || name.ends_with("bias")) ? 1.F / 16 : 1;
  if (name.ends_with("bias")) return {0, 0.1F * weight};
  if (name.find("norm") != std::string_view::npos || name.ends_with("scale") || name.ends_with("scalar"))
    return {1, 0.1F};
  return {0, weight / std::sqrt(static_cast<float>(cols))};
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

#ifdef __x86_64__
// Without FMA, which would give other values.
[[gnu::target("avx2"), gnu::flatten]] void fill_row_with_avx2(uint64_t key, Spread spread, int64_t cols,
                                                              bf16* out) {
  fill_row(key, spread, cols, out);
}
#endif

auto fastest_fill_row() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return fill_row_with_avx2;
#endif
  return fill_row;
}

}  // namespace

uint64_t RandomWeights::key_of(std::string_view name) const {
  uint64_t key = seed_;
  for (const char letter : name) key = random_word(key, static_cast<unsigned char>(letter));
  return key;
}

std::vector<std::string> RandomWeights::quantization() const {
  const WeightFormat format = experts_.value_or(WeightFormat::kBf16);
  if (format == WeightFormat::kBf16) return {};
  return {FormatInfo::of(format).name};
}

WeightFormat RandomWeights::format_of(std::string_view name) const {
  return is_of_experts(name) && name.ends_with(".weight") && experts_ ? *experts_ : WeightFormat::kBf16;
}

void RandomWeights::read_codes(std::string_view name, WeightFormat format, int64_t /*rows*/, int64_t cols,
                               int64_t first_row, int64_t count, QuantizedRows& out) const {
  const FormatInfo info = FormatInfo::of(format);
  const uint64_t key = key_of(name);
  out.codes.resize(count * cols);
  for (int64_t at = 0; at < count * cols; at += sizeof(uint64_t)) {
    const uint64_t codes = random_word(key, first_row * cols + at) & 0x0F0F0F0F0F0F0F0FU;
    std::memcpy(&out.codes[at], &codes, sizeof codes);
  }
  // A power of two is a factor in every format. Zero points of 7 and 8 in turn leave the weights no mean.
  const float code_deviation = info.has_zero ? 4.6F : 2.9F;
  const float factor = std::exp2(
      std::round(std::log2(spread_of(name, cols, experts_.has_value()).deviation / code_deviation)));
  out.row_factors.assign(count, factor);
  out.factors.assign(count * info.groups_in(static_cast<int>(cols)), info.has_row_factor ? 1 : factor);
  out.zeros.resize(out.factors.size());
  for (size_t group = 0; group < out.zeros.size(); ++group) out.zeros[group] = 7 + group % 2;
}

void RandomWeights::read_rows(std::string_view name, int64_t /*rows*/, int64_t cols, int64_t first_row,
                              int64_t count, bf16* out) const {
  const uint64_t key = key_of(name);
  const Spread spread = spread_of(name, cols, experts_.has_value());
  const auto fill = fastest_fill_row();
  for (int64_t i = 0; i < count; ++i) fill(random_word(key, first_row + i), spread, cols, out + i * cols);
}

}  // namespace vdcores
