#include "host_only.h"

#include <cstdlib>
#include <utility>

#include "checkpoint/checkpoint.h"
#include "engine/runner/device_runner.h"
#include "engine/validation.h"
#include "ops/backends/backends.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/host_backend.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace vdcores::bench {
namespace {

/// A card without memory, whose runs end at once and leave zeros. A launch still copies its table.
class AbsentCard final : public HostBackend {
 public:
  explicit AbsentCard(Machine machine) : HostBackend(std::move(machine), all_handlers().names) {}
  ~AbsentCard() override { shut_down(); }

  std::string description() const override { return "the host alone, planning for " + machine().name; }
  bool is_gpu() const override { return true; }
  int64_t total_bytes() const override { return int64_t{1} << 46; }
  int64_t free_bytes() const override { return total_bytes(); }
  Buffer allocate(int64_t /*bytes*/) override {
    return {&unused_, [](std::byte* /*address*/) {}};
  }
  Buffer allocate_results(int64_t bytes) override { return HostBackend::allocate(bytes); }
  void upload(std::byte* /*to*/, const void* /*from*/, int64_t /*bytes*/) override {}
  void download(void* /*to*/, const std::byte* /*from*/, int64_t /*bytes*/) override {}
  void fill(std::byte* /*to*/, uint8_t /*value*/, int64_t /*bytes*/) override {}
  void copy_in_order(std::byte* /*to*/, const std::byte* /*from*/, int64_t /*bytes*/) override {}
  double read_roof_ms(int64_t /*bytes*/) override { return 0; }

 private:
  void run_job(const AnyJob& /*job*/, const std::function<void()>& /*on_host*/) override {}
  void execute(int /*cores*/, const Frame& /*frame*/) override {}

  alignas(128) std::byte unused_{};
};

class NoWeights final : public WeightSource {
 public:
  bool contains(std::string_view /*name*/) const override { return true; }
  void check(std::string_view /*name*/, int64_t /*rows*/, int64_t /*cols*/) const override {}
  void read_rows(std::string_view /*name*/, int64_t /*rows*/, int64_t /*cols*/, int64_t /*first_row*/,
                 int64_t /*count*/, bf16* /*out*/) const override {}
};

}  // namespace

std::unique_ptr<EngineCore> open_host_only(const ModelConfig& config, const std::string& machine,
                                           const EngineOptions& options) {
  check_options(options);
  auto runner = make_runner({config, std::make_shared<NoWeights>()}, options,
                            std::make_unique<AbsentCard>(Machine::named(machine)));
  return std::make_unique<EngineCore>(std::move(runner), config.vocab, config.eos_token_ids, options);
}

int64_t heap_bytes() {
#if defined(__GLIBC__) && __GLIBC_MINOR__ >= 33
  const auto heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
#else
  return 0;
#endif
}

}  // namespace vdcores::bench
