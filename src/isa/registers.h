// How a kernel divides an SM's registers, on cards where one warpgroup can pass some to another.
#pragma once

namespace vdcores {

/// For each thread of the compute core. Whatever it takes beyond the usual, the memory core's polls lose.
constexpr int kUsualRegisters = 184, kMostRegisters = 216;

/// What a handler asks for by its members.
template <class Handler>
constexpr int registers_of() {
  if (requires { requires Handler::kHasLargeTiles; }) return kMostRegisters;
  if (requires { requires Handler::kHoldsWholeChunks; }) return 200;
  return requires { requires Handler::kHasLargeHeads; } ? 192 : kUsualRegisters;
}

}  // namespace vdcores
