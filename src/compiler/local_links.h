#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "compiler/sources.h"

namespace vdcores::compiler {

/// Dynamic fusion: keeps in a core's shared memory what its tasks write for its later tasks. A held
/// port that wants just that range sees it in place. For any other, the memory core copies the chunks
/// out of it, so the handler cannot tell the difference.
class LocalLinks {
 public:
  LocalLinks(Plan& plan, SpareStores& spare_stores);

  /// Tasks come in graph order. `sources` are all that write some of `range`.
  std::optional<Route> route(const PlannedTask& task, const PortInfo& port, const Range& range,
                             const Sources& sources, Flow flow);

 private:
  /// A local tensor, and the part of a value that it has.
  struct Kept {
    int tensor = -1;
    Layout layout;
    Region box;
    Sources sources;
    int counted_to = 0;  // the first node at which `bytes_` does not include it
  };

  bool has_room(const PlannedTask& task, const std::vector<Kept>& siblings, const Kept& kept) const;
  void add_tensor(const Range& range, Kept& kept);

  Plan& plan_;
  SpareStores& spare_stores_;
  std::map<std::pair<int, int>, std::vector<Kept>> kept_;  // by value and core
  std::vector<std::vector<int64_t>> bytes_;                // kept, by core and node
};

}  // namespace vdcores::compiler
