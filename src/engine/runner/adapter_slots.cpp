#include "engine/runner/adapter_slots.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/require.h"

namespace vdcores {
namespace {

struct SlotSizes {
  int slots, max_rank;
};

// Every slot has room for the largest rank, so a default gives way to whatever was chosen.
SlotSizes choose_sizes(const Projections& projections, const EngineOptions& options, const Backend& backend) {
  constexpr int kUsualSlots = 8;
  // A CPU's slots take memory only as they fill.
  const int64_t budget = backend.total_bytes() / (backend.is_gpu() ? 24 : 4);
  int64_t tile_bytes = 0;
  for (const auto& [name, projection] : projections)
    tile_bytes += projection.down_layout(1).bytes() + projection.up_layout(1).bytes();
  tile_bytes = std::max<int64_t>(tile_bytes, 1);  // a model may have no product that adapters change
  const auto slots_at = [&](int rank) { return budget / (ceil_div(rank, lora::kRankTile) * tile_bytes); };

  SlotSizes sizes{options.max_loras > 0 ? options.max_loras : kUsualSlots, options.max_lora_rank};
  if (sizes.max_rank == 0) {
    sizes.max_rank = kMaxLoraRank;
    while (sizes.max_rank > lora::kRankTile && slots_at(sizes.max_rank) < sizes.slots) sizes.max_rank /= 2;
  }
  if (options.max_loras == 0)
    sizes.slots = static_cast<int>(std::clamp<int64_t>(slots_at(sizes.max_rank), 1, kUsualSlots));
  return sizes;
}

}  // namespace

AdapterSlots::AdapterSlots(Projections projections, const EngineOptions& options, Backend& backend)
    : backend_(backend), projections_(std::move(projections)) {
  const SlotSizes sizes = choose_sizes(projections_, options, backend);
  max_rank_ = sizes.max_rank;
  slots_.resize(sizes.slots);
  for (const auto& [name, projection] : projections_) {
    offsets_[name + kDownPool] = std::exchange(bytes_, bytes_ + projection.down_layout(pool_tiles()).bytes());
    offsets_[name + kUpPool] = std::exchange(bytes_, bytes_ + projection.up_layout(pool_tiles()).bytes());
  }
  if (options.max_loras > 0 || options.max_lora_rank > 0) take_memory();
}

void AdapterSlots::take_memory() {
  const std::scoped_lock lock(memory_mutex_);
  if (memory_) return;
  require(bytes_ <= backend_.free_bytes(),
          "too little memory: max_loras={} at max_lora_rank={} takes {} MiB, and {} has {} MiB; slots that "
          "these options ask for are taken before the KV cache",
          slots(), max_rank_, bytes_ >> 20, backend_.description(), backend_.free_bytes() >> 20);
  memory_ = backend_.allocate(bytes_);
}

std::byte* AdapterSlots::find(const std::string& name) const {
  const auto entry = offsets_.find(name);
  return entry == offsets_.end() ? nullptr : memory_.get() + entry->second;
}

AdapterHandle AdapterSlots::register_adapter(const std::string& folder,
                                             const std::function<void(int)>& prepare) {
  auto adapter = std::make_shared<const Adapter>(folder, projections_);
  require(adapter->rank() <= max_rank_, "{}: the adapter has rank {}, but max_lora_rank is {}", folder,
          adapter->rank(), max_rank_);
  take_memory();
  prepare(adapter->rank());
  const std::scoped_lock lock(registry_mutex_);
  registered_[next_handle_] = std::move(adapter);
  return next_handle_++;
}

void AdapterSlots::unregister(AdapterHandle adapter) {
  const std::scoped_lock lock(registry_mutex_);
  registered_.erase(adapter);
}

void AdapterSlots::begin_load(AdapterHandle adapter, int slot) {
  const std::scoped_lock lock(registry_mutex_);
  std::shared_ptr<const Adapter> source = registered_.at(adapter);
  for (const auto& [name, projection] : projections_)
    slots_[slot].tiles[projection.kind] = {slot * slot_tiles(), source->tiles(projection.kind)};
  slots_[slot].loading = std::async(std::launch::async, [this, source = std::move(source), slot]() mutable {
    copy_in(*std::exchange(source, {}), slot);  // the future may keep this function, but not the file
  });
}

void AdapterSlots::copy_in(const Adapter& adapter, int slot) {
  const int first_tile = slot * slot_tiles();
  const auto upload = [&](const std::string& pool, const Layout& before, const std::vector<bf16>& values) {
    backend_.upload(find(pool) + before.bytes(), values.data(),
                    static_cast<int64_t>(values.size() * sizeof(bf16)));
  };
  for (const auto& [name, projection] : projections_) {
    if (adapter.tiles(projection.kind) == 0) continue;
    upload(name + kDownPool, projection.down_layout(first_tile), adapter.pack_down(projection));
    upload(name + kUpPool, projection.up_layout(first_tile), adapter.pack_up(projection));
  }
}

bool AdapterSlots::is_loaded(int slot) {
  auto& [tiles, loading] = slots_[slot];
  if (!loading.valid()) return !tiles.empty();
  if (loading.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  try {
    loading.get();
  } catch (const DeviceError&) {
    tiles.clear();
    throw;
  } catch (const std::exception& error) {
    tiles.clear();
    throw InputError(error.what());  // whatever else the cause, only this adapter's requests fail
  }
  return true;
}

const std::map<std::string, Span>& AdapterSlots::tiles(int slot) const {
  require(slot >= 0 && slot < slots() && !slots_[slot].tiles.empty() && !slots_[slot].loading.valid(),
          "a step names adapter slot {}, which is not loaded", slot);
  return slots_[slot].tiles;
}

}  // namespace vdcores
