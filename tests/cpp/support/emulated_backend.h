#pragma once

#include <memory>
#include <utility>

#include "emulator_runtime/simt.h"
#include "runtime/cuda/kernel.h"
#include "runtime/host_backend.h"

namespace vdcores::testing {

/// The GPU's kernel, compiled for the host and run in the SIMT emulator. Each run has a new seed.
template <class Handlers>
class EmulatedBackend final : public HostBackend {
 public:
  EmulatedBackend(Machine machine, uint64_t seed)
      : HostBackend(std::move(machine), names_of(Handlers{})), seed_(seed) {}
  ~EmulatedBackend() override { shut_down(); }

  std::string description() const override { return "emulated " + machine().name; }
  bool is_gpu() const override { return true; }
  double read_roof_ms(int64_t /*bytes*/) override { throw Error("the emulator has no roof"); }

 private:
  template <class... Handler>
  static std::vector<std::string> names_of(TypeList<Handler...> /*handlers*/) {
    return {handler_name<Handler>()...};
  }

  void execute(int cores, const Frame& frame) override {
    emulator::launch({cores, gpu::kThreads, frame.shared_bytes, seed_++},
                     [&] { gpu::run_block<Handlers>(frame, true, frame.bulk_copies); });
  }

  uint64_t seed_;
};

}  // namespace vdcores::testing
