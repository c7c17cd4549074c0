#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "runtime/backend.h"

namespace vdcores {

/// A back end whose memory is the host's. A run takes place when it is waited for.
class HostBackend : public Backend {
 public:
  int64_t free_bytes() const override;
  int64_t total_bytes() const override;
  /// Pages are committed as they are touched.
  Buffer allocate(int64_t bytes) override;
  Buffer allocate_results(int64_t bytes) override { return allocate(bytes); }
  void upload(std::byte* to, const void* from, int64_t bytes) override;
  void download(void* to, const std::byte* from, int64_t bytes) override;
  void fill(std::byte* to, uint8_t value, int64_t bytes) override;
  void copy_in_order(std::byte* to, const std::byte* from, int64_t bytes) override;
  void fill_in_order(std::byte* to, uint8_t value, int64_t bytes) override;

 protected:
  /// Its one kernel has all of `handlers`.
  HostBackend(Machine machine, const std::vector<std::string>& handlers)
      : Backend(std::move(machine), handlers), kernel_{handlers} {}

  virtual void execute(int cores, const Frame& frame) = 0;

 private:
  const Kernel& kernel_for(const KernelSpec& /*spec*/) override { return kernel_; }
  void start(const Kernel& kernel, int cores, Frame frame, std::span<const int32_t> table) override;
  void finish() override;

  struct Work {
    std::function<void()> perform;
    bool is_run = false;
  };
  Kernel kernel_;
  std::deque<Work> queue_;
};

}  // namespace vdcores
