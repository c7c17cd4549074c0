#include "engine/runner/device_runner.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>
#include <utility>

#include "engine/runner/loaded_model.h"
#include "engine/runner/sizing.h"
#include "engine/runner/step_writer.h"
#include "ops/backends/backends.h"
#include "ops/plugin.h"

namespace vdcores {
namespace {

class DeviceRunner final : public Runner {
 public:
  DeviceRunner(const ModelSource& model, const EngineOptions& options, std::unique_ptr<Backend> backend);
  ~DeviceRunner() override { abandon_steps(); }

  const RunnerLimits& limits() const override { return model_.limits(); }
  DraftMethod* draft_method() const override { return model_.draft_method(); }
  void submit(const Step& step) override;
  void submit_draws(const Step& step, std::span<const uint32_t> masks) override;
  std::span<const Sample> collect() override;
  StepTime step_time() const override { return step_time_; }
  void read_logits(int sample, std::span<float> logits) override;

  AdapterHandle register_adapter(const std::string& folder) override {
    require(!plugin().changes_models, "the adapter '{}' cannot be used while a plugin replaces operators",
            folder);
    return model_.adapters().register_adapter(
        folder, [this](int rank) { model_.programs().load_for_adapters(rank); });
  }
  void begin_load(AdapterHandle adapter, int slot) override { model_.adapters().begin_load(adapter, slot); }
  bool is_loaded(int slot) override { return model_.adapters().is_loaded(slot); }
  void unregister(AdapterHandle adapter) override { model_.adapters().unregister(adapter); }

  void set_schedule(const std::string& schedule) override {
    model_.programs().set_schedule(schedule_of({.schedule = schedule, .deterministic = deterministic_}));
    model_.sampler().set_schedule(facts().schedule);
  }
  int64_t bytes_per_step(std::span<const int> contexts) const override;
  std::optional<ExpertUse> take_expert_use(int rows) override;
  void forget_expert_use() override;
  int64_t bytes_per_draft(int drafts) const override;
  double read_roof_ms(int64_t bytes) override { return backend_->read_roof_ms(bytes); }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int kMostRunsOfStep = kMaxSpeculativeTokens + 8;

  /// Where the device leaves one step's results.
  struct Results {
    Buffer tokens, logprobs;  // of the greedy choice
    Buffer outcomes;          // of the sampler
    Buffer accepting;         // `Acceptor::Outcomes`
  };
  struct PendingStep {
    const Results* results = nullptr;
    int samples = 0;
    bool uses_sampler = false;
    // So many runs have ended, from the first on, when it begins, when the model's own begin and end, and
    // when its results are there.
    int64_t runs_before = 0, runs_before_model = 0, runs_with_model = 0, runs = 0;
    Clock::time_point queued_at;
  };

  const ProgramFacts& facts() const { return model_.facts(); }
  int64_t runs_launched() const { return runs_ended_ + backend_->in_flight(); }
  int64_t runs_prepared() const { return runs_launched() + std::ssize(held_back_); }
  const int32_t* placed_table(int patched_at) const;
  void launch(const ProgramKey& key, const LoadedProgram& program, int patched_at = kNone);
  void launch_held_back();
  void make_room_for_run();
  void wait_for_run();
  void queue_draws(const Step& step, std::span<const uint32_t> masks);
  StepTime time_of(const PendingStep& step) const;
  [[noreturn]] void fail(const std::exception& cause);
  void abandon_steps() noexcept;

