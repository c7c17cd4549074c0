// Reads a handler's ports off the parameters of its `run`.
#pragma once

#include <string>
#include <type_traits>

#include "isa/ports.h"

namespace vdcores {

template <class... Ts>
struct TypeList {};

/// A core on which nothing runs. It lets the host name a handler's parameters.
struct AbstractCore {
  template <class T>
  struct Stream {
    using Element = T;
    static constexpr PortKind kKind = PortKind::kStream;
  };
  template <class T>
  struct Streams : Stream<T> {
    static constexpr bool kFollowsLocalList = true;
  };
};

template <class Port>
constexpr bool kIsOutput = std::is_base_of_v<OutputPort, Port>;

template <class Run>
struct Signature;

template <class Core, class Args, class... Port>
struct Signature<void (*)(Core&, const Args&, Port...)> {
  using Ports = TypeList<Port...>;
};

template <class Handler, class Core = AbstractCore>
using PortsOf = typename Signature<decltype(&Handler::template run<Core>)>::Ports;

#if VD_HOST
/// The name by which programs call a handler, such as "linear<8>" or "linear<8,fp8>".
template <class Handler>
std::string handler_name() {
  std::string name = Handler::kName;
  if constexpr (requires { Handler::kVariant; }) {
    name.append("<").append(std::to_string(Handler::kVariant));
    if constexpr (requires { Handler::kDetail; })
      if (*Handler::kDetail != '\0') name.append(",").append(Handler::kDetail);
    name.append(">");
  }
  return name;
}
#endif

}  // namespace vdcores
