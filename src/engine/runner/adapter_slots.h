#pragma once

#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "checkpoint/adapter.h"
#include "engine/runner.h"
#include "runtime/backend.h"

namespace vdcores {

/// The adapters that a runner knows, and the few that are on its device. `Runner` has the contract of
/// the members that it shares.
class AdapterSlots {
 public:
  /// Takes the slots' memory if an option asks for slots, and else leaves that to the first adapter. Options
  /// of 0 get sizes that are small beside the device's memory.
  AdapterSlots(Projections projections, const EngineOptions& options, Backend& backend);

  int slots() const { return static_cast<int>(slots_.size()); }
  int max_rank() const { return max_rank_; }
  /// Rank tiles in each pool.
  int pool_tiles() const { return slots() * slot_tiles(); }
  /// A pool's address, or null for an unknown name. Pools have one once an adapter is registered.
  std::byte* find(const std::string& name) const;

  /// Calls `prepare(rank)` once the folder has passed its checks.
  AdapterHandle register_adapter(const std::string& folder, const std::function<void(int)>& prepare);
  void begin_load(AdapterHandle adapter, int slot);
  bool is_loaded(int slot);
  void unregister(AdapterHandle adapter);

  /// For each kind of projection, where a loaded slot's tiles lie in the pools.
  const std::map<std::string, Span>& tiles(int slot) const;

 private:
  struct Slot {
    std::map<std::string, Span> tiles;  // empty if the slot is
    std::future<void> loading;          // its destructor waits
  };

  int slot_tiles() const { return ceil_div(max_rank_, lora::kRankTile); }
  void take_memory();
  void copy_in(const Adapter& adapter, int slot);

  Backend& backend_;
  Projections projections_;
  int max_rank_ = 0;
  int64_t bytes_ = 0;
  std::map<std::string, int64_t> offsets_;

  std::mutex memory_mutex_;  // not the registry's, for which steps wait
  Buffer memory_;

  std::mutex registry_mutex_;  // guards the next two
  std::map<AdapterHandle, std::shared_ptr<const Adapter>> registered_;
  AdapterHandle next_handle_ = 0;

  std::vector<Slot> slots_;  // last, so that loads end before the rest goes
};

}  // namespace vdcores
