#include "runtime/cuda/host/context.h"

#include <array>

namespace vdcores::gpu {

Context::Context(int index) {
  const Driver& cuda = driver();
  int count = 0, device = 0;
  cuda.check(cuda.device_count(&count), "count the GPUs");
  require(index < count, "there is no cuda:{}; this machine has {} GPU(s)", index, count);
  cuda.check(cuda.get_device(&device, index), "find the GPU");

  const auto attribute = [&](int which) {
    int value = 0;
    cuda.check(cuda.device_attribute(&value, which, device), "describe the GPU");
    return value;
  };
  std::array<char, 256> name{};
  cuda.check(cuda.device_name(name.data(), name.size(), device), "describe the GPU");
  const int architecture = 10 * attribute(Driver::kMajor) + attribute(Driver::kMinor);
  require(architecture >= 80, "{} is sm_{}, and VDCores needs sm_80 or newer", name.data(), architecture);
  block_shared_bytes_ = attribute(Driver::kMostBlockSharedBytes);
  machine_ = Machine::gpu(name.data(), attribute(Driver::kSms), block_shared_bytes_, architecture);
  // Memory moves data on both edges of its clock. A card that shares the host's may report none.
  if (const int64_t bytes_per_ms =
          int64_t{attribute(Driver::kMemoryClockKhz)} * attribute(Driver::kMemoryBusBits) / 4;
      bytes_per_ms > 0)
    machine_.cycles_per_kib =
        static_cast<int>(int64_t{1024} * machine_.cores * attribute(Driver::kClockKhz) / bytes_per_ms);
  // It is never released, since tensors may outlive their back end.
  cuda.check(cuda.retain_primary_context(&handle_, device), "open the GPU");
}

const Driver& Context::enter() const {
  const Driver& cuda = driver();
  cuda.check(cuda.set_context(handle_), "select the GPU");
  return cuda;
}

Owned Context::own(void* resource, Driver::Status (*release)(void*)) const {
  // Whoever drops it may be using another GPU.
  return {resource, [context = handle_, release](void* dropped) {
            Driver::Handle popped = nullptr;
            if (driver().push_context(context) != Driver::kSuccess) return;  // the process is ending
            release(dropped);
            driver().pop_context(&popped);
          }};
}

Owned Context::make_stream() const {
  Driver::Handle stream = nullptr;
  call("create a stream", &Driver::create_stream, &stream, Driver::kNonBlockingStream);
  return own(stream, driver().destroy_stream);
}

Owned Context::make_event(unsigned flags) const {
  Driver::Handle event = nullptr;
  call("create an event", &Driver::create_event, &event, flags);
  return own(event, driver().destroy_event);
}

Owned Context::load_module(const std::string& image) const {
  Driver::Handle module = nullptr;
  call("load a kernel", &Driver::load_module, &module, image.c_str());
  return own(module, driver().unload_module);
}

Driver::Handle Context::function_of(const Owned& module, const char* name) const {
  Driver::Handle function = nullptr;
  call("find a kernel", &Driver::find_function, &function, module.get(), name);
  call("give a kernel its shared memory", &Driver::set_function_attribute, function,
       Driver::kMostDynamicSharedBytes, block_shared_bytes_);
  return function;
}

}  // namespace vdcores::gpu
