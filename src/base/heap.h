#pragma once

#include <cstdlib>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace vdcores {

/// glibc keeps what each thread has freed, which after compiling on 16 of them is over a gigabyte.
inline void give_back_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace vdcores
