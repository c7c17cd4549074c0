#pragma once

#include <vector>

#include "isa/ports.h"
#include "ops/simd/kernels.h"

namespace vdcores::simd {

/// Memory that starts at a cache line, and that a thread keeps from task to task.
class Workspace {
 public:
  /// The contents are unspecified, and what it gave before is gone.
  template <class T>
  T* get(size_t count) {
    const size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  std::vector<Line> lines_;
};

/// Some units of every row of x as plain rows, widened or not: in place if they are so, else in
/// `workspace`. With a `gain`, which is one row, they are multiplied by it and rounded to bf16, and the
/// squares of each row as it was are added to `squares`.
Rows stage_rows(bool widens, const Tile<bf16>& x, Span units, Workspace& workspace,
                const bf16* gain = nullptr, float* squares = nullptr);

}  // namespace vdcores::simd
