#include "engine/runner/device_runner.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "engine/runner/adapter_slots.h"
#include "engine/runner/kernels.h"
#include "engine/runner/program_cache.h"
#include "engine/runner/sampler.h"
#include "engine/runner/sizing.h"
#include "engine/runner/speculator.h"
#include "engine/runner/state_memory.h"
#include "engine/runner/step_writer.h"
#include "engine/runner/weights_fit.h"
#include "engine/speculation/methods.h"
#include "ops/backends/backends.h"
#include "ops/linear/linear.h"
#include "ops/plugin.h"

namespace vdcores {
namespace {

class DeviceRunner final : public Runner {
 public:
  DeviceRunner(const ModelSource& model, const EngineOptions& options, std::unique_ptr<Backend> backend);
  ~DeviceRunner() override { abandon_steps(); }

  const RunnerLimits& limits() const override { return limits_; }
  DraftMethod* draft_method() const override { return method_.get(); }
  void submit(const Step& step) override;
  void submit_masks(std::span<const uint32_t> masks) override;
  std::span<const Sample> collect() override;
  void read_logits(int sample, std::span<float> logits) override;

  AdapterHandle register_adapter(const std::string& folder) override {
    require(!plugin().changes_models, "the adapter '{}' cannot be used while a plugin replaces operators",
            folder);
    return adapters_.register_adapter(folder, [this](int rank) { programs_->load_for_adapters(rank); });
  }
  void begin_load(AdapterHandle adapter, int slot) override { adapters_.begin_load(adapter, slot); }
  bool is_loaded(int slot) override { return adapters_.is_loaded(slot); }
  void unregister(AdapterHandle adapter) override { adapters_.unregister(adapter); }

  void set_schedule(const std::string& schedule) override {
    programs_->set_schedule(schedule_of({.schedule = schedule, .deterministic = deterministic_}));
    sampler_->set_schedule(facts().schedule);
  }
  int64_t bytes_per_step(std::span<const int> contexts) const override;
  std::optional<ExpertUse> take_expert_use(int rows) override;
  void forget_expert_use() override;
  int64_t bytes_per_draft(int drafts) const override;
  double read_roof_ms(int64_t bytes) override { return backend_->read_roof_ms(bytes); }

 private:
  /// Where the device leaves one step's results.
  struct Results {
    Buffer tokens, logprobs;  // of the greedy choice
    Buffer outcomes;          // of the sampler
    Buffer accepted;
  };
  struct PendingStep {
    const Results* results = nullptr;
    int samples = 0;
    int64_t runs = 0;  // so many have ended, from the first on, when its results are there
    bool uses_sampler = false;
  };

  const ProgramFacts& facts() const { return programs_->facts(); }
  DeviceWeights load_weights(const ModelSource& model, const EngineOptions& options);
  void load_draft_network();
  void add_literal(const std::string& name, std::span<const float> values);
  std::byte* add_state(const std::string& name, const Layout& layout, bool poison);
  std::byte* address_of(const Tensor& tensor) const;
  void launch(const ProgramKey& key, const LoadedProgram& program);
  void launch(const PreparedRun& run);
  void make_room_for_run();
  void wait_for_run();
  void finish_step(std::span<const uint32_t> masks);
  [[noreturn]] void fail(const std::exception& cause);
  void abandon_steps() noexcept;

