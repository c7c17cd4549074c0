#pragma once

#include "engine/runner/step_programs.h"

namespace vdcores::testing {

/// A step's program for two layers of a real shape. It reads no weights.
inline Program compile_shape(const char* shape, const char* machine, const ProgramKey& key,
                             const char* schedule = "", const char* quantization = "none") {
  ModelSource source = open_model(shape);
  source.config.layers = 2;
  const auto model = served_model(source, {.quantization = quantization}, true);
  const ProgramFacts facts{.model = model,
                           .tensors = {*model, greater(256, key.shape.rows), 32},
                           .machine = Machine::named(machine),
                           .schedule = Schedule::parse(schedule),
                           .state = {.pages = 8},
                           .drawable_tokens = source.config.vocab,
                           .lora_tiles = 128};
  return compile_step(facts, key).program;
}

}  // namespace vdcores::testing
