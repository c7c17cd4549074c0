#include "engine/runner/weights_fit.h"

#include "base/require.h"
#include "engine/runner/sizing.h"
#include "engine/runner/step_programs.h"

namespace vdcores {
namespace {

int64_t bytes_of(const WeightSpecs& weights) {
  int64_t bytes = 0;
  for (const auto& [name, spec] : weights) bytes += spec.stored_layout().bytes();
  return bytes;
}

std::string way_to_fit(const ModelSource& source, EngineOptions options, bool is_gpu, int64_t all_room) {
  const auto bytes_in = [&](const ModelSource& files, const char* quantization) {
    options.quantization = quantization;
    return bytes_of(served_model(files, options, is_gpu)->weights);
  };
  // The rest is for the KV cache.
  const int64_t room = all_room / 20 * 19;
  for (const char* quantization : {"packed12", "fp8"}) {
    if (!source.weights->quantization().empty()) break;
    if (const int64_t bytes = bytes_in(source, quantization); bytes <= room)
      return fmt::format("with quantization '{}' they would take {} MiB", quantization, bytes >> 20);
  }
  const int64_t bytes = bytes_in({source.config, std::make_shared<RandomWeights>()}, "int4");
  return fmt::format(bytes <= room
                         ? fmt::runtime("a checkpoint in int4, such as AWQ or GPTQ, would take {} MiB")
                         : fmt::runtime("no format would leave room to run, since even int4 takes {} MiB"),
                     bytes >> 20);
}

}  // namespace

void refuse_unless_weights_fit(const ModelSource& source, const EngineOptions& options,
                               const ServedModel& model, const DraftNetwork* draft, const Backend& backend,
                               const RunnerLimits& limits) {
  const int64_t bytes = bytes_of(model.weights), of_draft = draft != nullptr ? bytes_of(draft->weights()) : 0;
  const int64_t room = room_for_weights(source.config, options, backend, limits);
  if (bytes + of_draft < room) return;
  const std::string share =
      room < backend.free_bytes()
          ? fmt::format(", of which gpu_memory_utilization={} and the programs leave them {}",
                        options.gpu_memory_utilization, room >> 20)
          : "";
  const std::string beside = of_draft > 0 ? fmt::format(" beside the draft's {}", of_draft >> 20) : "";
  refuse("too little memory: the weights take {} MiB in {}{}, and {} has {} MiB{}; {}", bytes >> 20,
         model.main_format(), beside, backend.description(), backend.free_bytes() >> 20, share,
         way_to_fit(source, options, backend.is_gpu(), room - of_draft));
}

}  // namespace vdcores
