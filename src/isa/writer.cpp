#include "isa/writer.h"

#include <algorithm>

namespace vdcores {

void Writer::put_run(int row, int col, const float* values, int count) const {
  if (group_shift_ > 0 || to_next_ != 0) {
    for (int i = 0; i + 1 < count; i += 2) put_pair(row, col + i, {values[i], values[i + 1]});
    if (count % 2 != 0) put_one(row, col + count - 1, values[count - 1]);
  } else if (is_bf16_) {
    auto* to = reinterpret_cast<bf16*>(at(row, col));
    for (int i = 0; i < count; ++i) to[i].bits = bf16(values[i]).bits;
  } else {
    std::copy_n(values, count, reinterpret_cast<float*>(at(row, col)));
  }
}

}  // namespace vdcores
