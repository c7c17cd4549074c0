// Turns a compute micro-op into a call of its handler, on any back end.
#pragma once

#include <utility>

#include "isa/signature.h"
#include "runtime/frame.h"

namespace vdcores {

/// A port's range, or one chunk of it, as it lies in shared memory.
template <class T>
VD_DEVICE Tile<T> packed_tile(const std::byte* data, int rows, int cols, int group_shift) {
  return {data, rows, cols, round_up(cols * int{sizeof(T)}, kUnitBytes) << group_shift, group_shift};
}

/// A held port that must have landed when the handler starts.
template <class Port>
concept HeldAtOnce = Port::kKind == PortKind::kHeld && !requires(Port port) { port.open(); };

template <class Port, int Index, int Inputs, class Core>
VD_DEVICE Port make_port(Core& core, const code::Task& task) {
  if constexpr (kIsOutput<Port>) {
    return Port(task, Index - Inputs, core.bases());
  } else if constexpr (Port::kKind == PortKind::kStream || requires(Port port) { port.open(); }) {
    return Port(core, task.inputs[Index]);
  } else if constexpr (Port::kKind == PortKind::kHeld && Core::kIsGpu) {
    return {core.template landed<typename Port::Element>(task.inputs[Index])};
  } else if constexpr (Port::kKind == PortKind::kHeld) {
    return {core.template held<typename Port::Element>(task.inputs[Index])};
  } else {
    const code::Input& input = task.inputs[Index];
    const int32_t* words = core.frame().table + input.offset;
    const bool listed = input.rows < 0;
    return {reinterpret_cast<const typename Port::Element*>(listed ? core.frame().table + words[0] : words),
            listed ? words[1] : input.rows};
  }
}

template <class Handler, class Core, class... Ports, int... Index>
VD_DEVICE void call_with_ports(Core& core, const code::Task& task, TypeList<Ports...> /*ports*/,
                               std::integer_sequence<int, Index...> /*indices*/) {
  constexpr int kInputs = (0 + ... + (kIsOutput<Ports> ? 0 : 1));
  static_assert(kInputs <= kMaxInputs && sizeof...(Ports) - kInputs <= kMaxOutputs);
  static_assert(((kIsOutput<Ports> == (Index >= kInputs)) && ...), "inputs come before outputs");
  constexpr uint32_t kHeldPorts = (0U | ... | (HeldAtOnce<Ports> ? 1U << Index : 0U));
  if constexpr (Core::kIsGpu && kHeldPorts != 0) core.await_held(task, kHeldPorts);
  Handler::run(core, *reinterpret_cast<const typename Handler::Args*>(task.args),
               make_port<Ports, Index, kInputs>(core, task)...);
}

template <class Handler, class Core, class... Ports>
VD_DEVICE void call_with_ports(Core& core, const code::Task& task, TypeList<Ports...> ports) {
  call_with_ports<Handler>(core, task, ports, std::make_integer_sequence<int, sizeof...(Ports)>{});
}

template <class Handler, class Core>
VD_DEVICE void invoke(Core& core, const code::Task& task) {
  call_with_ports<Handler>(core, task, PortsOf<Handler, Core>{});
}

/// Variants that differ only in what a GPU's compiler knows name one of them as `OnHost`, and share its code.
template <class Handler, class Core>
constexpr auto host_function() {
  if constexpr (requires { typename Handler::OnHost; }) {
    return &invoke<typename Handler::OnHost, Core>;
  } else {
    return &invoke<Handler, Core>;
  }
}

/// Runs the handler at `task.handler` in the list. On a GPU, calls through pointers would spill registers.
template <class Core, class... Handlers>
VD_DEVICE void dispatch(TypeList<Handlers...> /*handlers*/, Core& core, const code::Task& task) {
#if VD_HOST
  static constexpr void (*kFunctions[])(Core&, const code::Task&) = {host_function<Handlers, Core>()...};
  kFunctions[task.handler](core, task);
#else
  const uint32_t wanted = task.handler;
  uint32_t index = 0;
  static_cast<void>(((wanted == index++ && (invoke<Handlers>(core, task), true)) || ...));
#endif
}

}  // namespace vdcores
