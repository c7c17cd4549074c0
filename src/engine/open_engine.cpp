// Joins the engine to a real model and device. The rest of the engine links without either.

#include <algorithm>

#include "checkpoint/checkpoint.h"
#include "engine/engine_core.h"
#include "engine/validation.h"

namespace vdcores {

std::unique_ptr<EngineCore> open_engine(const std::string& model, const EngineOptions& options) {
  check_options(options);
  const ModelSource source = open_model(model);
  if (options.on_notice) std::ranges::for_each(source.weights->notices(), options.on_notice);
  return std::make_unique<EngineCore>(make_runner(source, options), source.config.vocab,
                                      source.config.eos_token_ids, options);
}

Engine::Engine(const std::string& model, const EngineOptions& options)
    : Engine(open_engine(model, options)) {}

}  // namespace vdcores
