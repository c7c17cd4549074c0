// Loads, stores and atomics. One fiber runs at a time, so plain accesses are atomic and in order.
#include <initializer_list>

#include "emulator_runtime/gpu.h"
#include "runtime/cuda/ptx/ptx.h"

namespace vdcores::ptx {
namespace {

using emulator::Gpu;

constexpr uint32_t kTornQuadOdds = 64;

Gpu& access_global(const char* what, const uint32_t* word) {
  Gpu& gpu = Gpu::current();
  gpu.check_global(what, word, sizeof *word);
  return gpu;
}

Gpu& access_shared(const char* what, const uint32_t* word) {
  Gpu& gpu = Gpu::current();
  gpu.check_shared(what, word, sizeof *word, sizeof *word);
  return gpu;
}

// Any load may be a poll, so it lets the writer run.
uint32_t load(Gpu& gpu, const uint32_t* from) {
  gpu.yield();
  return *from;
}

void store(Gpu& gpu, uint32_t* to, uint32_t value) {
  *to = value;
  gpu.signal();
}

void add(Gpu& gpu, uint32_t* to, uint32_t value) { store(gpu, to, *to + value); }

}  // namespace

uint32_t load_relaxed(const uint32_t* from) { return load(access_global(__func__, from), from); }

Quad load_relaxed(const Quad* from) {
  Gpu& gpu = Gpu::current();
  gpu.check_global(__func__, from, sizeof(Quad));
  const Quad earlier = *from;
  gpu.yield();
  Quad value = *from;
  if (gpu.random().one_in(kTornQuadOdds)) {
    for (const auto word : {&Quad::x, &Quad::y, &Quad::z, &Quad::w}) {
      if (gpu.random().one_in(2)) value.*word = earlier.*word;
    }
  }
  return value;
}

void acquire(const uint32_t* word) { access_global(__func__, word); }

void store_relaxed(uint32_t* to, uint32_t value) { store(access_global(__func__, to), to, value); }

void add_release(uint32_t* to, uint32_t value) { add(access_global(__func__, to), to, value); }

uint32_t compare_and_swap_relaxed(uint32_t* at, uint32_t expected, uint32_t desired) {
  Gpu& gpu = access_global(__func__, at);
  const uint32_t found = load(gpu, at);
  if (found == expected) store(gpu, at, desired);
  return found;
}

uint32_t load_shared_relaxed(const uint32_t* from) { return load(access_shared(__func__, from), from); }

uint32_t load_shared_acquire(const uint32_t* from) { return load(access_shared(__func__, from), from); }

void store_shared_relaxed(uint32_t* to, uint32_t value) { store(access_shared(__func__, to), to, value); }

void store_shared_release(uint32_t* to, uint32_t value) { store(access_shared(__func__, to), to, value); }

void add_shared_relaxed(uint32_t* to, uint32_t value) { add(access_shared(__func__, to), to, value); }

}  // namespace vdcores::ptx
