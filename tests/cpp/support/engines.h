#pragma once

#include <memory>
#include <utility>

#include "engine/engine_core.h"
#include "engine/runner/device_runner.h"
#include "models/checkpoint.h"

namespace vdcores::testing {

/// An engine on `backend` with poisoned buffers, and small limits wherever `options` has none.
inline Engine engine_on(std::unique_ptr<Backend> backend, const ModelSource& model,
                        EngineOptions options = {}) {
  options.poison_buffers = true;
  if (options.kv_cache_tokens == 0) options.kv_cache_tokens = 4096;
  if (options.max_num_seqs == 0) options.max_num_seqs = 32;
  if (options.max_num_batched_tokens == 0)
    options.max_num_batched_tokens = std::max(32, options.max_num_seqs);
  return EngineCore::wrap(std::make_unique<EngineCore>(make_runner(model, options, std::move(backend)),
                                                       model.config.vocab, model.config.eos_token_ids,
                                                       options));
}

}  // namespace vdcores::testing
