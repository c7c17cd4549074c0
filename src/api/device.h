#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "runtime/backend.h"
#include "vdcores/graph.h"

namespace vdcores::graph {

/// A back end, and what its runs in flight must keep alive.
struct DeviceState {
  using Owners = std::vector<std::shared_ptr<const void>>;

  explicit DeviceState(std::unique_ptr<Backend> opened) : backend(std::move(opened)) {}
  DeviceState(const DeviceState&) = delete;
  DeviceState& operator=(const DeviceState&) = delete;
  ~DeviceState();

  /// For tests, which make a back end of their own.
  static Device wrap(std::unique_ptr<Backend> opened) {
    return Device(std::make_shared<DeviceState>(std::move(opened)));
  }

  /// Waits until no more than `runs` are in flight. The caller holds `mutex`.
  void drain_to(int runs);

  std::shared_ptr<Backend> backend;  // tensors that it allocated share it
  std::mutex mutex;
  std::deque<Owners> in_flight;
};

}  // namespace vdcores::graph
