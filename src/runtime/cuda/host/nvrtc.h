// NVIDIA's run-time compiler.
#pragma once

#include <atomic>
#include <span>
#include <string>
#include <vector>

#include "runtime/cuda/host/shared_library.h"
#include "runtime/handlers.h"

namespace vdcores::gpu {

struct CompiledCode {
  std::string image;  // machine code, or PTX for the driver to finish
  std::string log;    // with the assembler's report
};

class Nvrtc {
 public:
  /// The newest whose code a driver for that version of CUDA can load, or with 0 the newest of all. It is
  /// looked for in the folders of VDCORES_NVRTC_PATH, by the system's loader, and in a toolkit. Throws
  /// `InputError` with the remedy if there is none.
  static Nvrtc find(int driver_version = 0);

  /// In the form of a driver's, such as 13000.
  int version() const { return version_; }
  /// Ascending, such as 80 for sm_80.
  std::vector<int> architectures() const;

  /// Throws `InputError` with the compiler's messages. It gives up soon after `cancelled` is set.
  CompiledCode compile(const std::string& source, std::span<const SourceFile> headers,
                       std::vector<std::string> options, const std::atomic<bool>& cancelled) const;

 private:
  explicit Nvrtc(const SharedLibrary& library);

  SharedLibrary library_;
  int version_ = 0;
};

}  // namespace vdcores::gpu
