#include "engine/runner/loaded_model.h"

#include <algorithm>
#include <thread>

#include "engine/runner/kernels.h"
#include "engine/runner/sizing.h"
#include "engine/runner/weights_fit.h"
#include "engine/speculation/methods.h"
#include "ops/linear/linear.h"

namespace vdcores {

LoadedModel::LoadedModel(const ModelSource& source, const EngineOptions& options, Backend& backend)
    : backend_(backend),
      limits_(choose_step_limits(source.config, options, backend.is_gpu())),
      method_(open_draft_method(source, options, backend.is_gpu())),
      model_(served_model(source, options, backend.is_gpu(), method_.get())),
      weights_(reserve_weights(source, options)),
      adapters_(model_->projections, options, backend) {
  if (network_of(method_.get()) != nullptr) load_draft_network();
  fill_weights(source, options);
  if (!weights_.kept_in_bf16().empty()) keep_in_bf16(source, options);
  if (!programs_) allocate_state(source.config, options);
  report_idle_rules(facts(), options.on_notice);
  if (backend.is_gpu()) {
    backend.finish_compiling(options.on_compile);
    load_programs();
  }
  if (method_) acceptor_.emplace(backend, facts(), *sampler_);
}

DeviceWeights LoadedModel::reserve_weights(const ModelSource& source, const EngineOptions& options) {
  refuse_unless_weights_fit(source, options, *model_, network_of(method_.get()), backend_, limits_);
  begin_compiling(source.config, options);
  return DeviceWeights::reserve(model_->weights, *source.weights, backend_);
}

void LoadedModel::begin_compiling(const ModelConfig& config, const EngineOptions& options) {
  if (backend_.is_gpu())
    backend_.begin_compiling(kernels_of(config, model_, options, backend_.machine(), method_.get()));
}

void LoadedModel::load_draft_network() {
  DraftNetwork& draft = *network_of(method_.get());
  draft_weights_ =
      DeviceWeights::load(draft.weights(), *draft.files().weights, backend_, draft.files().other_tensors);
  for (const std::string& name : draft_weights_->kept_in_bf16()) draft.keep_in_bf16(name);
}

// Programs need only addresses, so a GPU's are built meanwhile, unless their kernels are still compiling. The
// host's memory counts as free until it is filled, so a CPU's pools are sized afterwards.
void LoadedModel::fill_weights(const ModelSource& source, const EngineOptions& options) {
  if (backend_.is_gpu()) allocate_state(source.config, options);
  std::jthread builder;
  if (backend_.is_gpu() && !backend_.is_compiling())
    builder = std::jthread([this](const std::stop_token& stop) {
      try {
        load_programs(stop);
      } catch (const std::exception&) {
        return;  // the constructor loads what is missing, and meets the error itself
      }
    });
  weights_.fill(*source.weights, options.on_progress);
  if (builder.joinable() && weights_.kept_in_bf16().empty()) builder.join();
}

// Those weights take more memory now, and other handlers.
void LoadedModel::keep_in_bf16(const ModelSource& source, const EngineOptions& options) {
  sampler_.reset();
  programs_.reset();
  state_.clear();
  sequence_memory_.reset();
  limits_ = choose_step_limits(source.config, options, backend_.is_gpu());

  const std::set<std::string>& kept = weights_.kept_in_bf16();
  for (const std::string& name : kept) model_->keep_in_bf16(name);
  if (options.on_notice)
    options.on_notice(fmt::format("Keeping {}{} in bf16, because fewer bits would change the answers.",
                                  *kept.begin(),
                                  kept.size() > 1 ? fmt::format(" and {} more", kept.size() - 1) : ""));
  begin_compiling(source.config, options);
  weights_.refill_in_bf16(*source.weights);
}

void LoadedModel::allocate_state(const ModelConfig& config, const EngineOptions& options) {
  const bool is_gpu = backend_.is_gpu(), poison = options.poison_buffers;
  limits_.device = backend_.description();
  limits_.weight_format = model_->main_format();
  limits_.adapter_slots = adapters_.slots();
  limits_.max_lora_rank = adapters_.max_rank();
  SequenceStates states = model_->states;
  if (const DraftNetwork* draft = network_of(method_.get())) {
    states.insert(states.end(), draft->states().begin(), draft->states().end());
    for (const auto& [name, values] : draft->literals()) add_literal(name, values);
  }
  choose_pool_sizes(config, states, options, backend_, limits_);
  if (method_) choose_speculation_limits(*model_, *method_, schedule_of(options), is_gpu, limits_);
  sequence_memory_.emplace(states, limits_, backend_, poison);
  for (const ir::Node& node : model_->graph.nodes)
    if (const auto* literal = node.as<ir::Literal>()) add_literal(node.name, literal->values);

  const StepTensors tensors(*model_, row_bucket(std::max(limits_.max_rows, kNarrowRows + 1), is_gpu),
                            row_bucket(limits_.max_samples(), is_gpu), method_.get());
  for (const auto& [name, layout] : tensors.for_drafts) add_state(name, layout, poison);
  if (tensors.tally.rows > 0) add_state(StepTensors::kTally, tensors.tally, false);
  add_state(StepTensors::kHidden, tensors.hidden, poison);
  std::byte* logits = add_state(StepTensors::kLogits, tensors.logits, poison);
  std::byte* chosen = add_state(StepTensors::kChosen, tensors.carried, false);

  const int drawable =
      options.tokenizer_size > 0 ? std::min(options.tokenizer_size, config.vocab) : config.vocab;
  ProgramFacts wanted{model_,
                      tensors,
                      backend_.machine(),
                      schedule_of(options),
                      sequence_memory_->counts(),
                      drawable,
                      adapters_.pool_tiles()};
  if (method_) wanted.speculate_with(*method_, limits_);
  programs_.emplace(backend_, std::move(wanted), [this](const Tensor& tensor) { return address_of(tensor); });
  sampler_.emplace(backend_,
                   Sampler::Source{tensors.logits, logits, chosen, drawable, method_ ? kDraftPlacesEnd : 0},
                   facts().schedule);
}

void LoadedModel::add_literal(const std::string& name, std::span<const float> values) {
  backend_.upload(add_state(name, {DType::kF32, 1, static_cast<int>(values.size())}, false), values.data(),
                  static_cast<int64_t>(values.size_bytes()));
}

std::byte* LoadedModel::add_state(const std::string& name, const Layout& layout, bool poison) {
  std::byte* address = (state_[name] = backend_.allocate(layout.bytes())).get();
  if (poison) backend_.fill(address, 0xFF, layout.bytes());
  return address;
}

void LoadedModel::load_programs(const std::stop_token& stop) {
  sampler_->load_all();
  programs_->load_all(limits_.max_rows, limits_.max_samples(), stop);
}

std::byte* LoadedModel::address_of(const Tensor& tensor) const {
  if (std::byte* pool = adapters_.find(tensor.name)) return pool;
  if (std::byte* state = sequence_memory_->find(tensor.name)) return state;
  std::byte* weight = weights_.find(tensor.name);
  if (weight == nullptr && draft_weights_) weight = draft_weights_->find(tensor.name);
  return weight != nullptr ? weight : state(tensor.name);
}

}  // namespace vdcores