  std::unique_ptr<Backend> backend_;
  bool deterministic_;
  RunnerLimits limits_;
  std::shared_ptr<DraftMethod> method_;
  std::shared_ptr<ServedModel> model_;
  DeviceWeights weights_;
  std::optional<DeviceWeights> draft_weights_;
  AdapterSlots adapters_;
  std::optional<StateMemory> sequence_memory_;
  std::map<std::string, Buffer> state_;  // what is not a sequence's
  const std::byte* empty_tally_ = nullptr;
  std::array<Results, kMaxStepsInFlight> results_;
  std::optional<ProgramCache> programs_;
  std::optional<Sampler> sampler_;
  std::optional<Acceptor> acceptor_;
  std::deque<PendingStep> pending_;
  // Of the newest step, for when its masks have come.
  std::optional<PreparedRun> accepting_;
  std::vector<PreparedRun> following_;
  int64_t runs_ended_ = 0;
  uint64_t submitted_ = 0;
  StepTable table_;
  std::vector<Sample> samples_;
};

DeviceRunner::DeviceRunner(const ModelSource& model, const EngineOptions& options,
                           std::unique_ptr<Backend> backend)
    : backend_(std::move(backend)),
      deterministic_(options.deterministic),
      limits_(choose_step_limits(model.config, options, backend_->is_gpu())),
      method_(open_draft_method(model, options, backend_->is_gpu())),
      model_(served_model(model, options, backend_->is_gpu(), method_.get())),
      weights_(load_weights(model, options)),
      adapters_(model_->projections, options, *backend_) {
  const ModelConfig& config = model.config;
  const bool is_gpu = backend_->is_gpu(), poison = options.poison_buffers;
  Backend::Options run_options{.poison = poison};
  if (options.device_timeout_s > 0)
    run_options.deadline =
        std::chrono::microseconds(static_cast<int64_t>(std::min(options.device_timeout_s, 1e6) * 1e6));
  backend_->set_options(run_options);

  limits_.device = backend_->description();
  limits_.weight_format = model_->main_format();
  limits_.adapter_slots = adapters_.slots();
  limits_.max_lora_rank = adapters_.max_rank();
  SequenceStates states = model_->states;
  if (const DraftNetwork* draft = network_of(method_.get())) {
    load_draft_network();
    states.insert(states.end(), draft->states().begin(), draft->states().end());
  }
  choose_pool_sizes(config, states, options, *backend_, limits_);
  if (method_) choose_speculation_limits(*model_, *method_, schedule_of(options), is_gpu, limits_);
  sequence_memory_.emplace(states, limits_, *backend_, poison);
  for (const ir::Node& node : model_->graph.nodes)
    if (const auto* literal = node.as<ir::Literal>()) add_literal(node.name, literal->values);

  const StepTensors tensors(*model_, row_bucket(std::max(limits_.max_rows, kNarrowRows + 1), is_gpu),
                            row_bucket(limits_.max_samples(), is_gpu), method_.get());
  for (const auto& [name, layout] : tensors.for_drafts) add_state(name, layout, poison);
  if (tensors.tally.rows > 0) {
    add_state(StepTensors::kTally, tensors.tally, false);
    empty_tally_ = add_state(std::string(StepTensors::kTally) + ".empty", tensors.tally, false);
  }
  add_state(StepTensors::kHidden, tensors.hidden, poison);
  std::byte* logits = add_state(StepTensors::kLogits, tensors.logits, poison);
  std::byte* chosen = add_state(StepTensors::kChosen, tensors.carried, false);

  const int drawable =
      options.tokenizer_size > 0 ? std::min(options.tokenizer_size, config.vocab) : config.vocab;
  programs_.emplace(*backend_,
                    ProgramFacts{model_, tensors, backend_->machine(), schedule_of(options),
                                 sequence_memory_->counts(), drawable, adapters_.pool_tiles(),
                                 limits_.max_verified_rows, method_ ? method_->traits().network : nullptr},
                    [this](const Tensor& tensor) { return address_of(tensor); });
  report_idle_rules(facts(), options.on_notice);
  sampler_.emplace(*backend_,
                   Sampler::Source{tensors.logits, logits, chosen, drawable, method_ ? kDraftPlacesEnd : 0},
                   facts().schedule);
  for (Results& results : results_)
    results = {backend_->allocate_results(tensors.chosen.bytes()),
               backend_->allocate_results(tensors.logprobs.bytes()), sampler_->allocate_outcomes(),
               backend_->allocate_results(tensors.chosen.bytes())};
  if (is_gpu) {
    backend_->finish_compiling(options.on_compile);
    programs_->load_all(limits_.max_rows, limits_.max_samples());
    sampler_->load_all();
  }
  if (method_) acceptor_.emplace(*backend_, facts(), *sampler_);
}

// Kernels compile meanwhile.
DeviceWeights DeviceRunner::load_weights(const ModelSource& model, const EngineOptions& options) {
  const auto begin_compiling = [&] {
    if (backend_->is_gpu())
      backend_->begin_compiling(
          kernels_of(model.config, model_, options, backend_->machine(), method_.get()));
  };
  refuse_unless_weights_fit(model, options, *model_, *backend_);
  begin_compiling();
  DeviceWeights weights(model_->weights, *model.weights, *backend_, options.on_progress);
  const std::set<std::string>& kept = weights.kept_in_bf16();
  if (kept.empty()) return weights;
  for (const std::string& name : kept) model_->keep_in_bf16(name);
  if (options.on_notice)
    options.on_notice(fmt::format("Keeping {}{} in bf16, because packed12 would change the answers.",
                                  *kept.begin(),
                                  kept.size() > 1 ? fmt::format(" and {} more", kept.size() - 1) : ""));
  begin_compiling();
  return weights;
}

void DeviceRunner::load_draft_network() {
  DraftNetwork& draft = *network_of(method_.get());
  draft_weights_.emplace(draft.weights(), *draft.files().weights, *backend_, nullptr,
                         draft.files().other_tensors);
  for (const std::string& name : draft_weights_->kept_in_bf16()) draft.keep_in_bf16(name);
  for (const auto& [name, values] : draft.literals()) add_literal(name, values);
}

void DeviceRunner::add_literal(const std::string& name, std::span<const float> values) {
  backend_->upload(add_state(name, {DType::kF32, 1, static_cast<int>(values.size())}, false), values.data(),
                   static_cast<int64_t>(values.size_bytes()));
}

std::byte* DeviceRunner::add_state(const std::string& name, const Layout& layout, bool poison) {
  std::byte* address = (state_[name] = backend_->allocate(layout.bytes())).get();
  if (poison) backend_->fill(address, 0xFF, layout.bytes());
  return address;
}

std::byte* DeviceRunner::address_of(const Tensor& tensor) const {
  if (std::byte* pool = adapters_.find(tensor.name)) return pool;
  if (std::byte* state = sequence_memory_->find(tensor.name)) return state;
  std::byte* weight = weights_.find(tensor.name);
  if (weight == nullptr && draft_weights_) weight = draft_weights_->find(tensor.name);
  return weight != nullptr ? weight : state_.at(tensor.name).get();
}

void DeviceRunner::launch(const ProgramKey& key, const LoadedProgram& program) {
  PendingStep& step = pending_.back();
  Launch launch{table_.words()};
  if (key.stage != Stage::kLayers)
    launch.arguments = {step.results->tokens.get(), step.results->logprobs.get()};
  make_room_for_run();
  backend_->launch(program.executable, launch);
}

void DeviceRunner::launch(const PreparedRun& run) {
  make_room_for_run();
  backend_->launch(run.executable, {run.table.words(), run.arguments});
}

// Only a round with a long draft has more runs than a back end queues.
void DeviceRunner::make_room_for_run() {
  if (backend_->in_flight() == Backend::kMaxInFlight) wait_for_run();
}

void DeviceRunner::wait_for_run() {
  backend_->wait();
  ++runs_ended_;
}

// The host takes the results while the draft network follows the step.
void DeviceRunner::finish_step(std::span<const uint32_t> masks) {
  PendingStep& step = pending_.back();
  if (step.uses_sampler) {
    make_room_for_run();
    sampler_->launch(masks, step.results->outcomes.get());
  }
  if (accepting_) launch(*std::exchange(accepting_, {}));
  step.runs = runs_ended_ + backend_->in_flight();
  for (const PreparedRun& run : following_) launch(run);
  following_.clear();
}

void DeviceRunner::submit(const Step& step) {
  try {
    const bool is_gpu = backend_->is_gpu();
    StepWriter writer(facts(), step, is_gpu, &adapters_);
    PendingStep& pending =
        pending_.emplace_back(PendingStep{.results = &results_[submitted_++ % kMaxStepsInFlight],
                                          .samples = writer.samples(),
                                          .uses_sampler = needs_sampler(step)});
    if (method_)
      for (const DraftPass& pass : method_->before(step))
        launch(prepare_draft_pass(pass, *programs_, is_gpu));
    const LoadedProgram& layers = programs_->get(writer.layers_key());
    writer.write_layers(layers.format, table_);
    sequence_memory_->prepare_blocks(step);
    launch(writer.layers_key(), layers);
    sequence_memory_->save_blocks(step);
    if (writer.needs_head()) {
      const LoadedProgram& head = programs_->get(writer.head_key());
      writer.write_head(head.format, table_);
      launch(writer.head_key(), head);
    }
    if (pending.uses_sampler) sampler_->prepare(step);
    if (method_) {
      if (step.longest_draft() > 0) accepting_ = acceptor_->prepare(step, pending.results->accepted.get());
      for (const DraftPass& pass : method_->after(step))
        following_.push_back(prepare_draft_pass(pass, *programs_, is_gpu));
    }
    if (!step.has_masks) finish_step({});
  } catch (const std::exception& error) {
    fail(error);
  }
}

void DeviceRunner::submit_masks(std::span<const uint32_t> masks) {
  try {
    finish_step(masks);
  } catch (const std::exception& error) {
    fail(error);
  }
}

std::span<const Sample> DeviceRunner::collect() {
  const PendingStep step = pending_.front();
  pending_.pop_front();
  try {
    while (runs_ended_ < step.runs) wait_for_run();
  } catch (const std::exception& error) {
    fail(error);
  }
  samples_.resize(step.samples);
  for (int index = 0; index < step.samples; ++index) {
    const auto [logprob, log_total] = *reinterpret_cast<const Pair*>(
        step.results->logprobs.get() + facts().tensors.logprobs.offset(index, 0));
    samples_[index] =
        step.uses_sampler
            ? Sampler::read(step.results->outcomes.get(), index, log_total)
            : Sample{reinterpret_cast<const Token*>(step.results->tokens.get())[index], logprob};
    samples_[index].accepted = reinterpret_cast<const int32_t*>(step.results->accepted.get())[index];
  }
  return samples_;
}

// Whatever the cause, the steps in flight are lost, and only a `DeviceError` tells the engine so.
void DeviceRunner::fail(const std::exception& cause) {
  abandon_steps();
  throw DeviceError(cause.what());
}

void DeviceRunner::abandon_steps() noexcept {
  pending_.clear();
  accepting_.reset();
  following_.clear();
  try {
    while (backend_->in_flight() > 0) backend_->wait();
  } catch (const std::exception&) {
    return;  // a failed wait drops the other runs too
  }
}

void DeviceRunner::read_logits(int sample, std::span<float> logits) {
  backend_->download(logits.data(),
                     state_.at(StepTensors::kLogits).get() + facts().tensors.logits.offset(sample, 0),
                     static_cast<int64_t>(logits.size_bytes()));
}

int64_t DeviceRunner::bytes_per_step(std::span<const int> contexts) const {
  int64_t bytes = model_->streamed_bytes(0);
  for (const SequenceState& state : model_->states)
    for (const int context : contexts) {
      const int positions = state.window > 0 ? std::min(context, state.window) : context;
      const int rows = state.kind == SequenceState::Kind::kBlock ? state.rows : positions;
      bytes += int64_t{rows} * state.cols * size_of(state.dtype);
    }
  return bytes;
}

std::optional<ExpertUse> DeviceRunner::take_expert_use(int rows) {
  const std::vector<Mixture> mixtures = mixtures_of(model_->graph);
  if (mixtures.empty()) return {};
  const Layout& layout = facts().tensors.tally;
  std::byte* tally = state_.at(StepTensors::kTally).get();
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
  backend_->fill(tally, 0, layout.bytes());
  return use;
}

void DeviceRunner::forget_expert_use() {
  if (empty_tally_ != nullptr)
    backend_->copy_in_order(state_.at(StepTensors::kTally).get(), empty_tally_,
                            facts().tensors.tally.bytes());
}

int64_t DeviceRunner::bytes_per_draft(int drafts) const {
  return method_ ? bytes_of_drafting(*model_, *method_, drafts) : 0;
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
