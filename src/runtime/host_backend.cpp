#include "runtime/host_backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <utility>

#include "base/require.h"

namespace vdcores {

int64_t HostBackend::total_bytes() const {
  const int64_t physical = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  int64_t container_limit = 0;  // stays 0 where there is no such file, or it says "max"
  std::ifstream("/sys/fs/cgroup/memory.max") >> container_limit;
  return container_limit > 0 ? std::min(physical, container_limit) : physical;
}

// What the system calls free leaves out its file cache, which it would give up.
int64_t HostBackend::free_bytes() const { return total_bytes(); }

Buffer HostBackend::allocate(int64_t bytes) {
  const size_t size = std::max<int64_t>(bytes, 1);
  void* address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(address != MAP_FAILED, "too little memory: cannot allocate {} MiB on the host", bytes >> 20);
#ifdef MADV_HUGEPAGE
  madvise(address, size, MADV_HUGEPAGE);
#endif
  return {static_cast<std::byte*>(address), [size](std::byte* data) { munmap(data, size); }};
}

void HostBackend::upload(std::byte* to, const void* from, int64_t bytes) {
  std::copy_n(static_cast<const std::byte*>(from), bytes, to);
}

void HostBackend::download(void* to, const std::byte* from, int64_t bytes) {
  std::copy_n(from, bytes, static_cast<std::byte*>(to));
}

void HostBackend::fill(std::byte* to, uint8_t value, int64_t bytes) {
  std::fill_n(to, bytes, std::byte{value});
}

void HostBackend::fill_in_order(std::byte* to, uint8_t value, int64_t bytes) {
  queue_.push_back({[=, this] { fill(to, value, bytes); }});
}

void HostBackend::copy_in_order(std::byte* to, const std::byte* from, int64_t bytes) {
  queue_.push_back({[=] { std::copy_n(from, bytes, to); }});
}

void HostBackend::start(const Kernel& /*kernel*/, int cores, Frame frame, std::span<const int32_t> table) {
  const auto run = [=, this, words = std::vector(table.begin(), table.end())] {
    Frame complete = frame;
    if (frame.table == nullptr) complete.table = words.data();
    execute(cores, complete);
  };
  queue_.push_back({run, true});
}

void HostBackend::finish() {
  // Taken out first, so that an exception drops the rest.
  std::deque<Work> queue = std::exchange(queue_, {});
  for (bool ran = false; !ran; queue.pop_front()) {
    ran = queue.front().is_run;
    queue.front().perform();
  }
  queue_ = std::move(queue);
}

}  // namespace vdcores
