"""The tools of a chat request, and what its `tool_choice` allows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from vdcores._core import InputError
from vdcores.tokenizer import check_unicode

MAX_TOOLS = 512


class TextFunction(dict[str, Any]):
    """A function whose one argument, `input`, is held to a grammar. The template sees only the dict."""

    grammar: Mapping[str, str]  # its `syntax`, "lark" or "regex", and its `definition`


@dataclass(frozen=True)
class ToolChoice:
    """A reply may call `functions`, by name. If `offered` and there are none, calls are barred."""

    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    offered: bool = False
    required: bool = False
    parallel: bool = True

    def within(self, shown: Collection[str]) -> "ToolChoice":
        """Unless a call is forced, the model may call only the functions that its prompt shows."""
        if self.required:
            return self
        functions = {name: function for name, function in self.functions.items() if name in shown}
        return replace(self, functions=functions, offered=bool(shown))


def choose_tools(tools: Sequence[Any] | None, choice: Any, parallel: bool) -> ToolChoice:
    if not isinstance(tools, list | tuple | None):
        raise InputError("tools must be a list")
    if tools and len(tools) > MAX_TOOLS:
        raise InputError(f"tools has {len(tools)} entries, but the limit is {MAX_TOOLS}")
    functions = {}
    for i, tool in enumerate(tools or ()):
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if name:
                check_unicode(f"tools[{i}].function.name", name)
                if not isinstance(function.get("parameters") or {}, dict):
                    raise InputError(f"tools[{i}].function.parameters must be a JSON schema")
                functions[name] = function
            case _:
                raise InputError(f"tools[{i}] must have the type 'function', and a function.name")
    match choice:
        case "auto":
            return ToolChoice(functions, bool(functions), False, parallel)
        case "none":
            return ToolChoice({}, bool(functions))
        case "required" if functions:
            return ToolChoice(functions, True, True, parallel)
        case {"type": "function", "function": {"name": str(name)}} if name in functions:
            return ToolChoice({name: functions[name]}, True, True, False)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
            allowed = {name: functions[name] for name in (_allowed(tool, functions) for tool in listed)}
            if allowed or mode == "auto":
                return ToolChoice(allowed, bool(functions), mode == "required", parallel)
    raise InputError(
        "tool_choice must be none, auto or, with tools, required, allowed_tools or one of their functions"
    )


def _allowed(tool: object, functions: Mapping[str, object]) -> str:
    match tool:
        case {"function": {"name": str(name)}} if name in functions:
            return name
    raise InputError(f"tool_choice allows {tool!r:.80}, which is not one of the tools")
