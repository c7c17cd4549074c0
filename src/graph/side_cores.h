#pragma once

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/math.h"

namespace vdcores {

/// Fewer cores than this cannot be divided finely enough between two operators.
constexpr int kFewestDividedCores = 16;

/// How many of two or more cores take a small product's tiles, each of which costs as much as `side_cost` of
/// the large product's that the rest take. The least for the busiest core comes first, and then the least of
/// the small one, whose results are wanted sooner.
inline int side_cores(int side_tiles, int side_cost, int tiles, int cores) {
  return std::ranges::min(std::views::iota(1, cores), {}, [&](int count) {
    const int each = side_cost * ceil_div(side_tiles, count);
    return std::pair{greater(each, ceil_div(tiles, cores - count)), each};
  });
}

}  // namespace vdcores
