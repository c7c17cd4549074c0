#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/runner.h"

namespace vdcores {

/// Keeps an adapter registered, even after its name is unloaded. Null is the base model.
using AdapterRef = std::shared_ptr<const AdapterHandle>;

/// Names any number of adapters, and keeps those used last in the device's few slots.
class AdapterPool {
 public:
  explicit AdapterPool(Runner& runner);

  // From any thread.
  void load(const std::string& name, const std::string& folder);
  void unload(const std::string& name);
  /// An empty name is the base model. An unknown one throws `InputError`.
  [[nodiscard]] AdapterRef find(const std::string& name) const;
  [[nodiscard]] std::vector<std::string> names() const;

  // From the stepping thread.
  /// Holds a slot for the adapter, and starts to load it if need be. `kNone` while every slot is taken.
  int pin(const AdapterRef& adapter);
  void unpin(int slot);
  /// Whether a pinned slot can be used yet. Throws what `Runner::is_loaded` threw if its load failed.
  bool is_ready(int slot);

 private:
  struct Slot {
    std::weak_ptr<const AdapterHandle> adapter;
    int pins = 0;
    int64_t last_use = 0;
    bool loading = false;
    std::exception_ptr failure;
  };

  [[nodiscard]] int slot_of(const AdapterRef& adapter) const;
  int least_recently_used();
  bool is_loading(int slot);
  void record_failure(int slot);

  Runner& runner_;
  std::vector<Slot> slots_;
  int64_t clock_ = 0;

  mutable std::mutex mutex_;  // Guards the names.
  std::map<std::string, AdapterRef> named_;
};

}  // namespace vdcores
