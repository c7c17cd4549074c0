#include "ops/formats/round_weights.h"

#include <algorithm>

#include "base/require.h"
#include "ops/formats/formats.h"
#include "ops/formats/rounding.h"

namespace vdcores {
namespace {

/// An eighth of bf16's error, which so grows by under 1%.
constexpr float kNegligibleLoss = 1.F / 64;

int items_in(int rows, int cols) {
  return round_up(rows, kWeightGroup) * ceil_div(cols, formats::kBlockCols);
}

}  // namespace

bool can_round_to(WeightFormat format) {
  return format == formats::kId<formats::Packed12> || format == formats::kId<formats::Fp8>;
}

std::vector<JobSpec> rounding_jobs() {
  using formats::RoundBlocks;
  return {JobSpec::of<formats::FindPeaks>(), JobSpec::of<RoundBlocks<formats::Packed12>>(),
          JobSpec::of<RoundBlocks<formats::Fp8>>()};
}

int64_t rounding_scratch_bytes(int rows, int cols) {
  return items_in(rows, cols) * int64_t{sizeof(uint32_t) + sizeof(float)};
}

bool round_weights(Backend& backend, WeightFormat format, const std::byte* plain, int rows, int cols,
                   std::byte* packed, std::byte* scratch) {
  require(can_round_to(format), "weights cannot be rounded to {}", FormatInfo::of(format).name);
  const int items = items_in(rows, cols);
  std::byte* losses_there = scratch + items * sizeof(uint32_t);
  const formats::RoundingBuffers buffers{plain, packed, reinterpret_cast<uint32_t*>(scratch),
                                         reinterpret_cast<float*>(losses_there), cols};
  backend.for_each(formats::FindPeaks{buffers}, items);
  if (format == formats::kId<formats::Fp8>) {
    backend.for_each(formats::RoundBlocks<formats::Fp8>{buffers}, items);
    constexpr uint32_t kInfinity = 0x7F80;  // no scale holds a row that is not finite
    std::vector<uint32_t> peaks(items);
    backend.download(peaks.data(), scratch, items * int64_t{sizeof(uint32_t)});
    return std::ranges::max(peaks) < kInfinity;
  }
  backend.for_each(formats::RoundBlocks<formats::Packed12>{buffers}, items);

  std::vector<float> losses(items), by_row(round_up(rows, kWeightGroup));
  backend.download(losses.data(), losses_there, items * int64_t{sizeof(float)});
  for (int index = 0; index < items; ++index) {
    const auto [tile, block, row] = buffers.item(index);
    by_row[tile * kWeightGroup + row] += losses[index];
  }
  return std::ranges::all_of(
      by_row, [&](float loss) { return loss <= kNegligibleLoss * static_cast<float>(buffers.blocks()); });
}

}  // namespace vdcores
