"""Finds a checkpoint's chat template, and gives it messages in the form that it expects."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vdcores import sandbox
from vdcores._core import InputError
from vdcores.files import read_checkpoint_text, read_config, read_text, without_nulls

Json = Mapping[str, Any]
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class ChatTemplate:
    """The chat template of the checkpoint in `folder`, or the one in the file `override`."""

    def __init__(self, folder: Path, override: Path | None = None) -> None:
        config = read_config(folder / "tokenizer_config.json")
        self._special_tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in (read_config(folder / "special_tokens_map.json") | config).items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        self._path = override or folder / "chat_template.jinja"
        if override or self._path.exists():
            source = read_text(override) if override else read_checkpoint_text(self._path)
        else:
            self._path, source = folder / "tokenizer_config.json", config.get("chat_template", [])
        named = [{"name": "default", "template": source}] if isinstance(source, str) else source
        try:
            self._sources = {entry["name"]: entry["template"] for entry in named}
        except (KeyError, TypeError):
            raise InputError(f"{self._path}: chat_template must be text") from None

    def source(self, with_tools: bool = False) -> str:
        name = "tool_use" if with_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise InputError(f"{self._path.parent} has no chat template; give --chat-template")
        return str(self._sources[name])

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        variables: Json | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError("messages must be a list of at least one message")
        given = {
            "messages": [_message(m, f"messages[{i}]") for i, m in enumerate(messages)],
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
        if clash := given.keys() & (variables or {}).keys():
            raise InputError(f"chat_template_kwargs cannot set {min(clash)}")
        source = self.source(bool(tools))
        context = {"documents": None, **self._special_tokens, **(variables or {}), **given}
        try:
            return sandbox.render(source, context)
        except sandbox.RenderError as error:
            raise InputError(f"the chat template ({self._path.name}): {error}") from None


def _message(message: object, where: str) -> dict[str, Any]:
    """A message in OpenAI's form, in the form that templates expect."""
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise InputError(f"{where} must be an object whose role is one of {', '.join(_ROLES)}")
    result = without_nulls(message)
    if result["role"] == "developer":
        result["role"] = "system"
    if "content" not in result and result["role"] != "assistant":
        raise InputError(f"{where} has no content")
    result["content"] = _content(result.get("content", ""), f"{where}.content")
    if calls := result.pop("tool_calls", None):
        try:
            result["tool_calls"] = [_tool_call(call) for call in calls]
        except (AttributeError, KeyError, TypeError):
            raise InputError(f"{where}.tool_calls must be a list of function calls") from None
    return result


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"{where} must be text or a list of text parts")
    for i, part in enumerate(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise InputError(f"{where}[{i}] is not a text part (its type is {kind!r:.40})")
    return "\n".join(part["text"] for part in content)


def _tool_call(call: Json) -> Json:
    """OpenAI sends arguments as JSON text, which a template would quote a second time."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {"name": call["function"]["name"], "arguments": arguments}}
