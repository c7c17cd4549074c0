#include "engine/engine_core.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "base/require.h"
#include "engine/teacher_forcing.h"
#include "engine/validation.h"

namespace vdcores {
namespace {

constexpr std::chrono::microseconds kAdapterPollInterval{200};

ModelInfo describe(const RunnerLimits& limits, const StatePool& state, int vocab_size,
                   std::vector<Token> eos_token_ids) {
  return {.vocab_size = vocab_size,
          .max_model_len = limits.max_model_len,
          .max_num_seqs = std::min(limits.max_sequences, limits.max_rows),
          .max_num_batched_tokens = limits.max_rows,
          .kv_cache_tokens = state.capacity_tokens(),
          .max_loras = limits.adapter_slots,
          .max_lora_rank = limits.max_lora_rank,
          .eos_token_ids = std::move(eos_token_ids),
          .device = limits.device,
          .weight_format = limits.weight_format};
}

}  // namespace

EngineCore::EngineCore(std::unique_ptr<Runner> runner, int vocab_size, std::vector<Token> eos_token_ids,
                       const EngineOptions& options)
    : runner_(std::move(runner)),
      state_(runner_->limits()),
      info_(describe(runner_->limits(), state_, vocab_size, std::move(eos_token_ids))),
      request_limits_{state_.longest_sequence(),
                      options.tokenizer_size > 0 ? std::min(options.tokenizer_size, vocab_size) : vocab_size},
      adapters_(*runner_),
      scheduler_(runner_->limits(), options.enable_prefix_caching, state_, adapters_,
                 runner_->draft_method()),
      seeds_(std::random_device{}()) {
  publish_stats();
}

RequestId EngineCore::add(Request request) {
  AdapterRef adapter = adapters_.find(request.adapter);
  Sequence sequence = checked_sequence(std::move(request), info_, request_limits_);
  sequence.adapter = std::move(adapter);

  const std::scoped_lock lock(inbox_mutex_);
  sequence.id = ++last_id_;
  sequence.seed = sequence.sampling.seed.value_or(seeds_());
  added_.push_back(std::move(sequence));
  ++stats_.waiting;
  has_requests_ = has_work_ = true;
  return last_id_;
}

void EngineCore::post(Order order) {
  const std::scoped_lock lock(inbox_mutex_);
  if (!has_requests_ || order.id > last_id_) return;
  orders_.push_back(order);
  has_work_ = true;
}

std::vector<Output> EngineCore::step() {
  const std::scoped_lock lock(step_mutex_);
  take_inbox();
  const int64_t faults_before = device_faults_;
  try {
    advance();
  } catch (const DeviceError& error) {
    record_fault(error);
  }
  std::vector<Output> outputs = scheduler_.take_outputs();
  // A fault while an adapter was copied loses no step.
  if (device_faults_ == faults_before && std::ranges::any_of(outputs, &Output::device_fault)) {
    ++device_faults_;
    healthy_ = false;
  }
  publish_stats();
  return outputs;
}

void EngineCore::advance() {
  if (in_flight_ == 0) {
    if (!launch()) {
      if (scheduler_.waiting() > 0) std::this_thread::sleep_for(kAdapterPollInterval);
      return;
    }
    submit_draws();
  }
  const bool queued_next = launch();
  collect();
  if (queued_next) submit_draws();  // They may depend on the tokens just collected.
}

void EngineCore::take_inbox() {
  std::vector<Sequence> added;
  std::vector<Order> orders;
  {
    const std::scoped_lock lock(inbox_mutex_);
    added.swap(added_);
    orders.swap(orders_);
  }
  for (Sequence& sequence : added) scheduler_.add(std::move(sequence));
  for (const auto& [id, action] : orders)
    action == Order::kCancel ? scheduler_.cancel(id) : scheduler_.set_paused(id, action == Order::kPause);
}

bool EngineCore::launch() {
  if (!scheduler_.plan(newest_step_, batch(in_flight_))) return false;
  runner_->submit(newest_step_);
  ++in_flight_;
  return true;
}

void EngineCore::collect() {
  const std::span<const Sample> samples = runner_->collect();
  scheduler_.complete(batch(0), samples, runner_->step_time());
  oldest_batch_ = (oldest_batch_ + 1) % kMaxStepsInFlight;
  --in_flight_;
  healthy_ = true;
}

void EngineCore::submit_draws() {
  if (!newest_step_.draws_later) return;
  const size_t words = mask_words(info_.vocab_size);
  masks_.clear();
  for (const Batch::Entry& entry : batch(0).entries) {
    if (!entry.masked) continue;
    Sequence* sequence = entry.sequence;
    for (int ahead = 0; ahead <= entry.drafts; ++ahead) {
      masks_.resize(masks_.size() + words);
      const std::span<uint32_t> mask = std::span(masks_).last(words);
      if (!sequence->ended) fill_mask(*sequence, mask, ahead);
      if (sequence->ended) mask[0] = 1;  // The device must draw something, though nobody reads it.
    }
  }
  Scheduler::settle(newest_step_, batch(0));
  runner_->submit_draws(newest_step_, masks_);
}

void EngineCore::fill_mask(Sequence& sequence, std::span<uint32_t> mask, int ahead) {
  try {
    sequence.filter.fill(sequence.tokens, mask, ahead);
  } catch (const Error& error) {
    scheduler_.fail(sequence, error.what());
  }
}

void EngineCore::record_fault(const DeviceError& error) {
  scheduler_.abandon_steps(error.what());
  in_flight_ = 0;
  ++device_faults_;
  healthy_ = false;
}

std::vector<std::vector<float>> EngineCore::logits(const std::vector<std::vector<Token>>& sequences,
                                                   int rows_per_step,
                                                   const std::vector<std::string>& adapters) {
  require(adapters.empty() || adapters.size() == sequences.size(),
          "there are {} sequences but {} adapter names", sequences.size(), adapters.size());
  std::vector<ForcedSequence> forced;
  for (size_t i = 0; i < sequences.size(); ++i) {
    check_token_ids(sequences[i], "a sequence", info_);
    forced.push_back({sequences[i], adapters.empty() ? nullptr : adapters_.find(adapters[i])});
  }

  const std::scoped_lock lock(step_mutex_);
  require(scheduler_.running() + scheduler_.waiting() == 0, "logits cannot be computed while requests run");
  try {
    if (in_flight_ > 0) collect();  // A step that was queued past a stop token.
    scheduler_.retire();
    publish_stats();
    return teacher_forced_logits(forced, rows_per_step, info_.vocab_size, *runner_, state_, adapters_);
  } catch (const DeviceError& error) {
    record_fault(error);
    publish_stats();
    throw;
  }
}

void EngineCore::publish_stats() {
  const int running = scheduler_.running();
  const StatePool::Usage pages = state_.usage();
  const std::scoped_lock lock(inbox_mutex_);
  stats_ = {.running = running,
            .waiting = scheduler_.waiting() + static_cast<int>(added_.size()),
            .pages_used = pages.total - pages.available,
            .pages_free = pages.available,
            .pages_total = pages.total,
            .preemptions = scheduler_.preemptions(),
            .device_faults = device_faults_,
            .healthy = healthy_};
  has_requests_ = !scheduler_.empty() || !added_.empty();
  has_work_ = scheduler_.has_work() || !added_.empty() || (has_requests_ && !orders_.empty());
}

bool EngineCore::has_work() const {
  const std::scoped_lock lock(inbox_mutex_);
  return has_work_;
}

EngineStats EngineCore::stats() const {
  const std::scoped_lock lock(inbox_mutex_);
  return stats_;
}

}  // namespace vdcores
