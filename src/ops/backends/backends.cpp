#include "ops/backends/backends.h"

#include <charconv>
#include <filesystem>
#include <string_view>

#include "base/require.h"
#include "ops/backends/kernels.h"
#include "ops/plugin.h"

namespace vdcores {

#ifdef VDCORES_WITH_CUDA
std::vector<gpu::Kernel> built_in_kernels() {
  return {narrow_kernel(),      wide_kernel(),      sampling_kernel(),
          narrow_lora_kernel(), wide_lora_kernel(), general_kernel()};
}
#endif

std::unique_ptr<Backend> open_gpu(int index) {
  if (plugin().open_gpu != nullptr) return plugin().open_gpu(index);
#ifdef VDCORES_WITH_CUDA
  return gpu::make_backend(built_in_kernels(), index);
#else
  refuse(
      "this build of VDCores is for the CPU only; put CUDA's nvcc (12.8 or newer) on PATH and build again");
#endif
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
  try {
    return open_gpu(index);
  } catch (const Error& error) {
    require(device == "auto", "device '{}' cannot be used: {}", device, error.what());
    std::error_code ignored;
    if (on_notice && std::filesystem::exists("/dev/nvidiactl", ignored))
      on_notice(fmt::format("Running on the CPU although there is a GPU: {}.", error.what()));
    return open_cpu(threads);
  }
}

}  // namespace vdcores
