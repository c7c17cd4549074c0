// What a plugin gives: its operators, and their handlers.
#pragma once

#include "ops/linear/linear.h"

#if VD_HOST

#include <map>
#include <span>
#include <string>

#include "ops/attention/attention.h"
#include "runtime/handlers.h"
#include "vdcores/family.h"
#include "vdcores/plugin.h"

namespace vdcores {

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
  Handlers handlers;
  std::map<std::string, Value (*)(Graph&, const std::string&, const Call&)> operators;

  // The built-in models call these, so that a plugin can replace them.
  decltype(&vdcores::linear) linear = &vdcores::linear;
  decltype(&vdcores::attention) attention = &vdcores::attention;
  bool changes_models = false;

  std::vector<graph::Family> families;
};

/// One with nothing of its own while none is loaded.
const Plugin& plugin();

/// A plugin has its own copy of the library, with which its families build their graphs. This tells that
/// copy.
void adopt_plugin(const Plugin& itself);

}  // namespace vdcores

#endif
