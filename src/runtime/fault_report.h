#pragma once

#include <array>
#include <string>
#include <vector>

#include "isa/program.h"
#include "runtime/frame.h"

namespace vdcores {

/// The little of a program that is needed to put a `Fault` into words.
class FaultReporter {
 public:
  explicit FaultReporter(const Program& program);

  std::string explain(const Fault& fault) const;

 private:
  struct LoadLabel {
    int task = 0;
    int tensor = 0;
  };
  struct CoreLabels {
    std::vector<int> nodes;  // by task
    std::array<std::vector<LoadLabel>, kFlows> loads;
  };

  std::vector<NodeInfo> nodes_;
  std::vector<std::string> tensors_;
  std::vector<CoreLabels> cores_;
};

}  // namespace vdcores
