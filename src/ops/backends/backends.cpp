#include "ops/backends/backends.h"

#include <charconv>
#include <filesystem>
#include <string_view>

#include "base/require.h"
#include "ops/plugin.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/cuda/host/cuda_backend.h"

namespace vdcores {
namespace {

// WSL has no such device, and lends the library of Windows' driver.
bool has_nvidia_driver() {
  std::error_code ignored;
  return std::filesystem::exists("/dev/nvidiactl", ignored) ||
         std::filesystem::exists("/usr/lib/wsl/lib/libcuda.so.1", ignored);
}

}  // namespace

Handlers all_handlers() {
  Handlers all = built_in_handlers();
  all.add(plugin().handlers);
  return all;
}

std::unique_ptr<Backend> open_cpu(int threads, const std::optional<Machine>& imitated) {
  return cpu::make_backend(all_handlers(), threads, imitated);
}

std::unique_ptr<Backend> open_gpu(int index, const std::function<void(const std::string&)>& on_notice) {
  return gpu::make_backend(all_handlers(), index, on_notice);
}

std::unique_ptr<Backend> open_device(const std::string& device, int threads,
                                     const std::function<void(const std::string&)>& on_notice) {
  require(threads >= 0 && threads <= kMostCpuThreads, "threads must be from 0 to {}, not {}", kMostCpuThreads,
          threads);
  if (device == "cpu") return open_cpu(threads);
  int index = 0;
  if (device != "auto" && device != "cuda") {
    constexpr std::string_view kPrefix = "cuda:";
    const auto parse = [&] {
      const auto [end, error] =
          std::from_chars(device.data() + kPrefix.size(), device.data() + device.size(), index);
      return error == std::errc{} && *end == '\0' && index >= 0;
    };
    require(device.starts_with(kPrefix) && parse(), "device must be auto, cpu, cuda or cuda:N, not '{}'",
            device);
  }
  plugin();  // a plugin that cannot be loaded is not the GPU's fault
  try {
    return open_gpu(index, on_notice);
  } catch (const Error& error) {
    require(device == "auto", "device '{}' cannot be used: {}", device, error.what());
    if (on_notice && has_nvidia_driver())
      on_notice(fmt::format("Running on the CPU although there is a GPU: {}.", error.what()));
    return open_cpu(threads);
  }
}

}  // namespace vdcores
