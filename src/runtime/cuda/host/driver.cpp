#include "runtime/cuda/host/driver.h"

namespace vdcores::gpu {

int driver_version() {
  const SharedLibrary library("libcuda.so.1");
  require(static_cast<bool>(library), "no NVIDIA driver is installed");
  int (*get_version)(int*) = library["cuDriverGetVersion"];
  int version = 0;
  require(get_version(&version) == Driver::kSuccess, "no NVIDIA driver is installed, only a stub of one");
  return version;
}

const char* Driver::explain(Status status) const {
  const char* text = nullptr;
  return error_string(status, &text) == kSuccess ? text : "unknown error";
}

void Driver::check(Status status, const char* action) const {
  if (status != kSuccess) throw DeviceError(fmt::format("CUDA could not {}: {}", action, explain(status)));
}

const Driver& driver() {
  static const Driver kDriver = [] {
    driver_version();
    const Driver opened;
    const Driver::Status status = opened.init(0);
    require(status == Driver::kSuccess, "no GPU can be used: {}", opened.explain(status));
    return opened;
  }();
  return kDriver;
}

}  // namespace vdcores::gpu
