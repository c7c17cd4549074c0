// Compiles a stretch of a file for another instruction set than the build's.
//
// A compiler flag would also change the inline functions of every header, and the linker might give those
// copies to a processor that cannot run them. For the same reason, all that the loops include is included
// here, ahead of the stretch, and every function in it is a template of a type private to its file.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#include "base/math.h"
#include "ops/formats/formats.h"
#include "ops/simd/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define VD_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define VD_BEGIN_TARGET(features) \
  VD_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define VD_END_TARGET VD_PRAGMA(clang attribute pop)
#else
#define VD_BEGIN_TARGET(features) VD_PRAGMA(GCC push_options) VD_PRAGMA(GCC target(features))
#define VD_END_TARGET VD_PRAGMA(GCC pop_options)
#endif

/// An array stays in registers only if every loop over it is unrolled.
#define VD_IN_REGISTERS VD_PRAGMA(GCC unroll 16)
#define VD_NOT_UNROLLED VD_PRAGMA(GCC unroll 1)
