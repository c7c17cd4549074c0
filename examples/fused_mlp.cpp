// Norm, gate, up, down and residual as one program.   Usage: fused_mlp [DEVICE]

#include <vdcores/graph.h>

#include <cmath>
#include <iostream>
#include <numeric>
#include <random>

namespace vg = vdcores::graph;
using vdcores::DType;

struct Matrix {
  Matrix(int height, int width, float scale) : rows(height), cols(width), values(size_t{1} * rows * cols) {
    static std::mt19937 random(1);
    for (float& value : values) value = scale * std::normal_distribution<float>()(random);
  }
  vg::Tensor view() { return {values.data(), DType::kF32, rows, cols}; }
  float dot(int row, const std::vector<float>& x) const {
    return std::inner_product(x.begin(), x.end(), &values[size_t{1} * row * cols], 0.0F);
  }

  int rows, cols;
  std::vector<float> values;
};

int main(int argc, char** argv) try {
  constexpr int kHidden = 256, kInner = 1024;
  constexpr float kEps = 1e-5F;
  Matrix x(1, kHidden, 1), gain(1, kHidden, 1), y(1, kHidden, 0);
  Matrix gate(kInner, kHidden, 0.06F), up(kInner, kHidden, 0.06F), down(kHidden, kInner, 0.1F);

  const vg::Device device(argc > 1 ? argv[1] : "auto");
  vg::Graph graph;
  const vg::Value input = graph.input("x", DType::kBf16, 1, kHidden);
  const vg::Value inner =
      vg::linear(input, graph.constant("gate_up", device.pack_gated(gate.view(), up.view())),
                 {graph.constant("gain", device.upload(gain.view(), DType::kBf16)), kEps});
  graph.output("y", vg::linear(inner, graph.constant("down", device.pack({down.view()})), {.add = input}));
  const vg::Program program = graph.compile(device);
  device.copy(program({{"x", device.upload(x.view(), DType::kBf16)}}).at("y"), y.view());

  // The same in plain loops.
  std::vector<float> normed(kHidden), hidden(kInner);
  const float scale = 1 / std::sqrt(x.dot(0, x.values) / kHidden + kEps);
  for (int i = 0; i < kHidden; ++i) normed[i] = x.values[i] * scale * gain.values[i];
  for (int i = 0; i < kInner; ++i)
    hidden[i] = gate.dot(i, normed) / (1 + std::exp(-gate.dot(i, normed))) * up.dot(i, normed);
  float squares = 0;
  for (int i = 0; i < kHidden; ++i)
    squares += std::pow(x.values[i] + down.dot(i, hidden) - y.values[i], 2.0F);
  const float error = std::sqrt(squares / y.dot(0, y.values));
  std::cout << "relative error " << error << " on " << device.description() << "\n";
  return error < 0.01 ? 0 : 1;
} catch (const vdcores::Error& error) {
  std::cerr << error.what() << "\n";
  return 2;
}
