// How a kernel divides an SM's registers, on cards where one warpgroup can pass some to another.
#pragma once

namespace vdcores {

/// Whatever the compute core takes beyond the usual, the memory core's polls lose.
struct RegisterShares {
  int compute = 184;    // for each thread
  int poll_depth = 16;  // units that a lane reads at once

  constexpr bool has_shallow_polls() const { return poll_depth < RegisterShares{}.poll_depth; }
};

/// What a handler asks for by its members.
template <class Handler>
constexpr RegisterShares shares_of() {
  if (requires { requires Handler::kHasLargeTiles; }) return {216, 4};
  if (requires { requires Handler::kHoldsWholeChunks; }) return {200, 8};
  if (requires { Handler::kPrefersCounters; }) return {.poll_depth = 8};
  return {};
}

}  // namespace vdcores
