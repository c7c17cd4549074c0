// Elementwise functions. An operand with one row or one column stands for all of them.
#pragma once

#include "ops/tiles.h"
#include "vdcores/functions.h"

namespace vdcores {

constexpr bool is_binary(Function function) {
  return function <= Function::kMinimum || function >= Function::kEqual;
}

struct Map {
  static constexpr auto kName = "map";
  struct Args {
    Function function;
    float number;  // stands in for an empty port
  };

  VD_HANDLER float apply(Function function, float a, float b) {
    constexpr float kSqrtHalf = 0.70710678F;
    switch (function) {
      case Function::kAdd: return a + b;
      case Function::kSubtract: return a - b;
      case Function::kMultiply: return a * b;
      case Function::kDivide: return quotient(a, b);
      case Function::kMaximum: return fmaxf(a, b);
      case Function::kMinimum: return fminf(a, b);
      case Function::kAbs: return fabsf(a);
      case Function::kExp: return exponential(a);
      case Function::kLog: return logarithm(a);
      case Function::kSqrt: return a == 0 || a == INFINITY ? a : a * inverse_sqrt(a);
      case Function::kRsqrt: return inverse_sqrt(a);
      case Function::kTanh: return tanhf(a);
      case Function::kSigmoid: return quotient(1, 1 + exponential(-a));
      case Function::kSilu: return silu(a);
      case Function::kGelu: return a * 0.5F * (1 + erff(a * kSqrtHalf));
      case Function::kGeluTanh: return gelu_tanh(a);
      case Function::kEqual: return a == b;
      case Function::kNotEqual: return a != b;
      case Function::kLess: return a < b;
      case Function::kLessEqual: return a <= b;
      case Function::kGreater: return a > b;
      case Function::kGreaterEqual: return a >= b;
      case Function::kSoftCap: return b * tanhf(quotient(a, b));
      default: return a < 0 ? 0 : a;
    }
  }

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& args, Held<float> a, Held<float> b, Sink y) {
    y.fill(core, [&](int row, int col) {
      const auto pair_of = [&](const Held<float>& operand) {
        if (!operand) return Pair{args.number, args.number};
        const float* from = operand.at(lesser(row, operand.rows - 1), 0);
        return operand.cols == 1 ? Pair{*from, *from} : load_pair(from + col);
      };
      const Pair left = pair_of(a), right = pair_of(b);
      return Pair{apply(args.function, left.first, right.first),
                  apply(args.function, left.second, right.second)};
    });
  }
};

#if VD_HOST
/// `number` takes the place of an operand that is none.
inline Value map(Graph& graph, const std::string& name, Function function, Value a, Value b = {},
                 float number = 0) {
  const auto agree = [](int one, int other) { return one == other || one == 1 || other == 1; };
  if (a && b)
    require(agree(a.rows, b.rows) && agree(a.cols, b.cols),
            "{}: '{}' is {} x {} and '{}' is {} x {}, which do not broadcast", name, graph.name_of(a), a.rows,
            a.cols, graph.name_of(b), b.rows, b.cols);
  const Value y = graph.result(name, greater(a.rows, b.rows), greater(a.cols, b.cols));
  graph.add<Map>(name, [=](Tasks<Map>& tasks) {
    each_tile(tasks, y, [&](Span rows, Span cols) {
      const auto part_of = [&](Value operand) {
        return operand.at(operand.rows == 1 ? Span{0, 1} : rows, operand.cols == 1 ? Span{0, 1} : cols);
      };
      tasks.add({function, number}, part_of(a), part_of(b), y.at(rows, cols));
    });
  });
  return y;
}
#endif

}  // namespace vdcores
