// Reads a stream in a loop that counts its instructions. Part of compute_core.h.
#pragma once

namespace vdcores::gpu {

/// A value that all lanes have. ptxas works out anything cheap anew in every round of a loop, but it keeps
/// the result of a shuffle. Only Hopper has the registers for that.
VD_DEVICE uint32_t pinned(uint32_t value) {
  return ptx::kWarpgroupsPassRegisters ? ptx::shuffle(value, 0) : value;
}

/// Takes the place of a stream that nothing has read, and goes through each chunk in equal steps. It has no
/// branches, so its work can lie in the shadow of other instructions.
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
        first_place_(pinned(stream.flow_ * kMaxSlots)),
        end_place_(pinned(stream.flow_ * kMaxSlots + stream.slots())),
        slot_units_(pinned(stream.at_.slot_units)),
        origin_(pinned(stream.at_.first_unit - stream.flow_ * kMaxSlots * stream.at_.slot_units)),
        place_(first_place_ + stream.at_.slot),
        lap_(stream.at_.lap) {}

  /// Hands the stream back, and closes it.
  VD_DEVICE void close() const {
    Cursor& at = stream_.at_;
    const uint32_t slot = place_ - first_place_;
    stream_.left_ -= static_cast<int>((lap_ - at.lap) * at.slots + slot - at.slot);
    at.slot = slot, at.lap = lap_;
    stream_.close();
  }

  VD_DEVICE void await() const { stream_.core_.await(1 + stream_.flow_, control().places[place_], lap_ & 1); }
  /// Whether `await` may be left out. It can be asked past the last chunk too.
  VD_DEVICE bool has_come() const { return ptx::barrier_test(&control().places[place_].full, lap_ & 1); }

  /// Where the current chunk begins in shared memory.
  VD_DEVICE uint32_t unit() const { return origin_ + place_ * slot_units_; }
  VD_DEVICE uint32_t step() const { return step_; }

  VD_DEVICE Passed advance() {
    const bool leaves = ++step_ >= steps_in_chunk_;
    const Passed passed{leaves ? static_cast<int>(place_) : -1};
    step_ = leaves ? 0 : step_;
    const bool wraps = (place_ += leaves ? 1 : 0) == end_place_;
    place_ = wraps ? first_place_ : place_;
    lap_ += wraps ? 1 : 0;
    return passed;
  }

 private:
  Stream<bf16>& stream_;
  const uint32_t steps_in_chunk_, first_place_, end_place_, slot_units_;
  const uint32_t origin_;  // the unit that place 0 would have in this ring
  uint32_t place_, lap_, step_ = 0;
};

}  // namespace vdcores::gpu
