"""Gathers the blocks and items of the newer APIs into Chat Completions' messages and tools."""

from collections.abc import Mapping
from typing import Any

from vdcores.checks import Text
from vdcores.protocol import Object, Part, read_typed


class TextPart(Part):
    text: Text


def texts_of(content: str | list[Any], kinds: Mapping[str, type[TextPart]], where: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [read_typed(kinds, part, f"{where}[{i}]").text for i, part in enumerate(content)]


def function_tool(name: str, description: str | None, parameters: Object | None, strict: bool) -> Object:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def named_function(name: str) -> Object:
    return {"type": "function", "function": {"name": name}}


class Turns:
    """An assistant's thinking, text and calls become one message, if they come in that order."""

    def __init__(self, joins_users: bool = False) -> None:
        self._joins_users = joins_users
        self.messages: list[Object] = []

    def say(self, role: str, texts: list[str]) -> None:
        parts = [{"type": "text", "text": text} for text in texts]
        if role == "assistant":
            self._assistant("content")["content"] = parts
        elif role in ("system", "developer") and [m["role"] for m in self.messages[:2]] == ["system"]:
            self.messages[0]["content"] += parts  # most templates take one system message
        elif role == "user" and self._joins_users and [m["role"] for m in self.messages[-1:]] == ["user"]:
            self.messages[-1]["content"] += parts
        else:
            self.messages.append({"role": "system" if role == "developer" else role, "content": parts})

    def think(self, text: str) -> None:
        if text:
            self._assistant("content", "tool_calls", "reasoning_content")["reasoning_content"] = text

    def call(self, identity: str, name: str, arguments: str | Object) -> None:
        call = {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def result(self, identity: str, texts: list[str]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": identity, "content": "\n".join(texts)})

    def _assistant(self, *without: str) -> Object:
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or any(key in last for key in without):
            self.messages.append({"role": "assistant"})
        return self.messages[-1]
