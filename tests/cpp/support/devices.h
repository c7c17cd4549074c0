// One case list runs on every back end.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>

#include "runtime/backend.h"

namespace vdcores::testing {

enum class Device : uint8_t {
  kCpu,
  kCpuAsGpu,  // threads take turns at a GPU's program, polled links and all
  kEmulator,
  kGpu,
};

/// A GPU with a few SMs, which the emulator runs quickly.
Machine small_gpu(int sms = 5);

/// Null if `device` is a GPU and there is none. `imitated` is the machine of those that have none of their
/// own.
std::unique_ptr<Backend> open(Device device, const Machine& imitated = small_gpu(), uint64_t seed = 1);

/// A fixture whose `backend_` is the test's device, with poisoned buffers. It skips if there is none.
class DeviceTest : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override;

  std::unique_ptr<Backend> backend_;
};

}  // namespace vdcores::testing

/// `make test-gpu` finds the GPU's cases by their prefix.
#define VD_TEST_ON_EVERY_DEVICE(Suite)                                                               \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, ::testing::Values(vdcores::testing::Device::kCpu));           \
  INSTANTIATE_TEST_SUITE_P(Threads, Suite, ::testing::Values(vdcores::testing::Device::kCpuAsGpu));  \
  INSTANTIATE_TEST_SUITE_P(Emulator, Suite, ::testing::Values(vdcores::testing::Device::kEmulator)); \
  INSTANTIATE_TEST_SUITE_P(Gpu, Suite, ::testing::Values(vdcores::testing::Device::kGpu))
