// Conjugate gradients: all iterations are one program, in which the matrix loads on while the dot products
// are still being summed.   Usage: solver [DEVICE [SIZE [SCHEDULE]]]

#include "solver.h"

#include <chrono>
#include <cmath>
#include <iostream>
#include <numeric>
#include <string>

using vdcores::DType;

int main(int argc, char** argv) try {
  const vg::Device device(argc > 1 ? argv[1] : "auto");
  const int size = argc > 2 ? std::stoi(argv[2]) : 512;
  const vg::Tensor x = device.allocate(DType::kF32, 1, size);
  std::vector<float> a(size_t{1} * size * size), b(size), solution(size);
  for (int i = 0; i < size; ++i) {
    b[i] = std::sin(0.01F * static_cast<float>(i * int64_t{i} % 1000));
    for (int j = 0; j < size; ++j) a[size_t{1} * i * size + j] = std::ldexp(1.0F, -std::abs(i - j));
  }

  vg::Graph graph;
  const vg::Value matrix = graph.constant("a", device.pack({{a.data(), DType::kF32, size, size}}));
  graph.output("x", solve(matrix, graph.input("b", DType::kF32, 1, size)));
  const vg::Program program = graph.compile(device, argc > 3 ? argv[3] : "");

  constexpr int kRuns = 100;
  const vg::Tensors tensors = {{"b", device.upload({b.data(), DType::kF32, 1, size}, DType::kF32)}, {"x", x}};
  program(tensors);
  const auto start = std::chrono::steady_clock::now();
  for (int run = 0; run < kRuns; ++run) program.run(tensors);
  device.synchronize();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;

  device.copy(x, {solution.data(), DType::kF32, 1, size});
  double squares = 0;
  for (int i = 0; i < size; ++i)
    squares += std::pow(
        std::inner_product(solution.begin(), solution.end(), &a[size_t{1} * i * size], 0.0) - b[i], 2);
  const double residual = std::sqrt(squares / std::inner_product(b.begin(), b.end(), b.begin(), 0.0));
  std::cout << "relative residual " << residual << " in " << time.count() / kRuns << " us on "
            << device.description() << "\n";
  return residual < 0.01 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 2;
}
