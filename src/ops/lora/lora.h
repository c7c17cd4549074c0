#pragma once

#include <string>

#include "ops/linear/linear.h"
#include "ops/lora/plan.h"

namespace vdcores {

/// A projection's pools, as ops/lora/records.h describes them.
struct LoraOperands {
  Value down, up;
  lora::PartMap map{};
};

/// As `linear`, with each row's adapter added to the product. A gate and an addend exclude each other.
Value adapted_linear(Graph& graph, const std::string& name, Value x, Value weight, LinearOptions options,
                     const LoraPlan& plan, const LoraOperands& adapters);

}  // namespace vdcores