  std::unique_ptr<Backend> backend_;
  bool deterministic_;
  LoadedModel model_;
  Speculator speculator_{draft_method(), model_.programs(), backend_->is_gpu()};
  std::array<Results, kMaxStepsInFlight> results_;
  std::deque<PendingStep> pending_;
  // The end of a round, from accepting on, waits here for the next step, whose tables it is to patch.
  std::vector<PreparedRun> held_back_;
  PatchedTables patched_;  // of the newest step
  const int32_t* placed_tables_ = nullptr;
  int64_t runs_ended_ = 0;
  std::array<Clock::time_point, kMaxStepsInFlight * kMostRunsOfStep> ended_at_;  // a ring, by that count
  StepTime step_time_;
  uint64_t submitted_ = 0;
  StepTable table_;
  std::vector<Sample> samples_;
};

DeviceRunner::DeviceRunner(const ModelSource& model, const EngineOptions& options,
                           std::unique_ptr<Backend> backend)
    : backend_(std::move(backend)), deterministic_(options.deterministic), model_(model, options, *backend_) {
  Backend::Options run_options{.poison = options.poison_buffers};
  if (options.device_timeout_s > 0)
    run_options.deadline =
        std::chrono::microseconds(static_cast<int64_t>(std::min(options.device_timeout_s, 1e6) * 1e6));
  backend_->set_options(run_options);

  const StepTensors& tensors = facts().tensors;
  for (Results& results : results_)
    results = {backend_->allocate_results(tensors.chosen.bytes()),
               backend_->allocate_results(tensors.logprobs.bytes()), model_.sampler().allocate_outcomes(),
               backend_->allocate_results(sizeof(Acceptor::Outcomes))};
}

const int32_t* DeviceRunner::placed_table(int patched_at) const {
  return patched_at == kNone ? nullptr : placed_tables_ + patched_at;
}

void DeviceRunner::launch(const ProgramKey& key, const LoadedProgram& program, int patched_at) {
  PendingStep& step = pending_.back();
  Launch launch{.table = table_.words(), .placed_table = placed_table(patched_at)};
  if (key.stage != Stage::kLayers)
    launch.arguments = {step.results->tokens.get(), step.results->logprobs.get()};
  make_room_for_run();
  backend_->launch(program.executable, launch);
}

void DeviceRunner::launch_held_back() {
  for (const PreparedRun& run : std::exchange(held_back_, {})) {
    make_room_for_run();
    backend_->launch(run.executable, {.table = run.table.words(),
                                      .arguments = run.arguments,
                                      .placed_table = placed_table(run.patched_at)});
  }
}

// Only rounds of a network have more runs than a back end queues.
void DeviceRunner::make_room_for_run() {
  if (backend_->in_flight() == Backend::kMaxInFlight) wait_for_run();
}

void DeviceRunner::wait_for_run() {
  backend_->wait();
  ended_at_[++runs_ended_ % ended_at_.size()] = Clock::now();
}

void DeviceRunner::queue_draws(const Step& step, std::span<const uint32_t> masks) {
  PendingStep& pending = pending_.back();
  if (pending.uses_sampler) {
    model_.sampler().prepare(step);
    make_room_for_run();
    model_.sampler().launch(masks, pending.results->outcomes.get());
  }
  pending.runs_with_model = runs_launched();
  if (draft_method() != nullptr) {
    if (auto accepting = model_.acceptor().prepare(step, pending.results->accepting.get()))
      held_back_.push_back(std::move(*accepting));
    std::ranges::move(speculator_.after(step), std::back_inserter(held_back_));
  }
  pending.runs = runs_prepared();
  if (step.longest_draft() == 0) launch_held_back();
}

void DeviceRunner::submit(const Step& step) {
  try {
    const bool is_gpu = backend_->is_gpu();
    const DraftMethod* method = draft_method();
    StepWriter writer(facts(), step, is_gpu, &model_.adapters());
    const int64_t runs_before = runs_prepared();
    patched_.clear();
    PendingStep& pending =
        pending_.emplace_back(PendingStep{.results = &results_[submitted_++ % kMaxStepsInFlight],
                                          .samples = writer.samples(),
                                          .uses_sampler = needs_sampler(step)});
    if (method != nullptr)
      std::ranges::move(speculator_.before(step, patched_), std::back_inserter(held_back_));
    const LoadedProgram& layers = model_.programs().get(writer.layers_key());
    writer.write_layers(layers.format, table_);
    const int patched_at = writer.patch_layers(layers.format, table_, patched_);
    if (!patched_.words().empty()) {
      require(runs_launched() < runs_before,
              "a step has unsettled sequences, but follows no drafts in flight");
      placed_tables_ = model_.acceptor().add_patches(patched_, held_back_.front());
    }
    pending.runs_before = runs_before, pending.runs_before_model = runs_prepared();
    pending.queued_at = Clock::now();
    launch_held_back();
    model_.sequence_memory().prepare_blocks(step);
    launch(writer.layers_key(), layers, patched_at);
    model_.sequence_memory().save_blocks(step);
    if (writer.needs_head()) {
      const LoadedProgram& head = model_.programs().get(writer.head_key());
      writer.write_head(head.format, table_);
      launch(writer.head_key(), head);
    }
    if (!step.draws_later) queue_draws(step, {});
  } catch (const std::exception& error) {
    fail(error);
  }
}

void DeviceRunner::submit_draws(const Step& step, std::span<const uint32_t> masks) {
  try {
    queue_draws(step, masks);
  } catch (const std::exception& error) {
    fail(error);
  }
}

std::span<const Sample> DeviceRunner::collect() {
  const PendingStep step = pending_.front();
  pending_.pop_front();
  try {
    if (runs_launched() < step.runs) launch_held_back();
    while (runs_ended_ < step.runs) wait_for_run();
  } catch (const std::exception& error) {
    fail(error);
  }
  if (backend_->is_gpu()) step_time_ = time_of(step);  // a CPU's time depends on what else it runs
  samples_.resize(step.samples);
  const auto& accepting = *reinterpret_cast<const Acceptor::Outcomes*>(step.results->accepting.get());
  for (int index = 0; index < step.samples; ++index) {
    const auto [logprob, log_total] = *reinterpret_cast<const Pair*>(
        step.results->logprobs.get() + facts().tensors.logprobs.offset(index, 0));
    samples_[index] =
        step.uses_sampler
            ? Sampler::read(step.results->outcomes.get(), index, log_total)
            : Sample{reinterpret_cast<const Token*>(step.results->tokens.get())[index], logprob};
    samples_[index].accepted = accepting.accepted[index];
    samples_[index].matched = accepting.matched[index];
  }
  return samples_;
}

StepTime DeviceRunner::time_of(const PendingStep& step) const {
  const auto seconds = [&](int64_t from, int64_t to) {
    const auto at = [&](int64_t runs) {
      return std::max(step.queued_at, ended_at_[runs % ended_at_.size()]);
    };
    return std::chrono::duration<float>(at(to) - at(from)).count();
  };
  return {seconds(step.runs_before, step.runs), seconds(step.runs_before_model, step.runs_with_model)};
}

// Whatever the cause, the steps in flight are lost, and only a `DeviceError` tells the engine so.
void DeviceRunner::fail(const std::exception& cause) {
  abandon_steps();
  throw DeviceError(cause.what());
}

void DeviceRunner::abandon_steps() noexcept {
  pending_.clear();
  held_back_.clear();
  try {
    while (backend_->in_flight() > 0) backend_->wait();
  } catch (const std::exception&) {
    return;  // a failed wait drops the other runs too
  }
}

void DeviceRunner::read_logits(int sample, std::span<float> logits) {
  backend_->download(logits.data(),
                     model_.state(StepTensors::kLogits) + facts().tensors.logits.offset(sample, 0),
                     static_cast<int64_t>(logits.size_bytes()));
}

int64_t DeviceRunner::bytes_per_step(std::span<const int> contexts) const {
  int64_t bytes = model_.served().streamed_bytes(0);
  for (const SequenceState& state : model_.served().states)
    for (const int context : contexts) {
      const int positions = state.window > 0 ? std::min(context, state.window) : context;
      const int rows = state.kind == SequenceState::Kind::kBlock ? state.rows : positions;
      bytes += int64_t{rows} * state.cols * size_of(state.dtype);
    }
  return bytes;
}

std::optional<ExpertUse> DeviceRunner::take_expert_use(int rows) {
  const std::vector<Mixture> mixtures = mixtures_of(model_.served().graph);
  if (mixtures.empty()) return {};
  const Layout& layout = facts().tensors.tally;
  const std::byte* tally = model_.state(StepTensors::kTally);
  ExpertUse use;
  for (int layer = 0; const Mixture& mixture : mixtures) {
    struct {
      uint32_t distinct = 0, steps = 0;
    } counted;
    backend_->download(&counted, tally + layout.offset(layer++, 0), sizeof counted);
    const double distinct = static_cast<double>(counted.distinct) / std::max(counted.steps, 1U);
    use.distinct += distinct / layout.rows;
    use.uniform += mixture.distinct_if_uniform(rows) / layout.rows;
    use.bytes += std::llround(distinct * static_cast<double>(mixture.expert_bytes));
  }
  forget_expert_use();
  return use;
}

void DeviceRunner::forget_expert_use() {
  if (const Layout& tally = facts().tensors.tally; tally.rows > 0)
    backend_->fill_in_order(model_.state(StepTensors::kTally), 0, tally.bytes());
}

int64_t DeviceRunner::bytes_per_draft(int drafts) const {
  return draft_method() != nullptr ? bytes_of_drafting(model_.served(), *draft_method(), drafts) : 0;
}

}  // namespace

std::unique_ptr<Runner> make_runner(const ModelSource& model, const EngineOptions& options,
                                    std::unique_ptr<Backend> backend) {
  schedule_of(options).narrowed(backend->machine());  // refuses a bad one before the weights load
  return std::make_unique<DeviceRunner>(model, options, std::move(backend));
}

std::unique_ptr<Runner> make_runner(const ModelSource& model, const EngineOptions& options) {
  const int threads = choose_threads(model.config, options);
  return make_runner(model, options, open_device(options.device, threads, options.on_notice));
}

}  // namespace vdcores
