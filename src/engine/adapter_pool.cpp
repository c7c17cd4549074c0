#include "engine/adapter_pool.h"

#include <algorithm>

#include "base/require.h"

namespace vdcores {

AdapterPool::AdapterPool(Runner& runner) : runner_(runner), slots_(runner.limits().adapter_slots) {}

void AdapterPool::load(const std::string& name, const std::string& folder) {
  require(!name.empty(), "an adapter's name must not be empty");
  require(!slots_.empty(), "cannot load adapter '{}': the engine has no adapter slots; set max_loras", name);
  // Reading the folder is slow, and must not hold up requests.
  const auto unregister = [&runner = runner_](const AdapterHandle* handle) {
    runner.unregister(*handle);
    delete handle;
  };
  const AdapterHandle handle = runner_.register_adapter(folder);
  const AdapterRef adapter(new AdapterHandle(handle), unregister);
  const std::scoped_lock lock(mutex_);
  require(named_.try_emplace(name, adapter).second, "an adapter named '{}' is already loaded", name);
}

void AdapterPool::unload(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  require(named_.erase(name) == 1, "no adapter named '{}' is loaded", name);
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

int AdapterPool::pin(const AdapterRef& adapter) {
  int slot = slot_of(adapter);
  if (slot == kNone) {
    slot = least_recently_used();
    if (slot == kNone) return kNone;
    slots_[slot] = {};
    try {
      runner_.begin_load(*adapter, slot);
      slots_[slot].adapter = adapter;
      slots_[slot].loading = true;
    } catch (const Error&) {
      record_failure(slot);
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
  if (slots_[slot].failure) std::rethrow_exception(slots_[slot].failure);
  return true;
}

int AdapterPool::slot_of(const AdapterRef& adapter) const {
  const auto found = std::ranges::find(slots_, adapter, [](const Slot& slot) { return slot.adapter.lock(); });
  return found == slots_.end() ? kNone : static_cast<int>(found - slots_.begin());
}

int AdapterPool::least_recently_used() {
  int oldest = kNone;
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    if (slots_[slot].pins > 0 || is_loading(slot)) continue;
    if (slots_[slot].adapter.expired()) return slot;
    if (oldest == kNone || slots_[slot].last_use < slots_[oldest].last_use) oldest = slot;
  }
  return oldest;
}

bool AdapterPool::is_loading(int slot) {
  try {
    if (slots_[slot].loading) slots_[slot].loading = !runner_.is_loaded(slot);
  } catch (const Error&) {
    record_failure(slot);
  }
  return slots_[slot].loading;
}

void AdapterPool::record_failure(int slot) {
  slots_[slot].adapter.reset();
  slots_[slot].loading = false;
  slots_[slot].failure = std::current_exception();
}

}  // namespace vdcores
