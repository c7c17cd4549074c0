#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace vdcores::gpu {

/// Queues a kernel that only reads `bytes` of `data`, with nothing to wait for.
void launch_plain_read(std::byte* data, int64_t bytes, cudaStream_t stream);

/// Queues a kernel that fills `data` with noise. Zeros would be read a little faster than weights.
void launch_noise(std::byte* data, int64_t bytes, cudaStream_t stream);

}  // namespace vdcores::gpu
