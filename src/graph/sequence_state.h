// What a graph keeps for each sequence from one step to the next. The graph declares it, and the engine
// finds the memory and tells each step where a sequence's part lies.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "base/layout.h"

namespace vdcores {

/// Positions in a page.
inline constexpr int kPageTokens = 16;

/// One state tensor, which all sequences share.
struct SequenceState {
  enum class Kind : uint8_t {
    kPaged,  // a row for each position, such as a layer's keys and values
    kBlock,  // `rows` rows however long the sequence is, which start as zeros
  };

  std::string name;  // under which the runner binds it
  Kind kind = Kind::kPaged;
  DType dtype = DType::kBf16;
  int cols = 0;
  int window = 0;  // paged: the positions that a token reads, its own included; 0 means all
  int rows = 1;    // of a block

  /// Of the tensor with `count` pages or blocks. The first of them is for padding rows.
  Layout layout(int count) const {
    return kind == Kind::kPaged ? Layout{dtype, count * kPageTokens, cols, kPageTokens}
                                : Layout{dtype, count * rows, cols};
  }

  bool operator==(const SequenceState&) const = default;
};

using SequenceStates = std::vector<SequenceState>;

/// The pages of all states that have this window.
struct WindowPool {
  int window = 0;
  int pages = 0;  ///< Page 0 included.
};

/// How much of each kind of state the engine has made room for.
struct StateCounts {
  int pages = 1;  // of the states whose window has no pool
  std::vector<WindowPool> windows;
  int blocks = 1;

  /// An index of `windows`, or -1.
  int pool_of(int window) const {
    const auto pool = std::ranges::find(windows, window, &WindowPool::window);
    return pool == windows.end() ? -1 : static_cast<int>(pool - windows.begin());
  }

  Layout layout_of(const SequenceState& state) const {
    if (state.kind == SequenceState::Kind::kBlock) return state.layout(blocks);
    const int pool = pool_of(state.window);
    return state.layout(pool < 0 ? pages : windows[pool].pages);
  }
};

}  // namespace vdcores
