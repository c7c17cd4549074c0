#include "emulator_runtime/fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <system_error>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace vdcores::emulator {
namespace {

// Not a power of two, so that the tops of the stacks fall in different cache sets.
constexpr size_t kStackStride = kStackBytes + 320;

}  // namespace

void Stacks::reserve(size_t count) {
  if (count <= count_) return;
  release();
  void* memory = mmap(nullptr, count * kStackStride, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "mapping " + std::to_string(count) + " stacks");
  }
#ifdef MADV_NOHUGEPAGE
  madvise(memory, count * kStackStride, MADV_NOHUGEPAGE);
#endif
  memory_ = static_cast<std::byte*>(memory);
  count_ = count;
}

std::span<std::byte> Stacks::operator[](size_t index) const {
  const std::span stack(memory_ + index * kStackStride, kStackBytes);
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(stack.data(), stack.size());  // its last fiber never left its frames
#endif
  return stack;
}

void Stacks::release() {
  if (memory_ != nullptr) munmap(memory_, count_ * kStackStride);
  memory_ = nullptr;
  count_ = 0;
}

#ifdef VD_ASSEMBLY_FIBERS
// `swapcontext` makes a system call for the signal mask, which would be most of the emulator's time.
asm(R"(
  .pushsection .text
  .p2align 4
  .globl vdcores_switch_stack
  .type vdcores_switch_stack, @function
vdcores_switch_stack:
  .irp saved, rbp, rbx, r12, r13, r14, r15
  pushq %\saved
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp saved, r15, r14, r13, r12, rbx, rbp
  popq %\saved
  .endr
  ret
  .size vdcores_switch_stack, . - vdcores_switch_stack
  .popsection
)");
#endif

void Fiber::prepare(std::span<std::byte> stack, void (*entry)()) {
  stack_end_ = reinterpret_cast<uint64_t*>(stack.data());
  *stack_end_ = kCanary;
#ifdef VD_ASSEMBLY_FIBERS
  // What a switch pops: six registers and where to go. Above them, a null address ends backtraces.
  constexpr int kSavedRegisters = 6;
  constexpr int kFrameWords = kSavedRegisters + 2;
  uintptr_t* frame = reinterpret_cast<uintptr_t*>(stack.data() + stack.size()) - kFrameWords;
  std::fill_n(frame, kFrameWords, 0);
  frame[kSavedRegisters] = reinterpret_cast<uintptr_t>(entry);
  stack_pointer_ = frame;
#else
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack.data();
  context_.uc_stack.ss_size = stack.size();
  makecontext(&context_, entry, 0);
#endif
}

}  // namespace vdcores::emulator
