#include "vdcores/engine.h"

#include <utility>

#include "engine/engine_core.h"

namespace vdcores {

Engine::Engine(std::unique_ptr<EngineCore> core) : core_(std::move(core)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

RequestId Engine::add(Request request) { return core_->add(std::move(request)); }

void Engine::cancel(RequestId id) { core_->cancel(id); }

void Engine::set_paused(RequestId id, bool paused) { core_->set_paused(id, paused); }

std::vector<Output> Engine::step() { return core_->step(); }

bool Engine::has_work() const { return core_->has_work(); }

void Engine::load_adapter(const std::string& name, const std::string& folder) {
  core_->adapters().load(name, folder);
}

void Engine::unload_adapter(const std::string& name) { core_->adapters().unload(name); }

std::vector<std::string> Engine::adapters() const { return core_->adapters().names(); }

std::vector<std::vector<float>> Engine::logits(const std::vector<std::vector<Token>>& sequences,
                                               int rows_per_step, const std::vector<std::string>& adapters) {
  return core_->logits(sequences, rows_per_step, adapters);
}

const ModelInfo& Engine::info() const { return core_->info(); }

EngineStats Engine::stats() const { return core_->stats(); }

}  // namespace vdcores
