#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

#include "compiler/passes.h"
#include "isa/tenancy.h"

namespace vdcores::compiler {
namespace {

constexpr int kFewestSlots = 2;
constexpr int kSmallWarps = 3;  // each serves its own slots, so a multiple keeps them equally busy

/// Hands out one core's held memory in a circle, so that what a load replaces is as old as possible
/// and the load can start early.
class HeldAllocator {
 public:
  explicit HeldAllocator(int capacity) : free_after_(capacity / kSharedAlignment) {}

  struct Place {
    int offset = 0;
    int after = 0;  // tasks that must finish before it is free
  };

  std::optional<Place> take(const Tenancy& tenancy) {
    constexpr int kMostTasksAhead = 2;
    const int size = ceil_div(tenancy.bytes, kSharedAlignment);
    const bool is_local = tenancy.load < 0;
    for (int ahead = is_local ? 0 : kMostTasksAhead; ahead >= 0; --ahead) {
      const int limit = std::max(0, tenancy.first_task - ahead);
      // Local tensors live long. Keeping them at the top leaves the rest in one piece.
      std::optional<int> first = is_local ? highest_gap(size, limit) : gap_from(next_, size, limit);
      if (!first && !is_local) first = gap_from(0, size, limit);
      if (!first) continue;
      const auto lines = free_after_.begin() + *first;
      const int after = *std::max_element(lines, lines + size);
      std::fill_n(lines, size, tenancy.last_task + 1);
      if (!is_local) next_ = *first + size;
      return Place{*first * kSharedAlignment, after};
    }
    return std::nullopt;
  }

 private:
  /// The first of `size` lines in a row that are free after `limit` tasks.
  std::optional<int> gap_from(int line, int size, int limit) const {
    const auto found =
        std::search_n(free_after_.begin() + line, free_after_.end(), size, limit, std::less_equal{});
    return found == free_after_.end() ? std::nullopt : std::optional<int>(found - free_after_.begin());
  }
  std::optional<int> highest_gap(int size, int limit) const {
    const auto found =
        std::search_n(free_after_.rbegin(), free_after_.rend(), size, limit, std::less_equal{});
    return found == free_after_.rend() ? std::nullopt : std::optional<int>(free_after_.rend() - found - size);
  }

