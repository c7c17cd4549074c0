#include "engine/adapter_pool.h"

#include <algorithm>
#include <utility>

#include "base/require.h"

namespace vdcores {

AdapterPool::AdapterPool(Runner& runner) : runner_(runner), slots_(runner.limits().adapter_slots) {}

void AdapterPool::load(const std::string& name, const std::string& folder) {
  require(!name.empty(), "an adapter's name must not be empty");
  require(!slots_.empty(), "cannot load adapter '{}': the engine has no adapter slots; set max_loras", name);
  // Reading the folder is slow, and must not hold up requests.
  const auto adapter = std::make_shared<const AdapterHandle>(runner_.register_adapter(folder));
  const std::scoped_lock lock(mutex_);
  if (named_.try_emplace(name, adapter).second) return;
  unloaded_.push_back(adapter);
  refuse("an adapter named '{}' is already loaded", name);
}

void AdapterPool::unload(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  auto entry = named_.extract(name);
  require(!entry.empty(), "no adapter named '{}' is loaded", name);
  unloaded_.push_back(std::move(entry.mapped()));
}

AdapterRef AdapterPool::find(const std::string& name) const {
  if (name.empty()) return nullptr;
  const std::scoped_lock lock(mutex_);
  const auto found = named_.find(name);
  require(found != named_.end(), "no adapter named '{}' is loaded", name);
  return found->second;
}

std::vector<std::string> AdapterPool::names() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> names;
  names.reserve(named_.size());
  for (const auto& [name, adapter] : named_) names.push_back(name);
  return names;
}

bool AdapterPool::has_unloaded() const {
  const std::scoped_lock lock(mutex_);
  return !unloaded_.empty();
}

int AdapterPool::pin(AdapterHandle adapter) {
  int slot = slot_of(adapter);
  if (slot == kNone) {
    slot = least_recently_used();
    if (slot == kNone) return kNone;
    slots_[slot] = {};
    try {
      runner_.begin_load(adapter, slot);
      slots_[slot].adapter = adapter;
      slots_[slot].loading = true;
    } catch (const InputError& error) {
      record_failure(slot, error);
    }
  }
  ++slots_[slot].pins;
  return slot;
}

void AdapterPool::unpin(int slot) {
  --slots_[slot].pins;
  slots_[slot].last_use = ++clock_;
}

bool AdapterPool::is_ready(int slot) {
  if (is_loading(slot)) return false;
  require(slots_[slot].adapter.has_value(), "{}", slots_[slot].error);
  return true;
}

void AdapterPool::drop_unloaded() {
  const std::scoped_lock lock(mutex_);
  for (auto adapter = unloaded_.begin(); adapter != unloaded_.end();) {
    const AdapterHandle handle = **adapter;
    const int slot = slot_of(handle);
    // Nothing can take a new reference to an adapter that has no name, so a count of one is final.
    if (adapter->use_count() > 1 || (slot != kNone && is_loading(slot))) {
      ++adapter;
      continue;
    }
    if (slot != kNone) slots_[slot].adapter.reset();
    adapter = unloaded_.erase(adapter);
    runner_.unregister(handle);
  }
}

int AdapterPool::slot_of(AdapterHandle adapter) const {
  const auto found = std::ranges::find(slots_, std::optional(adapter), &Slot::adapter);
  return found == slots_.end() ? kNone : static_cast<int>(found - slots_.begin());
}

int AdapterPool::least_recently_used() {
  int oldest = kNone;
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    if (slots_[slot].pins > 0 || is_loading(slot)) continue;
    if (!slots_[slot].adapter) return slot;
    if (oldest == kNone || slots_[slot].last_use < slots_[oldest].last_use) oldest = slot;
  }
  return oldest;
}

bool AdapterPool::is_loading(int slot) {
  try {
    if (slots_[slot].loading) slots_[slot].loading = !runner_.is_loaded(slot);
  } catch (const InputError& error) {
    record_failure(slot, error);
  }
  return slots_[slot].loading;
}

void AdapterPool::record_failure(int slot, const InputError& error) {
  slots_[slot].adapter.reset();
  slots_[slot].loading = false;
  slots_[slot].error = error.what();
}

}  // namespace vdcores
