// Joins the engine to a real model and device. The rest of the engine links without either.

#include <fmt/format.h>

#include <algorithm>

#include "checkpoint/checkpoint.h"
#include "engine/engine_core.h"
#include "engine/validation.h"

namespace vdcores {

std::unique_ptr<EngineCore> open_engine(const std::string& model, const EngineOptions& options) {
  check_options(options);
  ModelSource source = open_model(model);
  if (const int trained = source.config.max_positions; source.config.extend_context(options.max_model_len) &&
                                                       source.config.query_growth.rate == 0 &&
                                                       options.on_notice)
    options.on_notice(
        fmt::format("max_model_len is above {0}, so every sequence gets LongRoPE's long factors. "
                    "transformers takes the short ones for up to {0} tokens.",
                    trained));
  if (options.on_notice) std::ranges::for_each(source.weights->notices(), options.on_notice);
  return std::make_unique<EngineCore>(make_runner(source, options), source.config.vocab,
                                      source.config.eos_token_ids, options);
}

Engine::Engine(const std::string& model, const EngineOptions& options)
    : Engine(open_engine(model, options)) {}

}  // namespace vdcores
