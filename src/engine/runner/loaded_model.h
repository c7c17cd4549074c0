#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "engine/runner/acceptor.h"
#include "engine/runner/adapter_slots.h"
#include "engine/runner/program_cache.h"
#include "engine/runner/sampler.h"
#include "engine/runner/speculator.h"
#include "engine/runner/state_memory.h"
#include "models/weights.h"

namespace vdcores {

/// A model on a device, with all that its steps need: weights, state and programs.
class LoadedModel {
 public:
  LoadedModel(const ModelSource& source, const EngineOptions& options, Backend& backend);

  const ServedModel& served() const { return *model_; }
  const RunnerLimits& limits() const { return limits_; }
  const ProgramFacts& facts() const { return programs_->facts(); }
  DraftMethod* draft_method() const { return method_.get(); }

  AdapterSlots& adapters() { return adapters_; }
  StateMemory& sequence_memory() { return *sequence_memory_; }
  ProgramCache& programs() { return *programs_; }
  Sampler& sampler() { return *sampler_; }
  /// Only with a draft method.
  Acceptor& acceptor() { return *acceptor_; }
  /// One of the `StepTensors`.
  std::byte* state(const std::string& name) const { return state_.at(name).get(); }

 private:
  DeviceWeights reserve_weights(const ModelSource& source, const EngineOptions& options);
  void begin_compiling(const ModelConfig& config, const EngineOptions& options);
  void load_draft_network();
  void fill_weights(const ModelSource& source, const EngineOptions& options);
  void keep_in_bf16(const ModelSource& source, const EngineOptions& options);
  void allocate_state(const ModelConfig& config, const EngineOptions& options);
  void add_literal(const std::string& name, std::span<const float> values);
  std::byte* add_state(const std::string& name, const Layout& layout, bool poison);
  void load_programs(const std::stop_token& stop = {});
  std::byte* address_of(const Tensor& tensor) const;

  Backend& backend_;
  RunnerLimits limits_;
  std::shared_ptr<DraftMethod> method_;
  std::shared_ptr<ServedModel> model_;
  DeviceWeights weights_;
  std::optional<DeviceWeights> draft_weights_;
  AdapterSlots adapters_;
  std::optional<StateMemory> sequence_memory_;
  std::map<std::string, Buffer> state_;  // what is not a sequence's
  std::optional<ProgramCache> programs_;
  std::optional<Sampler> sampler_;
  std::optional<Acceptor> acceptor_;
};

}  // namespace vdcores
