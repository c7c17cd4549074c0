// What a plugin gives: its operators, and runtimes that have their handlers beside the built-in ones. A
// GPU kernel is compiled as a whole, so a plugin brings its own.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "ops/attention/attention.h"
#include "ops/linear/linear.h"
#include "vdcores/plugin.h"

namespace vdcores {

class Backend;

/// The operands of an operator that is called by name.
struct Call {
  std::span<const Value> inputs;
  std::span<const float> parameters;

  void expect(const std::string& name, size_t input_count, size_t parameter_count) const {
    require(inputs.size() == input_count && parameters.size() == parameter_count,
            "{}: takes {} inputs and {} parameters, not {} and {}", name, input_count, parameter_count,
            inputs.size(), parameters.size());
  }
};

struct Plugin {
  const char* version = VDCORES_VERSION;  // first, so that any version can read it
  std::map<std::string, Value (*)(Graph&, const std::string&, const Call&)> operators;

  // The built-in models call these, so that a plugin can replace them.
  decltype(&vdcores::linear) linear = &vdcores::linear;
  decltype(&vdcores::attention) attention = &vdcores::attention;
  bool changes_models = false;

  std::unique_ptr<Backend> (*open_cpu)(int threads, const std::optional<Machine>& imitated) = nullptr;
  std::unique_ptr<Backend> (*open_gpu)(int index) = nullptr;
};

/// One with nothing of its own while none is loaded.
const Plugin& plugin();

}  // namespace vdcores
