// Stacks, and the switch from one to another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#if defined(__x86_64__) && defined(__ELF__) && !defined(VD_PORTABLE_FIBERS)
#define VD_ASSEMBLY_FIBERS
#else
#include <ucontext.h>
#endif

namespace vdcores::emulator {

constexpr size_t kStackBytes = size_t{64} << 10;

/// Address space for stacks. Only the pages that a fiber touches take memory.
class Stacks {
 public:
  Stacks() = default;
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;
  ~Stacks() { release(); }

  /// Makes room for `count` stacks. Those in use are lost.
  void reserve(size_t count);
  std::span<std::byte> operator[](size_t index) const;

 private:
  void release();

  std::byte* memory_ = nullptr;
  size_t count_ = 0;
};

/// A place where execution can resume. One that was never prepared stands for the OS thread's stack.
class Fiber {
 public:
  /// The next switch to this fiber calls `entry`, which must not return.
  void prepare(std::span<std::byte> stack, void (*entry)());
  /// Suspends the caller in this fiber, and resumes `next`.
  void switch_to(Fiber& next);
  [[nodiscard]] bool overflowed() const { return *stack_end_ != kCanary; }

 private:
  // A guard page for each of 50,000 stacks would be more mappings than a process may have.
  static constexpr uint64_t kCanary = 0x5AFE57AC4B0770A1U;

  uint64_t* stack_end_ = nullptr;
#ifdef VD_ASSEMBLY_FIBERS
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

#ifdef VD_ASSEMBLY_FIBERS
extern "C" void vdcores_switch_stack(void** save, void* resume);

inline void Fiber::switch_to(Fiber& next) {
  if (&next != this) vdcores_switch_stack(&stack_pointer_, next.stack_pointer_);
}
#else
inline void Fiber::switch_to(Fiber& next) {
  if (&next != this) swapcontext(&context_, &next.context_);
}
#endif

}  // namespace vdcores::emulator
