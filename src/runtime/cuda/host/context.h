// One GPU's primary context, which PyTorch and other users of CUDA in the process share.
#pragma once

#include <functional>
#include <memory>

#include "isa/machine.h"
#include "runtime/cuda/host/driver.h"

namespace vdcores::gpu {

/// A stream, event, module or allocation, which any thread may drop.
using Owned = std::unique_ptr<void, std::function<void(void*)>>;

class Context {
 public:
  /// Throws `InputError` with the cause if that GPU cannot be used.
  explicit Context(int index);

  const Machine& machine() const { return machine_; }
  int block_shared_bytes() const { return block_shared_bytes_; }

  /// Makes this the calling thread's context.
  const Driver& enter() const;
  /// Calls a function of the driver in this context. Throws `DeviceError` if it fails to do `action`.
  template <class Function, class... Args>
  void call(const char* action, Function Driver::* function, Args... args) const {
    const Driver& cuda = enter();
    cuda.check((cuda.*function)(args...), action);
  }

  Owned own(void* resource, Driver::Status (*release)(void*)) const;
  Owned make_stream() const;
  Owned make_event(unsigned flags) const;
  Owned load_module(const std::string& image) const;
  /// It may use all of a block's shared memory.
  Driver::Handle function_of(const Owned& module, const char* name) const;

 private:
  Driver::Handle handle_ = nullptr;
  Machine machine_;
  int block_shared_bytes_ = 0;
};

}  // namespace vdcores::gpu
