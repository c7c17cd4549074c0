#pragma once

#include "ops/formats/storage.h"
#include "runtime/backend.h"

namespace vdcores {

bool can_round_to(WeightFormat format);

/// The kernels that `round_weights` may run on a GPU.
std::vector<JobSpec> rounding_jobs();

/// Of device memory, for `round_weights`.
int64_t rounding_scratch_bytes(int rows, int cols);

/// Turns a bf16 weight on the device into packed12 or fp8. Returns whether the result may stand in for it:
/// only if it is finite, and in packed12 if every row's error is negligible beside the rounding that bf16
/// itself is.
bool round_weights(Backend& backend, WeightFormat format, const std::byte* plain, int rows, int cols,
                   std::byte* packed, std::byte* scratch);

}  // namespace vdcores
