#include "engine/runner/device_runner.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "engine/runner/adapter_slots.h"
#include "engine/runner/kernels.h"
#include "engine/runner/program_cache.h"
#include "engine/runner/sampler.h"
#include "engine/runner/sizing.h"
#include "engine/runner/state_memory.h"
#include "engine/runner/step_writer.h"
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
  double read_roof_ms(int64_t bytes) override { return backend_->read_roof_ms(bytes); }

 private:
  /// Where the device leaves one step's results.
  struct Results {
    Buffer tokens, logprobs;  // of the greedy choice
    Buffer outcomes;          // of the sampler
  };
  struct PendingStep {
    const Results* results = nullptr;
    int samples = 0;
    int launches = 0;
    bool uses_sampler = false;
  };

  const ProgramFacts& facts() const { return programs_->facts(); }
  DeviceWeights load_weights(const ModelSource& model, const EngineOptions& options);
  std::byte* add_state(const std::string& name, const Layout& layout, bool poison);
  std::byte* address_of(const Tensor& tensor) const;
  void launch(const ProgramKey& key, const LoadedProgram& program);
  void launch_sampler(std::span<const uint32_t> masks);
  [[noreturn]] void fail(const std::exception& cause);
  void abandon_steps() noexcept;

  std::unique_ptr<Backend> backend_;
  bool deterministic_;
  RunnerLimits limits_;
  std::shared_ptr<ServedModel> model_;
  DeviceWeights weights_;
  AdapterSlots adapters_;
  std::optional<StateMemory> sequence_memory_;
  std::map<std::string, Buffer> state_;  // what is not a sequence's
  std::array<Results, kMaxStepsInFlight> results_;
  std::optional<ProgramCache> programs_;
  std::optional<Sampler> sampler_;
  std::deque<PendingStep> pending_;
  uint64_t submitted_ = 0;
  StepTable table_;
  std::vector<Sample> samples_;
};

DeviceRunner::DeviceRunner(const ModelSource& model, const EngineOptions& options,
                           std::unique_ptr<Backend> backend)
    : backend_(std::move(backend)),
      deterministic_(options.deterministic),
      limits_(choose_step_limits(model.config, options, backend_->is_gpu())),
      model_(served_model(model, options, backend_->is_gpu())),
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
  choose_pool_sizes(config, model_->states, options, *backend_, limits_);
  sequence_memory_.emplace(model_->states, limits_, *backend_, poison);
  for (const ir::Node& node : model_->graph.nodes)
    if (const auto* literal = node.as<ir::Literal>())
      backend_->upload(add_state(node.name, node.layout, false), literal->values.data(),
                       node.layout.cols * int64_t{sizeof(float)});

  const StepTensors tensors(*model_, row_bucket(std::max(limits_.max_rows, kNarrowRows + 1), is_gpu),
                            row_bucket(limits_.max_sequences, is_gpu));
  add_state(StepTensors::kHidden, tensors.hidden, poison);
  std::byte* logits = add_state(StepTensors::kLogits, tensors.logits, poison);
  std::byte* chosen = add_state(StepTensors::kChosen, tensors.carried, false);

  const int drawable =
      options.tokenizer_size > 0 ? std::min(options.tokenizer_size, config.vocab) : config.vocab;
  programs_.emplace(*backend_,
                    ProgramFacts{model_, tensors, backend_->machine(), schedule_of(options),
                                 sequence_memory_->counts(), drawable, adapters_.pool_tiles()},
                    [this](const Tensor& tensor) { return address_of(tensor); });
  report_idle_rules(facts(), options.on_notice);
  sampler_.emplace(*backend_, Sampler::Source{tensors.logits, logits, chosen, drawable}, facts().schedule);
  for (Results& results : results_)
    results = {backend_->allocate_results(tensors.chosen.bytes()),
               backend_->allocate_results(tensors.logprobs.bytes()), sampler_->allocate_outcomes()};
  if (is_gpu) {
    backend_->finish_compiling(options.on_compile);
    programs_->load_all(limits_.max_rows, limits_.max_sequences);
    sampler_->load_all();
  }
}

// Kernels compile meanwhile.
DeviceWeights DeviceRunner::load_weights(const ModelSource& model, const EngineOptions& options) {
  const auto begin_compiling = [&] {
    if (backend_->is_gpu())
      backend_->begin_compiling(kernels_of(model.config, model_, options, backend_->machine()));
  };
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

std::byte* DeviceRunner::add_state(const std::string& name, const Layout& layout, bool poison) {
  std::byte* address = (state_[name] = backend_->allocate(layout.bytes())).get();
  if (poison) backend_->fill(address, 0xFF, layout.bytes());
  return address;
}

std::byte* DeviceRunner::address_of(const Tensor& tensor) const {
  if (std::byte* pool = adapters_.find(tensor.name)) return pool;
  if (std::byte* state = sequence_memory_->find(tensor.name)) return state;
  std::byte* weight = weights_.find(tensor.name);
  return weight != nullptr ? weight : state_.at(tensor.name).get();
}

void DeviceRunner::launch(const ProgramKey& key, const LoadedProgram& program) {
  PendingStep& step = pending_.back();
  Launch launch{table_.words()};
  if (key.stage != Stage::kLayers)
    launch.arguments = {step.results->tokens.get(), step.results->logprobs.get()};
  backend_->launch(program.executable, launch);
  ++step.launches;
}

void DeviceRunner::launch_sampler(std::span<const uint32_t> masks) {
  PendingStep& step = pending_.back();
  sampler_->launch(masks, step.results->outcomes.get());
  step.uses_sampler = true;
  ++step.launches;
}

void DeviceRunner::submit(const Step& step) {
  try {
    StepWriter writer(facts(), step, backend_->is_gpu(), &adapters_);
    pending_.push_back({&results_[submitted_++ % kMaxStepsInFlight], writer.samples()});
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
    if (!needs_sampler(step)) return;
    sampler_->prepare(step);
    if (!step.has_masks) launch_sampler({});
  } catch (const std::exception& error) {
    fail(error);
  }
}

void DeviceRunner::submit_masks(std::span<const uint32_t> masks) {
  try {
    launch_sampler(masks);
  } catch (const std::exception& error) {
    fail(error);
  }
}

std::span<const Sample> DeviceRunner::collect() {
  const PendingStep step = pending_.front();
  pending_.pop_front();
  try {
    for (int launch = 0; launch < step.launches; ++launch) backend_->wait();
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
  int64_t bytes = model_->streamed_bytes();
  for (const SequenceState& state : model_->states)
    for (const int context : contexts) {
      const int positions = state.window > 0 ? std::min(context, state.window) : context;
      const int rows = state.kind == SequenceState::Kind::kBlock ? state.rows : positions;
      bytes += int64_t{rows} * state.cols * size_of(state.dtype);
    }
  return bytes;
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
