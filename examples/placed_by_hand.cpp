// A pipeline over two cores, with every task placed by hand: one core takes each row's softmax, and the other
// its logarithm and then the negative of that. The compiler still derives the loads, stores and links, and
// the verifier checks them.   Usage: placed_by_hand [DEVICE]

#include <iostream>

#include "compiler/compiler.h"
#include "graph/task_builder.h"
#include "isa/listing.h"
#include "ops/backends/backends.h"
#include "ops/softmax.h"

namespace vd = vdcores;

int main(int argc, char** argv) try {
  constexpr int kRows = 3, kCols = 256;
  const vd::Layout layout{vd::DType::kF32, kRows, kCols};
  const std::unique_ptr<vd::Backend> backend = vd::open_device(argc > 1 ? argv[1] : "auto", 2, nullptr);

  vd::Graph graph(backend->machine());
  const vd::Value x = graph.argument("x", layout), p = graph.result("p", kRows, kCols);
  const vd::Value logs = graph.result("logs", kRows, kCols), y = graph.result("y", kRows, kCols);
  graph.export_to(y, graph.argument("surprise", layout));
  vd::TaskBuilder first(graph, 0), second(graph, 1);
  for (vd::Span row{0, 1}; row.begin < kRows; ++row.begin) {
    first.add<vd::Softmax>("softmax", {}, x.row_range(row), p.row_range(row));
    second.add<vd::Map>("log", {vd::Function::kLog}, p.row_range(row), vd::Range{}, logs.row_range(row));
    second.add<vd::Map>("negate", {vd::Function::kMultiply, -1}, logs.row_range(row), vd::Range{},
                        y.row_range(row));
  }
  const vd::VerifiedProgram program(vd::compile(graph));
  std::cout << vd::listing(*program, 0) << vd::listing(*program, 1);

  // Among equal scores, each has a surprise of log(256).
  const vd::Buffer zeros = backend->allocate(layout.bytes()), result = backend->allocate(layout.bytes());
  backend->launch(backend->load(program, {}), {.arguments = {zeros.get(), result.get()}});
  backend->wait();
  std::vector<float> surprises(size_t{kRows} * kCols);
  backend->download(surprises.data(), result.get(), layout.bytes());
  bool is_right = true;
  for (const float surprise : surprises) is_right &= std::abs(surprise - std::log(kCols)) < 1e-4;
  std::cout << (is_right ? "right" : "wrong") << " on " << backend->description() << "\n";
  return is_right ? 0 : 1;
} catch (const vd::Error& error) {
  std::cerr << error.what() << "\n";
  return 2;
}
