"""Reads conversations in OpenAI's form."""

import json
import secrets
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from vdcores._core import InputError
from vdcores.files import without_nulls

Message = dict[str, Any]
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates differ in which they read
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class ExactNumbers:
    """Carries the numbers that a float cannot hold through a template, as integers that stand for them."""

    def __init__(self) -> None:
        self._prefix = str(10**19 + secrets.randbelow(10**19))
        self._digits: list[str] = []

    def parse(self, digits: str) -> float:
        with suppress(ArithmeticError):
            if Decimal(repr(float(digits))) == Decimal(digits):
                return float(digits)
        self._digits.append(digits)
        return int(f"{self._prefix}{len(self._digits) - 1:09}")

    def restore(self, text: str) -> str:
        first, *rest = text.split(self._prefix)
        digits = {f"{i:09}": number for i, number in enumerate(self._digits)}
        return first + "".join(digits.get(part[:9], part[:9]) + part[9:] for part in rest)


def read_messages(messages: object, numbers: ExactNumbers) -> list[Message]:
    """The messages in the form that templates expect."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list of at least one message")
    return [_message(message, f"messages[{i}]", numbers) for i, message in enumerate(messages)]


def _message(message: object, where: str, numbers: ExactNumbers) -> Message:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise InputError(f"{where} must be an object whose role is one of {', '.join(_ROLES)}")
    result = without_nulls(message)
    if result["role"] == "developer":
        result["role"] = "system"
    if "content" not in result and result["role"] != "assistant":
        raise InputError(f"{where} has no content")
    texts = [_content(result.pop(key, ""), f"{where}.{key}") for key in ("content", "refusal")]
    result["content"] = "\n".join(filter(None, texts))
    if reasoning := next((result[key] for key in _REASONING_KEYS if key in result), None):
        result = {"thinking": reasoning, **result, "reasoning_content": reasoning}
    if calls := result.pop("tool_calls", None):
        try:
            result["tool_calls"] = [_tool_call(call, numbers) for call in calls]
        except (AttributeError, KeyError, TypeError):
            raise InputError(f"{where}.tool_calls must be a list of function calls") from None
    if "function_call" in result:
        raise InputError(f"{where}.function_call is not supported; give tool_calls")
    if result.get("audio") or result.get("images"):
        raise InputError(f"{where} holds audio or images, and only text is supported")
    return result


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"{where} must be text or a list of text parts")
    for i, part in enumerate(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise InputError(f"{where}[{i}] is not a text part: the type {kind!r:.40} is not supported")
    return "\n".join(part[part["type"]] for part in content)


def _tool_call(call: Mapping[str, Any], numbers: ExactNumbers) -> Message:
    """OpenAI sends arguments as JSON text, which a template would quote a second time."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments, parse_float=numbers.parse)
    return {**call, "function": {"name": call["function"]["name"] + "", "arguments": arguments}}
