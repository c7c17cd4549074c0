#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "models/weights.h"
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

  static Device wrap(std::unique_ptr<Backend> opened);

  /// Waits until no more than `runs` are in flight. The caller holds `mutex`.
  void drain_to(int runs);
  /// Packs a user's tensors, which have the names of the weights' parts.
  DeviceWeights pack(const WeightSpecs& specs, const Tensors& parts);

  std::shared_ptr<Backend> backend;  // tensors that it allocated share it
  std::mutex mutex;
  std::deque<Owners> in_flight;
};

/// Makes a `cudaStream_t` wait for the runs that any `Device` has queued on that GPU. The host does not wait.
void order_stream_after_runs(int cuda_device, void* stream);

}  // namespace vdcores::graph