  std::vector<int> free_after_;  // by line of `kSharedAlignment` bytes
  int next_ = 0;
};

/// How many of the bulk flow's held loads must wait for the very task before theirs. No weights run ahead of
/// such a one. Nothing if the tenancies do not fit.
std::optional<int> count_stalls(const std::vector<std::vector<Tenancy>>& cores, int capacity) {
  int stalls = 0;
  for (const std::vector<Tenancy>& tenancies : cores) {
    HeldAllocator allocator(capacity);
    for (const Tenancy& tenancy : tenancies) {
      const std::optional<HeldAllocator::Place> place = allocator.take(tenancy);
      if (!place) return std::nullopt;
      const bool is_bulk = tenancy.load >= 0 && tenancy.flow == Flow::kBulk;
      stalls += is_bulk && place->after > 0 && place->after == tenancy.first_task ? 1 : 0;
    }
  }
  return stalls;
}

void assign_held(Program& program, CoreStreams& streams, const std::vector<Tenancy>& tenancies) {
  HeldAllocator allocator(program.shared.held_bytes);
  std::array<int, kHeldBarriers> barrier_free_after{};
  for (const Tenancy& tenancy : tenancies) {
    const HeldAllocator::Place place = allocator.take(tenancy).value();
    if (tenancy.load < 0) {
      program.tensors[tenancy.tensor].offset = place.offset;
      continue;
    }
    const auto barrier = std::ranges::min_element(barrier_free_after);
    Load& load = streams.flow(tenancy.flow)[tenancy.load];
    load.held_offset = place.offset;
    load.barrier = static_cast<int>(barrier - barrier_free_after.begin());
    load.after = std::max({load.after, place.after, *barrier});
    *barrier = tenancy.last_task + 1;
  }
}

/// The most that is held at once, and the task at which it is.
struct Peak {
  int bytes = 0;
  int core = 0;
  int task = 0;
};

Peak peak_of(const std::vector<std::vector<Tenancy>>& cores) {
  Peak peak;
  for (int core = 0; core < std::ssize(cores); ++core) {
    std::vector<const Tenancy*> live;
    for (const Tenancy& tenancy : cores[core]) {
      std::erase_if(live, [&](const Tenancy* old) { return old->last_task < tenancy.first_task; });
      live.push_back(&tenancy);
      int bytes = 0;
      for (const Tenancy* held : live) bytes += round_up(held->bytes, kSharedAlignment);
      if (bytes > peak.bytes) peak = {bytes, core, tenancy.first_task};
    }
  }
  return peak;
}

/// Sets each ring's slot size, and returns the small flow's part of all that is streamed.
double size_slots(Program& program) {
  std::array<double, kFlows> streamed{};
  for (int flow = 0; flow < kFlows; ++flow) {
    int slot_bytes = 0;
    for (const CoreStreams& streams : program.cores) {
      slot_bytes = std::max(slot_bytes, program.slot_bytes_for(streams.flows[flow]));
      for (const Load& load : streams.flows[flow])
        if (!load.is_held()) streamed[flow] += static_cast<double>(program.bytes_of(load));
    }
    program.shared.rings[flow].slot_bytes = slot_bytes;
  }
  return streamed[1] / std::max(1.0, streamed[0] + streamed[1]);
}

// Both rings should last equally long, so each gets room in proportion to what passes through it.
void count_slots(SharedPlan& shared, int room, double small_part, int fewest_bulk, const Schedule& schedule) {
  auto& [bulk, small] = shared.rings;
  const int most_small = std::clamp(
      (room - std::max(kFewestSlots, fewest_bulk) * bulk.slot_bytes) / small.slot_bytes, 1, kMaxSlots);
  small.slots = static_cast<int>(std::lround(room * small_part / small.slot_bytes));
  // Activations come from L2, so a few large slots cover their latency, and weights need as many.
  constexpr int kMostLargeSlots = 5;
  small.slots = small.slot_bytes < std::min(bulk.slot_bytes, kChunkBytes)
                    ? round_up(small.slots, kSmallWarps)
                    : std::min({small.slots, kMostLargeSlots, room / (small.slot_bytes + bulk.slot_bytes)});
  small.slots = std::min(std::max(small.slots, kSmallWarps), most_small);
  if (schedule.small_slots > 0) small.slots = schedule.small_slots;
  bulk.slots = std::min(kMaxSlots, (room - small.bytes()) / bulk.slot_bytes);
  if (schedule.bulk_slots > 0) bulk.slots = std::min(bulk.slots, schedule.bulk_slots);
}

// Chunks in flight together all land late. Where a load cannot start before its task and is about a ring
// long, as for a lone row's experts, beginning on the first chunks counts for more than bandwidth.
int usual_urgent_in_flight(const Program& program) {
  constexpr int kFewInFlight = 4;
  int64_t longest = 0;
  for (const CoreStreams& streams : program.cores)
    for (const Load& load : streams.flow(Flow::kBulk))
      if (load.table >= 0) longest = std::max(longest, program.bytes_of(load));
  const bool is_short = longest > 0 && longest <= int64_t{kMaxSlots} * program.shared.rings[0].slot_bytes;
  return is_short ? kFewInFlight : Pacing{}.urgent_in_flight;
}

}  // namespace

void allocate_shared(Program& program, const Schedule& schedule) {
  SharedPlan& shared = program.shared;
  int fewest_bulk = 1;
  for (const NodeInfo& node : program.nodes) {
    shared.scratch_bytes = std::max(shared.scratch_bytes, node.scratch_bytes);
    fewest_bulk = std::max(fewest_bulk, node.fewest_bulk_slots);
  }
  const double small_part = size_slots(program);
  // Where activations are much of the traffic, L2 has no bandwidth to spare. On an H200, prefetching gains 2%
  // at batch 8, and loses up to 5% at 16.
  constexpr int kPrefetched = 12;
  constexpr double kMuch = 0.25;
  if (schedule.prefetch && program.pacing.ahead_in_flight > 0 && small_part < kMuch)
    program.pacing.prefetched = kPrefetched;

  if (schedule.pacing.urgent_in_flight == 0)
    program.pacing.urgent_in_flight = usual_urgent_in_flight(program);

  std::vector<std::vector<Tenancy>> held;
  held.reserve(program.cores.size());
  for (const CoreStreams& streams : program.cores) held.push_back(tenancies(program, streams));
  const Peak peak = peak_of(held);

  // Held memory gets what the rings leave, and more until its pieces fit.
  const int total = program.machine.shared_bytes - shared.scratch_bytes;
  std::optional<int> stalls;
  for (int reserved = peak.bytes;; reserved = shared.held_bytes + kSharedAlignment) {
    count_slots(shared, total - reserved, small_part, fewest_bulk, schedule);
    const auto& [bulk, small] = shared.rings;
    if (bulk.slots < fewest_bulk || small.slots < 1)
      refuse(
          "{} bytes of shared memory are too few for slots of {} and {} bytes, {} of scratch and the {} "
          "held{}",
          program.machine.shared_bytes, bulk.slot_bytes, small.slot_bytes, shared.scratch_bytes, reserved,
          peak.bytes > 0 ? " by " + program.describe(peak.core, peak.task) : "");
    constexpr int kMostUseful = 8;  // times the peak
    const int left = (total - bulk.bytes() - small.bytes()) / kSharedAlignment * kSharedAlignment;
    shared.held_bytes = std::min(left, std::max(reserved, kMostUseful * peak.bytes));
    if ((stalls = count_stalls(held, shared.held_bytes))) break;
  }
  // A deep ring can spare a slot, if that lets it run ahead.
  constexpr int kDeepRing = 8;
  if (auto& bulk = shared.rings[0];
      *stalls >= program.machine.cores && schedule.bulk_slots == 0 &&
      bulk.slots > std::max(kDeepRing, fewest_bulk) &&
      count_stalls(held, shared.held_bytes + bulk.slot_bytes).value_or(*stalls) < *stalls / 2) {
    --bulk.slots;
    shared.held_bytes += bulk.slot_bytes;
  }
  shared.most_bulk_slots = schedule.bulk_slots > 0 ? schedule.bulk_slots : kMaxSlots;
  for (size_t core = 0; core < held.size(); ++core) assign_held(program, program.cores[core], held[core]);
}

}  // namespace vdcores::compiler
