// Rounds bf16 weights into a format that has a factor for each row. These are jobs for `Backend::for_each`,
// and an item is one row of one block.
#pragma once

#include "ops/formats/fp8.h"
#include "ops/formats/packed12.h"

namespace vdcores::formats {

/// Some whole tiles on their way.
struct RoundingBuffers {
  static constexpr auto kHeader = "ops/formats/rounding.h";

  const std::byte* plain;  // as bf16
  std::byte* packed;
  uint32_t* peaks;  // for each item, the bits of its largest magnitude
  /// For each item, its squared error as a share of what bf16 itself costs a typical weight beside it. A few
  /// outliers do not raise that bar.
  float* losses;
  int cols;

  VD_SHARED int blocks() const { return ceil_div(cols, kBlockCols); }

  /// Items go down a tile's rows, then across its blocks.
  struct Item {
    int tile, block, row;
  };
  VD_SHARED Item item(int index) const {
    return {index / kWeightGroup / blocks(), index / kWeightGroup % blocks(), index % kWeightGroup};
  }

  struct alignas(16) Unit {
    uint32_t pairs[4];
  };
  VD_SHARED Unit unit(Item at, int index) const {
    const int64_t units = cols / 8, mine = at.block * (kBlockCols / 8) + index;
    if (mine >= units) return {};
    return reinterpret_cast<const Unit*>(plain)[(at.tile * units + mine) * kWeightGroup + at.row];
  }
};

struct FindPeaks : RoundingBuffers {
  VD_SHARED void operator()(int index) const {
    uint32_t peak = 0;
    for (int i = 0; i < kBlockCols / 8; ++i)
      for (const Unit four = unit(item(index), i); const uint32_t pair : four.pairs)
        peak = greater(peak, greater(pair & 0x7FFFU, pair >> 16 & 0x7FFFU));
    peaks[index] = peak;
  }
};

/// Turns a row's weights into patterns, given the bits of its largest magnitude.
template <class Format>
class Rounder;

// In integers, since a GPU's floats would flush subnormals.
template <>
class Rounder<Packed12> {
 public:
  VD_SHARED explicit Rounder(uint32_t peak)
      : is_finite_(peak < 0x7F80), shift_(greater(static_cast<int>(peak >> 7), 15) - 15) {}

  VD_SHARED float factor() const { return bit_cast<float>((shift_ - Packed12::kShift + 127) << 23); }

  VD_SHARED uint32_t operator()(uint32_t bits) {
    const int magnitude = static_cast<int>(bits & 0x7FFFU), exponent = greater(magnitude >> 7, 1);
    if (magnitude == 0) return bits;
    exponents_ += exponent, ++count_;
    if (exponent > shift_) return bits - (shift_ << 7);
    const int significand = magnitude - ((exponent - 1) << 7), dropped = shift_ + 1 - exponent;
    if (dropped > 16) return squares_ += 0x1p-16F, bits & 0x8000U;  // more than its error can be
    const int kept = (significand + (1 << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
    const float error =
        static_cast<float>(significand - (kept << dropped)) / static_cast<float>(1 << dropped);
    squares_ += error * error;
    return (bits & 0x8000U) | kept;
  }

  VD_SHARED float loss() const {
    if (!is_finite_) return INFINITY;
    if (squares_ == 0) return 0;
    // Both are in the steps of a subnormal pattern.
    const float typical_step =
        exp2f(static_cast<float>(exponents_) / static_cast<float>(count_) - static_cast<float>(shift_ + 1));
    return squares_ / (static_cast<float>(count_) * typical_step * typical_step / 12);
  }

 private:
  bool is_finite_;
  int shift_;  // of the exponents
  int exponents_ = 0, count_ = 0;
  float squares_ = 0;
};

template <>
class Rounder<Fp8> {
 public:
  VD_SHARED explicit Rounder(uint32_t peak) : factor_(bit_cast<float>(peak << 16) / Fp8::kLargest) {}

  VD_SHARED float factor() const { return factor_; }

  VD_SHARED uint32_t operator()(uint32_t bits) const {
    return factor_ > 0 ? Fp8::nearest(bit_cast<float>(bits << 16) / factor_) : 0;
  }

  /// Whoever asks for this format accepts its error.
  VD_SHARED static float loss() { return 0; }

 private:
  float factor_;
};

/// After `FindPeaks`.
template <class Format>
struct RoundBlocks : RoundingBuffers {
  VD_SHARED void operator()(int index) const {
    const Item at = item(index);
    uint32_t peak = 0;
    for (int block = 0; block < blocks(); ++block)
      peak = greater(peak, peaks[(at.tile * blocks() + block) * kWeightGroup + at.row]);
    Rounder<Format> round(peak);

    constexpr int kBlockUnits = Tiling<Format>::kBlockUnits;
    const int64_t tile_units = blocks() * kBlockUnits + 1;
    Unit* row = reinterpret_cast<Unit*>(packed) + (at.tile * tile_units * kWeightGroup + at.row);
    for (int quad = 0; quad < kBlockCols / kQuadCols; ++quad) {
      const Unit from[4] = {unit(at, 4 * quad), unit(at, 4 * quad + 1), unit(at, 4 * quad + 2),
                            unit(at, 4 * quad + 3)};
      Unit to[Format::kWords];
      VD_UNROLL
      for (int lane = 0; lane < 4; ++lane) {
        uint32_t pairs[4], words[Format::kWords];
        VD_UNROLL
        for (int i = 0; i < 4; ++i)
          pairs[i] = round(from[i].pairs[lane] & 0xFFFFU) | round(from[i].pairs[lane] >> 16) << 16;
        Format::pack(pairs, words);
        VD_UNROLL
        for (int word = 0; word < Format::kWords; ++word) to[word].pairs[lane] = words[word];
      }
      VD_UNROLL
      for (int word = 0; word < Format::kWords; ++word)
        row[(at.block * kBlockUnits + quad * Format::kWords + word) * kWeightGroup] = to[word];
    }
    if (at.block == 0) row[(tile_units - 1) * kWeightGroup] = {bit_cast<uint32_t>(round.factor())};
    losses[index] = round.loss();
  }
};

}  // namespace vdcores::formats
