// Calls the operator from C++.   Usage: check my_ops.so [DEVICE]

#include <vdcores/graph.h>

#include <cmath>
#include <iostream>

namespace vg = vdcores::graph;
using vdcores::DType;

int main(int argc, char** argv) try {
  vdcores::load_plugin(argc > 1 ? argv[1] : "my_ops.so");
  const vg::Device device(argc > 2 ? argv[2] : "auto");
  std::vector<float> x = {1, -1, 7, -7}, gain = {1, 1, 1, 2}, y(4);
  const auto row = [](std::vector<float>& values) { return vg::Tensor{values.data(), DType::kF32, 1, 4}; };

  vg::Graph graph;
  const vg::Value gains = graph.constant("gain", device.upload(row(gain), DType::kBf16));
  graph.output("y", vg::call("my_norm", {graph.input("x", DType::kF32, 1, 4), gains}, {0}));
  device.copy(graph.compile(device)({{"x", device.upload(row(x), DType::kF32)}}).at("y"), row(y));

  bool is_right = true;
  for (size_t i = 0; i < y.size(); ++i) is_right &= std::abs(y[i] - x[i] / 5 * gain[i]) < 1e-5;
  std::cout << "my_norm is " << (is_right ? "right" : "wrong") << " on " << device.description() << "\n";
  return is_right ? 0 : 1;
} catch (const vdcores::Error& error) {
  std::cerr << error.what() << "\n";
  return 2;
}
