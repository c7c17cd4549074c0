// Stands in for libcuda. Its memory is the host's, and its kernels do nothing.
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

int setting(const char* name) { return std::atoi(std::getenv(name)); }

template <class T>
int give(T* to, T value) {
  *to = value;
  return 0;
}

}  // namespace

#define SUCCEEDS(name) \
  int name() { return 0; }
#define CREATES(name) \
  int name(void** handle) { return give<void*>(handle, handle); }

extern "C" {

int cuDriverGetVersion(int* version) { return give(version, setting("MOCK_CUDA")); }
int cuGetErrorString(int /*status*/, const char** text) { return give(text, "no such card"); }
int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuDeviceGetName(char* name, int size) { return std::snprintf(name, size, "Mock card") < 0 ? 1 : 0; }
int cuDeviceGetAttribute(int* value, int which) {
  const int architecture = setting("MOCK_ARCHITECTURE");
  return give(value, which == 75   ? architecture / 10
                     : which == 76 ? architecture % 10
                     : which == 16 ? 128
                                   : 99 << 10);
}
int cuMemGetInfo_v2(size_t* free, size_t* total) { return give(free, *total = size_t{8} << 30); }
int cuMemAlloc_v2(void** address, size_t bytes) {
  return give(address, std::aligned_alloc(256, (bytes + 255) & -256));
}
int cuMemHostAlloc(void** address, size_t bytes) { return cuMemAlloc_v2(address, bytes); }
int cuMemFree_v2(void* address) { return std::free(address), 0; }
int cuMemFreeHost(void* address) { return cuMemFree_v2(address); }
int cuMemcpyAsync(void* to, const void* from, size_t bytes) { return std::memcpy(to, from, bytes), 0; }
int cuMemsetD8Async(void* to, unsigned char value, size_t bytes) { return std::memset(to, value, bytes), 0; }
int cuModuleLoadData(void** module, const char* image) {
  std::fprintf(stderr, "mock: loaded %s\n", image[1] == 'E' ? "machine code" : "PTX");
  return give<void*>(module, module);
}

// clang-format off
CREATES(cuDevicePrimaryCtxRetain) CREATES(cuStreamCreate) CREATES(cuEventCreate) CREATES(cuModuleGetFunction)
SUCCEEDS(cuInit) SUCCEEDS(cuDeviceGet) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxPopCurrent_v2) SUCCEEDS(cuStreamDestroy_v2) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuEventDestroy_v2) SUCCEEDS(cuEventRecord) SUCCEEDS(cuEventSynchronize) SUCCEEDS(cuEventElapsedTime)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuLaunchKernel) SUCCEEDS(cuLaunchKernelEx)
}
// clang-format on
