#include "runtime/cpu/virtual_core.h"

#include <algorithm>
#include <atomic>
#include <utility>

namespace vdcores::cpu {
namespace {

uint64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

uint32_t load_acquire(const void* word) {
  return std::atomic_ref(*static_cast<uint32_t*>(const_cast<void*>(word))).load(std::memory_order_acquire);
}

}  // namespace

VirtualCore::VirtualCore(const Frame& frame, const Handlers& handlers, int index, std::byte* memory)
    : frame_(frame),
      handlers_(handlers),
      streams_(frame.cores[index]),
      core_(frame, index, memory),
      free_since_(now_ns()),
      obstacle_{.core = static_cast<uint32_t>(index)} {}

bool VirtualCore::is_written(const code::Load& load) const {
  if (load.link == Link::kCounter)
    return has_reached(load_acquire(counter_word(frame_, load.counter)), counter_target(frame_, load));
  if (load.link != Link::kPolled) return true;
  const int32_t* table = core_.table_of(load);
  return each_run(table, load, [&](const Run& run) {
    for (int segment = 0; segment < run.count; ++segment) {
      const std::byte* data = segment_address(frame_, table, load, run, segment);
      for (uint32_t byte = 0; byte < load.segment_bytes; byte += sizeof(uint32_t))
        if (load_acquire(data + byte_offset(0, static_cast<int>(byte), load.row_shift, 0)) == kUnwritten)
          return false;
    }
    return true;
  });
}

bool VirtualCore::is_ready() {
  if (has_finished()) return false;
  for (const code::Input& input : frame_.tasks[streams_.tasks.first + next_task_].inputs) {
    if (input.load == code::kNoLoad) continue;
    const code::Load& load = core_.load_of(input);
    if (is_written(load)) {
      if (frame_.load_stamps == nullptr) continue;
      LoadStamp& stamp = frame_.load_stamps[&load - frame_.loads];
      if (stamp.ready == 0) stamp = {free_since_, now_ns(), now_ns()};
      continue;
    }
    obstacle_.cause = load.link == Link::kPolled ? WaitCause::kPolledData : WaitCause::kCounter;
    obstacle_.flow = static_cast<int>(input.flow);
    obstacle_.index = input.load;
    return false;
  }
  return true;
}

bool VirtualCore::prefetch() {
  constexpr size_t kLineBytes = 64, kStepBytes = 2048, kMostBytes = 256 << 10;
  const code::Input& input = frame_.tasks[streams_.tasks.first + next_task_].inputs[0];
  if (input.load == code::kNoLoad || input.flow != Flow::kBulk) return false;
  const code::Load& load = core_.load_of(input);
  const bool is_one_stretch =
      (load.flags & (code::Load::kListed | code::Load::kIndexed)) == 0 && load.segment_bytes == load.pitch;
  if (!is_one_stretch || load.link != Link::kNone) return false;
  const size_t end =
      std::min({prefetched_bytes_ + kStepBytes, size_t{load.pitch} * load.segments, kMostBytes});
  if (prefetched_bytes_ >= end) return false;
  const std::byte* data = segment_address(frame_, frame_.table, load, {static_cast<int32_t>(load.first)}, 0);
  for (; prefetched_bytes_ < end; prefetched_bytes_ += kLineBytes)
    __builtin_prefetch(data + prefetched_bytes_, 0, 2);
  return true;
}

void VirtualCore::advance() {
  const uint32_t position = streams_.tasks.first + next_task_;
  const code::Task& task = frame_.tasks[position];
  const uint64_t ready = frame_.task_stamps != nullptr ? now_ns() : 0;
  handlers_.functions[task.handler](core_, task);
  if (task.signal != code::kNoCounter)
    std::atomic_ref(*counter_word(frame_, task.signal)).fetch_add(1, std::memory_order_release);
  if (frame_.task_stamps != nullptr) {
    const uint64_t begin = std::exchange(free_since_, now_ns());
    frame_.task_stamps[position] = {begin, free_since_, 0, {0, static_cast<uint32_t>(ready - begin)}};
  }
  ++next_task_;
  prefetched_bytes_ = 0;
}

}  // namespace vdcores::cpu
