// Reads a stream in a loop that counts its instructions. Part of compute_core.h.
#pragma once

namespace vdcores::gpu {

/// Takes the place of a stream that nothing has read, and goes through each chunk in equal steps. It keeps
/// what a step needs worked out, which takes more registers than the stream does and a third of the time.
class Core::Stepper {
 public:
  /// A chunk that this warp has passed, and not yet released; or none.
  struct Passed {
    int place = -1;

    /// All that the warp has read of the chunk must have reached its registers or the tensor cores' sums.
    VD_DEVICE void release(bool leads) const {
      ptx::sync_warp();
      if (leads && place >= 0) ptx::barrier_arrive(&control().places[place].empty);
    }
  };

  VD_DEVICE Stepper(Stream<bf16>& stream, uint32_t steps_in_chunk)
      : stream_(stream),
        steps_in_chunk_(steps_in_chunk),
        first_place_(stream.flow_ * kMaxSlots),
        end_place_(first_place_ + stream.slots()),
        place_(first_place_ + static_cast<int>(stream.at_.slot)),
        lap_(stream.at_.lap),
        first_unit_(stream.at_.first_unit),
        slot_units_(stream.at_.slot_units),
        unit_(first_unit_ + stream.at_.slot * slot_units_) {}

  /// Hands the stream back, and closes it.
  VD_DEVICE void close() const {
    Cursor& at = stream_.at_;
    const uint32_t slot = place_ - first_place_;
    stream_.left_ -= static_cast<int>((lap_ - at.lap) * at.slots + slot - at.slot);
    at.slot = slot, at.lap = lap_;
    stream_.close();
  }

  VD_DEVICE void await() const { stream_.core_.await(1 + stream_.flow_, control().places[place_], lap_ & 1); }

  /// Where the current chunk begins in shared memory.
  VD_DEVICE uint32_t unit() const { return unit_; }
  VD_DEVICE uint32_t step() const { return step_; }

  VD_DEVICE Passed advance() {
    if (steps_in_chunk_ > 1 && ++step_ < steps_in_chunk_) return {};
    step_ = 0;
    const Passed passed{place_};
    const bool wraps = ++place_ == end_place_;
    place_ = wraps ? first_place_ : place_;
    unit_ = wraps ? first_unit_ : unit_ + slot_units_;
    lap_ += wraps ? 1 : 0;
    return passed;
  }

 private:
  Stream<bf16>& stream_;
  const uint32_t steps_in_chunk_;
  const int first_place_, end_place_;
  int place_;
  uint32_t lap_;
  const uint32_t first_unit_, slot_units_;
  uint32_t unit_;
  uint32_t step_ = 0;
};

}  // namespace vdcores::gpu
