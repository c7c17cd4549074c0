// The emulator cannot run wgmma, so its descriptor and operand lists are checked on a card.
#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <sstream>

#include "ptx/warpgroup_kernel.h"
#include "runtime/cuda/host/context.h"
#include "runtime/cuda/host/kernel_compiler.h"

namespace vdcores::ptx {
namespace {

void check_product(int n, uint32_t k_stride, uint32_t n_stride) {
  std::ostringstream source;
  source << std::ifstream(std::filesystem::path(__FILE__).replace_filename("warpgroup_kernel.h")).rdbuf();
  source << fmt::format(R"(extern "C" __global__ void multiply(float* product) {{
                             vdcores::ptx::multiply_in_each_form<{}>(product, {}, {});
                           }})",
                        n, k_stride, n_stride);
  const gpu::Context context(0);
  gpu::KernelCompiler compiler(gpu::Nvrtc::find(gpu::driver_version()), {context.machine().architecture}, {});
  const gpu::Owned module = context.load_module(compiler.begin(source.str()).get().image);

  void* product = nullptr;
  context.call("pin memory", &gpu::Driver::allocate_pinned, &product, sizeof(float) * kRows * n, 0);
  const gpu::Owned owner = context.own(product, gpu::driver().free_pinned);
  void* arguments[] = {static_cast<void*>(&product)};
  context.call("launch", &gpu::Driver::launch, context.function_of(module, "multiply"), 1, 1, 1, kThreads, 1,
               1, kSharedBytes, nullptr, arguments, nullptr);
  context.call("wait", &gpu::Driver::await_stream, nullptr);
  for (int i = 0; i < kRows * n; ++i) {
    float expected = 0;
    for (int k = 0; k < kDepth; ++k) expected += 2 * a_at(i / n, k) * b_at(k, i % n);
    ASSERT_EQ(static_cast<float*>(product)[i], expected)
        << "row " << i / n << ", column " << i % n << " of " << n;
  }
}

TEST(GpuWarpgroup, GivesThePlainProduct) {
  if (!std::filesystem::exists("/dev/nvidiactl")) GTEST_SKIP() << "no GPU";
  check_product(16, 128, 256);
  check_product(32, 512, 128);
  check_product(64, 144, 1024);
  check_product(128, 128, 512);
  check_product(256, 4096, 128);
}

}  // namespace
}  // namespace vdcores::ptx
