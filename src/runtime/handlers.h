#pragma once

#include <string>
#include <string_view>
#include <typeinfo>
#include <vector>

#include "isa/encoding.h"

namespace vdcores {

namespace cpu {
class Core;
}

/// A header for the kernels' compiler. Its text lasts as long as the process.
struct SourceFile {
  std::string_view name;  // as it is included
  std::string_view text;
};

/// How source code would name the type.
std::string source_name_of(const std::type_info& info);

/// The handlers that programs may call: as functions for the CPU, and as source for a GPU.
struct Handlers {
  std::vector<std::string> names;
  std::vector<void (*)(cpu::Core&, const code::Task&)> functions;
  std::vector<const std::type_info*> types;
  /// Those that define the types. One without text is among the library's own.
  std::vector<SourceFile> headers;

  /// Refuses a name that is taken.
  void add(const Handlers& more);
  /// The C++ name of a handler's type.
  std::string type_of(const std::string& name) const;
};

}  // namespace vdcores
