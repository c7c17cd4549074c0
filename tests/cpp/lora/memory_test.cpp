#include <gmock/gmock.h>

#include "engine/runner/adapter_slots.h"
#include "engine/runner/step_programs.h"
#include "lora/peft_folder.h"
#include "runtime/host_backend.h"
#include "support/plain_model.h"
#include "vdcores/error.h"

namespace vdcores::testing {
namespace {

/// Has memory, and runs nothing.
class CountingBackend final : public HostBackend {
 public:
  static constexpr int64_t kBytes = 64 << 20;

  CountingBackend() : HostBackend(Machine::cpu(1), {}) {}

  std::string description() const override { return "the card"; }
  bool is_gpu() const override { return true; }
  double read_roof_ms(int64_t /*bytes*/) override { return 0; }
  int64_t total_bytes() const override { return kBytes; }
  int64_t free_bytes() const override { return kBytes - taken; }
  Buffer allocate(int64_t bytes) override {
    taken += bytes;
    return HostBackend::allocate(bytes);
  }

  int64_t taken = 0;

 private:
  void execute(int /*cores*/, const Frame& /*frame*/) override {}
};

class AdapterMemory : public ::testing::Test {
 protected:
  /// The bytes that loading an adapter takes.
  int64_t load_into(AdapterSlots& slots) {
    const int64_t before = backend_.taken;
    slots.register_adapter(folder_.path(), [](int /*rank*/) {});
    return backend_.taken - before;
  }

  ModelConfig config_ = tiny_model({}).config;
  PeftFolder folder_{config_, 8};
  CountingBackend backend_;
};

TEST_F(AdapterMemory, NoneIsTakenBeforeTheFirstAdapter) {
  AdapterSlots slots(ServedModel(config_).projections, {}, backend_);
  EXPECT_EQ(backend_.taken, 0);

  backend_.taken = CountingBackend::kBytes;
  EXPECT_THAT([&] { load_into(slots); },
              ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("max_loras=8")));
  backend_.taken = 0;
  EXPECT_GT(load_into(slots), 0);
  EXPECT_EQ(load_into(slots), 0);
}

TEST_F(AdapterMemory, SlotsThatWereAskedForAreTakenAtOnce) {
  for (const EngineOptions& options : {EngineOptions{.max_loras = 2}, EngineOptions{.max_lora_rank = 8}}) {
    backend_.taken = 0;
    AdapterSlots slots(ServedModel(config_).projections, options, backend_);
    EXPECT_GT(backend_.taken, 0);
    EXPECT_EQ(load_into(slots), 0);
  }
}

}  // namespace
}  // namespace vdcores::testing
