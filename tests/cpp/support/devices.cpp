#include "support/devices.h"

#include <filesystem>

#include "ops/backends/backends.h"
#include "ops/registry.h"
#include "support/emulated_backend.h"

namespace vdcores::testing {

Machine small_gpu(int sms) {
  Machine machine = Machine::named("h100");
  machine.cores = sms;
  return machine;
}

std::unique_ptr<Backend> open(Device device, const Machine& imitated, uint64_t seed) {
  switch (device) {
    case Device::kCpu: return open_cpu(2);
    case Device::kCpuAsGpu: return open_cpu(2, imitated);
    case Device::kEmulator: return std::make_unique<EmulatedBackend<BuiltInHandlers>>(imitated, seed);
    // A GPU that is there and cannot be used is a failure, not a reason to skip.
    default: return std::filesystem::exists("/dev/nvidiactl") ? open_gpu() : nullptr;
  }
}

void DeviceTest::SetUp() {
  backend_ = open(GetParam(), GetParam() == Device::kCpuAsGpu ? Machine::named("h100") : small_gpu());
  if (!backend_) GTEST_SKIP() << "there is no GPU";
  backend_->set_options({.poison = true});
}

}  // namespace vdcores::testing
