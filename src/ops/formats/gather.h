// Looks up rows of a packed weight, as tied embeddings need.
#pragma once

#include "ops/formats/formats.h"
#include "ops/operator.h"

#if VD_HOST
#include "ops/formats/storage.h"
#include "ops/gather_rows.h"
#endif

namespace vdcores {

/// A chunk is one whole row.
template <class Format>
struct GatherWeights {
  static constexpr auto kName = "gather_weights";
  static constexpr int kVariant = 4 * Format::kWords;
  static_assert(Format::kHasRowFactor && Format::kGroupCols == 0);
  struct Args {};

  template <class Core>
  VD_HANDLER void run(Core& core, const Args& /*args*/, Stream<bf16, Core> picked, Sink y) {
    while (picked.has_next()) {
      const Tile<bf16> row = picked.next();
      const auto* stored = reinterpret_cast<const uint32_t*>(row.data);
      const auto factor = bit_cast<float>(stored[row.cols / 2 - 4]);
      y.fill(core, {{row.first_row, 1}, {0, y.cols()}}, [&](int /*row*/, int col) {
        uint32_t words[Format::kWords], pairs[4];
        VD_UNROLL
        for (int word = 0; word < Format::kWords; ++word)
          words[word] = stored[(col / formats::kQuadCols * Format::kWords + word) * 4 + col % 8 / 2];
        Format::unpack(words, pairs);
        const uint32_t pair =
            (col & 16) == 0 ? ((col & 8) == 0 ? pairs[0] : pairs[1]) : ((col & 8) == 0 ? pairs[2] : pairs[3]);
        return Pair{formats::value_of<Format>(pair << 16), formats::value_of<Format>(pair)} * factor;
      });
    }
  }
};

#if VD_HOST
/// `gather_rows` for a `weight_constant`.
inline Value gather_weights(Graph& graph, const std::string& name, Value weight, WeightFormat format,
                            int indices, int count) {
  if (format == WeightFormat::kBf16) return gather_rows(graph, name, weight, indices, count);
  const Value y = graph.result(name, count, weight.cols);
  const int cols = FormatInfo::of(format).layout(weight.rows, weight.cols).cols;
  const auto lower = [=](auto& tasks) {
    const int blocks = lesser(count, tasks.cores());
    for (int block = 0; block < blocks; ++block) {
      const Span rows = Span{0, count}.part(block, blocks);
      const Range picked =
          weight.at({indices + rows.begin, rows.size}, {0, cols}).gathered({.indexed = true});
      tasks.add({}, picked.in_chunks(1, cols), y.row_range(rows));
    }
  };
  formats::with_format(format, [&]<class Format>() {
    if constexpr (Format::kHasRowFactor && Format::kGroupCols == 0) {
      graph.add<GatherWeights<Format>>(name, lower);
    } else {
      refuse("{}: rows cannot be looked up in '{}', which is {}", name, graph.name_of(weight), Format::kName);
    }
  });
  return y;
}
#endif

}  // namespace vdcores
