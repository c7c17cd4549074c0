#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "engine/adapter_pool.h"
#include "engine/runner.h"
#include "engine/scheduler.h"
#include "engine/state_pool.h"
#include "engine/validation.h"
#include "vdcores/engine.h"

namespace vdcores {

/// What `Engine` does, over any `Runner`. It passes requests from other threads to the scheduler, and
/// keeps one step queued behind the one that runs, so that the device never waits for the host.
class EngineCore {
 public:
  EngineCore(std::unique_ptr<Runner> runner, int vocab_size, std::vector<Token> eos_token_ids,
             const EngineOptions& options);

  /// For tests and benchmarks, which make a core of their own.
  static Engine wrap(std::unique_ptr<EngineCore> core) { return Engine(std::move(core)); }
  static EngineCore& of(Engine& engine) { return *engine.core_; }

  RequestId add(Request request);
  void cancel(RequestId id) { post({id, Order::kCancel}); }
  void set_paused(RequestId id, bool paused) { post({id, paused ? Order::kPause : Order::kResume}); }
  std::vector<Output> step();
  [[nodiscard]] bool has_work() const;
  std::vector<std::vector<float>> logits(const std::vector<std::vector<Token>>& sequences, int rows_per_step,
                                         const std::vector<std::string>& adapters);

  [[nodiscard]] EngineStats stats() const;
  [[nodiscard]] const ModelInfo& info() const { return info_; }
  AdapterPool& adapters() { return adapters_; }
  /// For benchmarks, while the engine has no work.
  Runner& runner() { return *runner_; }
  /// The same. See `Scheduler::force_accepts`.
  void force_accepts(int count) { scheduler_.force_accepts(count); }

 private:
  struct Order {
    RequestId id;
    enum : uint8_t { kCancel, kPause, kResume } action;
  };

  void post(Order order);
  void take_inbox();
  void advance();
  bool launch();
  void collect();
  void submit_draws();
  void fill_mask(Sequence& sequence, std::span<uint32_t> mask, int ahead);
  void record_fault(const DeviceError& error);
  void publish_stats();
  /// The batch that is `index` steps behind the oldest in flight.
  Batch& batch(int index) { return batches_[(oldest_batch_ + index) % kMaxStepsInFlight]; }

  std::unique_ptr<Runner> runner_;
  StatePool state_;  // Guarded by `step_mutex_`.
  ModelInfo info_;
  RequestLimits request_limits_;
  AdapterPool adapters_;

  std::mutex step_mutex_;  // Guards this group, and is held while the device is awaited.
  Scheduler scheduler_;
  Step newest_step_;
  std::array<Batch, kMaxStepsInFlight> batches_;
  int oldest_batch_ = 0;
  int in_flight_ = 0;
  std::vector<uint32_t> masks_;
  int64_t device_faults_ = 0;
  bool healthy_ = true;

  mutable std::mutex inbox_mutex_;  // Guards this group, and is never held for long.
  std::vector<Sequence> added_;
  std::vector<Order> orders_;
  RequestId last_id_ = 0;
  std::mt19937_64 seeds_;  // For requests that bring none.
  EngineStats stats_;
  bool has_requests_ = false;
  bool has_work_ = false;  // Not if every request is paused.
};

/// Loads a model onto the device that `options` names.
std::unique_ptr<EngineCore> open_engine(const std::string& model, const EngineOptions& options);

}  // namespace vdcores
