// Lets one source compile for the GPU, the CPU and the emulator.
#pragma once

#include <cstring>

// A kernel's compiler sees whole headers and takes only device code. The rest goes inside `#if VD_HOST`.
#ifdef __CUDACC__
#define VD_HOST 0
#define VD_SHARED __device__ __forceinline__  // called by host code too
#define VD_DEVICE __device__ __forceinline__  // runs on a virtual core
#define VD_UNROLL _Pragma("unroll")
#define VD_NO_UNROLL _Pragma("unroll 1")
#else
#define VD_HOST 1
#define VD_SHARED inline
#define VD_DEVICE inline
#define VD_UNROLL
#define VD_NO_UNROLL
#endif

#define VD_HANDLER static VD_DEVICE

namespace vdcores {

template <class T>
VD_SHARED constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
VD_SHARED constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Device code has no <algorithm>.
template <class T>
VD_SHARED constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
VD_SHARED constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
VD_SHARED To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

}  // namespace vdcores
