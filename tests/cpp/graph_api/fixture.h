#pragma once

#include <cmath>
#include <functional>
#include <optional>
#include <random>

#include "api/device.h"
#include "base/dtype.h"
#include "support/devices.h"
#include "vdcores/graph.h"

namespace vdcores::graph {

struct Matrix {
  Matrix(int height, int width, const std::function<double(int, int)>& at) : rows(height), cols(width) {
    for (int i = 0; i < rows * cols; ++i) values.push_back(static_cast<float>(at(i / cols, i % cols)));
  }

  /// One row or column stands for all.
  double operator()(int row, int col) const { return values[row % rows * cols + col % cols]; }
  Tensor view() const { return {const_cast<float*>(values.data()), DType::kF32, rows, cols}; }

  int rows, cols;
  std::vector<float> values;
};

inline double total(int count, const std::function<double(int)>& term) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += term(i);
  return sum;
}

/// Builds one graph, with its inputs and what each output should be.
class GraphApi : public testing::DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (backend_) device_ = DeviceState::wrap(std::move(backend_));
  }

  /// Exact in bf16, so that only the operator's own error shows.
  Matrix random(int rows, int cols, float mean = 0) {
    return {rows, cols,
            [&](int, int) { return float{bf16(std::normal_distribution<float>(mean)(random_))}; }};
  }

  Value input(const Matrix& matrix, DType dtype = DType::kF32) {
    const std::string name = "in" + std::to_string(inputs_.size());
    inputs_[name] = device_->upload(matrix.view(), dtype);
    return graph_.input(name, dtype, matrix.rows, matrix.cols);
  }

  Matrix download(const Tensor& tensor) {
    Matrix matrix(tensor.rows, tensor.cols, [](int, int) { return 0; });
    device_->copy(tensor, matrix.view());
    return matrix;
  }

  /// Every element must be within `tolerance` times its size plus the typical size.
  static void expect_near(const Matrix& actual, const Matrix& expected, double tolerance) {
    ASSERT_EQ(std::pair(actual.rows, actual.cols), std::pair(expected.rows, expected.cols));
    const int size = actual.rows * actual.cols;
    const double typical = total(size, [&](int i) { return std::abs(expected.values[i]); }) / size;
    for (int i = 0; i < size; ++i)
      ASSERT_NEAR(actual.values[i], expected.values[i], tolerance * (std::abs(expected.values[i]) + typical))
          << "at " << i / actual.cols << ", " << i % actual.cols << " of " << actual.rows << " x "
          << actual.cols;
  }

  /// Runs the graph twice, and starts a new one.
  void check(const Value& value, const Matrix& expected, double tolerance = 1e-5) {
    graph_.output("y", value);
    const Program program = std::exchange(graph_, {}).compile(*device_);
    for (int run = 0; run < 2; ++run) expect_near(download(program(inputs_).at("y")), expected, tolerance);
    inputs_.clear();
  }

  std::optional<Device> device_;
  Graph graph_;
  Tensors inputs_;
  std::mt19937 random_{1};
};

}  // namespace vdcores::graph
