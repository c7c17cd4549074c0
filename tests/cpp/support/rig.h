#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "runtime/backend.h"

namespace vdcores::testing {

/// A graph, compiled and loaded, with zeroed memory for each of its external tensors. Their contents come
/// and go by name, as floats row after row.
class Rig {
 public:
  Rig(Backend& backend, const Graph& graph);

  const Program& program() const { return *program_; }

  void write(const std::string& name, const std::vector<float>& values);
  std::byte* address_of(const std::string& name) const { return externals_.at(name).memory.get(); }
  std::vector<float> read(const std::string& name) const;

  void launch(std::span<const int32_t> table = {}, Trace* trace = nullptr);
  void run(std::span<const int32_t> table = {}, Trace* trace = nullptr) {
    launch(table, trace);
    backend_.wait();
  }

 private:
  struct External {
    Layout layout;
    Buffer memory;
  };

  Backend& backend_;
  VerifiedProgram program_;
  std::map<std::string, External> externals_;
  std::vector<std::byte*> arguments_;
  std::shared_ptr<Executable> executable_;
};

/// Seeded, from -`most` to `most`. Sums of these are exact in any order.
std::vector<float> whole_numbers(int count, uint64_t seed, int most = 8);

}  // namespace vdcores::testing
