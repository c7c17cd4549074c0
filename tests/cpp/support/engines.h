#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "engine/engine_core.h"
#include "engine/runner/device_runner.h"
#include "engine/speculation/methods.h"

namespace vdcores::testing {

/// An engine on `backend` with poisoned buffers, and small limits wherever `options` has none. Weights stay
/// in bf16 unless a format is named, since unpacking them slows the emulator. Steps are plain unless a
/// method is named, since random weights loop, and most steps would verify drafts.
inline Engine engine_on(std::unique_ptr<Backend> backend, const ModelSource& model,
                        EngineOptions options = {}) {
  options.poison_buffers = true;
  options.speculative_config = none_unless_asked(options.speculative_config);
  if (options.quantization == "auto") options.quantization = "none";
  if (options.kv_cache_tokens == 0) options.kv_cache_tokens = 4096;
  if (options.max_num_seqs == 0) options.max_num_seqs = 32;
  if (options.max_num_batched_tokens == 0)
    options.max_num_batched_tokens = std::max(32, options.max_num_seqs);
  return EngineCore::wrap(std::make_unique<EngineCore>(make_runner(model, options, std::move(backend)),
                                                       model.config.vocab, model.config.eos_token_ids,
                                                       options));
}

/// Each request's outputs, in the order of the requests.
inline std::vector<std::vector<Output>> replies_to(Engine& engine, const std::vector<Request>& requests) {
  std::map<RequestId, size_t> places;
  for (size_t place = 0; const Request& request : requests) places[engine.add(request)] = place++;
  std::vector<std::vector<Output>> replies(requests.size());
  while (engine.has_work())
    for (const Output& output : engine.step()) replies[places.at(output.request_id)].push_back(output);
  return replies;
}

}  // namespace vdcores::testing
