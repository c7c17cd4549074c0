// What the source that is generated for a plugin is made of. An operator of a plugin is a handler
// (see isa/ports.h) that may also have any of
//
//   static Value build(Graph&, const std::string& name, const Call&);   called by its `kName`
//   static Value replace_linear(...), replace_attention(...);           see `Plugin`
#pragma once

#include <utility>
#include <vector>

#include "headers_digest.h"
#include "ops/plugin.h"
#include "runtime/instantiate.h"

namespace vdcores {

template <class Operator>
void add_to(Plugin& plugin) {
  const auto replace = [&](auto function, auto replacement) {
    require(plugin.*function == Plugin{}.*function,
            "{} replaces what another operator of its plugin replaces", Operator::kName);
    plugin.*function = replacement;
    plugin.changes_models = true;
  };
  if constexpr (requires { &Operator::build; }) plugin.operators[Operator::kName] = &Operator::build;
  if constexpr (requires { &Operator::replace_linear; }) replace(&Plugin::linear, &Operator::replace_linear);
  if constexpr (requires { &Operator::replace_attention; })
    replace(&Plugin::attention, &Operator::replace_attention);
}

/// `headers` define the operators, and join the compilation of every GPU kernel that calls one.
template <class... Operators>
Plugin make_plugin(std::vector<SourceFile> headers, std::vector<graph::Family> families) {
  Plugin plugin{instantiate(TypeList<Operators...>{}, std::move(headers))};
  (add_to<Operators>(plugin), ...);
  plugin.families = std::move(families);
  return plugin;
}

}  // namespace vdcores

// NOLINTNEXTLINE(misc-definitions-in-headers): a plugin has one source file
extern "C" [[gnu::visibility("default")]] const char vdcores_plugin_headers[] = VDCORES_HEADERS_DIGEST;
