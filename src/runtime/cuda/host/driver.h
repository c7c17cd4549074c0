// The part of CUDA's driver API that the back end uses. It is declared here, so a build needs no toolkit.
#pragma once

#include <cstddef>

#include "runtime/cuda/host/shared_library.h"

namespace vdcores::gpu {

/// The CUDA version that the installed driver supports, such as 13000. Throws `InputError` if there is none.
int driver_version();

class Driver {
  SharedLibrary library_{"libcuda.so.1"};

 public:
  using Status = int;
  using Handle = void*;  // a context, stream, event, module or function

  static constexpr Status kSuccess = 0, kOutOfMemory = 2;
  static constexpr unsigned kNonBlockingStream = 1, kEventWithoutTiming = 2, kMappedToDevice = 2;
  // Attributes of a device, and then of a function.
  static constexpr int kSms = 16, kMajor = 75, kMinor = 76, kMostBlockSharedBytes = 97;
  static constexpr int kClockKhz = 13, kMemoryClockKhz = 36, kMemoryBusBits = 37;
  static constexpr int kMostDynamicSharedBytes = 8;

  struct LaunchAttribute {
    enum : int { kCooperative = 2, kClusterBlocks = 4 } name;
    alignas(8) unsigned value[16];
  };
  struct Launch {
    unsigned blocks[3], threads[3], shared_bytes;
    Handle stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
  };

  /// The stream that each thread has of its own.
  static Handle thread_stream() { return reinterpret_cast<Handle>(2); }

  /// Throws `DeviceError` unless `status` is success.
  void check(Status status, const char* action) const;
  const char* explain(Status status) const;

  Status (*init)(unsigned flags) = library_["cuInit"];
  Status (*error_string)(Status, const char** text) = library_["cuGetErrorString"];
  Status (*device_count)(int* count) = library_["cuDeviceGetCount"];
  Status (*get_device)(int* device, int index) = library_["cuDeviceGet"];
  Status (*device_name)(char* name, int size, int device) = library_["cuDeviceGetName"];
  Status (*device_attribute)(int* value, int attribute, int device) = library_["cuDeviceGetAttribute"];
  Status (*retain_primary_context)(Handle* context, int device) = library_["cuDevicePrimaryCtxRetain"];
  Status (*set_context)(Handle context) = library_["cuCtxSetCurrent"];
  Status (*push_context)(Handle context) = library_["cuCtxPushCurrent_v2"];
  Status (*pop_context)(Handle* context) = library_["cuCtxPopCurrent_v2"];

  Status (*memory_info)(size_t* free, size_t* total) = library_["cuMemGetInfo_v2"];
  Status (*allocate)(void** address, size_t bytes) = library_["cuMemAlloc_v2"];
  Status (*free)(void* address) = library_["cuMemFree_v2"];
  Status (*allocate_pinned)(void** address, size_t bytes, unsigned flags) = library_["cuMemHostAlloc"];
  Status (*free_pinned)(void* address) = library_["cuMemFreeHost"];
  Status (*copy)(void* to, const void* from, size_t bytes, Handle stream) = library_["cuMemcpyAsync"];
  Status (*fill)(void* to, unsigned char value, size_t bytes, Handle stream) = library_["cuMemsetD8Async"];

  Status (*create_stream)(Handle* stream, unsigned flags) = library_["cuStreamCreate"];
  Status (*destroy_stream)(Handle stream) = library_["cuStreamDestroy_v2"];
  Status (*await_stream)(Handle stream) = library_["cuStreamSynchronize"];
  Status (*make_stream_wait)(Handle stream, Handle event, unsigned flags) = library_["cuStreamWaitEvent"];
  Status (*create_event)(Handle* event, unsigned flags) = library_["cuEventCreate"];
  Status (*destroy_event)(Handle event) = library_["cuEventDestroy_v2"];
  Status (*record_event)(Handle event, Handle stream) = library_["cuEventRecord"];
  Status (*await_event)(Handle event) = library_["cuEventSynchronize"];
  Status (*elapsed_ms)(float* ms, Handle begin, Handle end) = library_["cuEventElapsedTime"];

  Status (*load_module)(Handle* module, const void* code) = library_["cuModuleLoadData"];
  Status (*unload_module)(Handle module) = library_["cuModuleUnload"];
  Status (*find_function)(Handle* function, Handle module,
                          const char* name) = library_["cuModuleGetFunction"];
  Status (*set_function_attribute)(Handle function, int attribute,
                                   int value) = library_["cuFuncSetAttribute"];
  Status (*launch)(Handle function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                   Handle stream, void** arguments, void** extra) = library_["cuLaunchKernel"];
  Status (*launch_with)(const Launch* launch, Handle function, void** arguments,
                        void** extra) = library_["cuLaunchKernelEx"];
};

/// Throws `InputError` if it cannot be used.
const Driver& driver();

}  // namespace vdcores::gpu
