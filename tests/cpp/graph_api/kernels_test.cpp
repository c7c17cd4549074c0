#include <gmock/gmock.h>

#include "api/device.h"
#include "ops/registry.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/cuda/cuda_backend.h"
#include "vdcores/graph.h"

namespace vdcores::graph {
namespace {

// A GPU takes the first kernel that has all of a program's handlers, and the narrow one is first.
TEST(GraphKernels, ADecoderNeedsOnlyTheNarrowKernel) {
  // Nothing is run, so the handlers' names are enough.
  const Device narrow =
      DeviceState::wrap(cpu::make_backend({gpu::names_of(NarrowHandlers{})}, 1, Machine::named("h100")));
  for (const int rows : {1, 3, 8}) {
    Graph graph;
    const auto weight = [&](const std::string& name, int outputs) {
      return graph.constant(name, narrow.pack({narrow.allocate(DType::kBf16, outputs, 64)}));
    };
    const Value x = graph.input("x", DType::kBf16, rows, 64), table = weight("table", 100);
    const Value gain = graph.constant("gain", narrow.allocate(DType::kBf16, 1, 64));
    const Value embedded = gather(table, graph.input("tokens", DType::kI32, 1, rows));
    const Value mixed = attention(linear(embedded, weight("qkv", 192), {.rms_gain = gain}),
                                  graph.constant("cache", narrow.kv_cache(8, 1, 64)),
                                  graph.constant("f", narrow.allocate(DType::kF32, 1, 32)), {1, 1});
    const Value logits = linear(linear(mixed, weight("out", 64), {.add = x}), table);
    graph.output("next", argmax(logits));
    EXPECT_NO_THROW(static_cast<void>(graph.compile(narrow)));

    graph.output("p", softmax(logits));
    EXPECT_THAT([&] { static_cast<void>(graph.compile(narrow)); },
                ::testing::ThrowsMessage<InputError>(::testing::HasSubstr("lacks softmax")));
  }
}

}  // namespace
}  // namespace vdcores::graph
