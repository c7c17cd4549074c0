"""Conversations in OpenAI's form, and ways to reword one for a template that cannot show it as it is."""

import hashlib
import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import groupby, pairwise
from typing import Any

from vdcores._core import InputError
from vdcores.files import without_nulls

Message = dict[str, Any]
Conversation = list[Message]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates differ in which they read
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


def read_messages(messages: object, numbers: ExactNumbers) -> Conversation:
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
    result["content"] = _content(result.get("content", result.pop("refusal", "")), f"{where}.content")
    if reasoning := next((result[key] for key in REASONING_KEYS if key in result), None):
        result = {"thinking": reasoning, **result, "reasoning_content": reasoning}
    if calls := result.pop("tool_calls", None):
        try:
            result["tool_calls"] = [_tool_call(call, numbers) for call in calls]
        except (AttributeError, KeyError, TypeError):
            raise InputError(f"{where}.tool_calls must be a list of function calls") from None
    if "function_call" in result:
        raise InputError(f"{where}.function_call is not supported; give tool_calls")
    return result


def _content(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError(f"{where} must be text or a list of text parts")
    for i, part in enumerate(content):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise InputError(f"{where}[{i}] is not a text part (its type is {kind!r:.40})")
    return "\n".join(part[part["type"]] for part in content)


def _tool_call(call: Mapping[str, Any], numbers: ExactNumbers) -> Message:
    """OpenAI sends arguments as JSON text, which a template would quote a second time."""
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments, parse_float=numbers.parse)
    return {**call, "function": {"name": call["function"]["name"], "arguments": arguments}}


def _short_ids(messages: Conversation) -> Iterator[Message]:
    """Mistral's templates want 9 letters and digits."""

    def short(identity: object) -> str:
        return hashlib.sha256(ascii(identity).encode()).hexdigest()[:9]

    for message in messages:
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in calls]}
        is_result = message["role"] == "tool"
        yield message | {"tool_call_id": short(message.get("tool_call_id"))} if is_result else message


def _content_or_thinking(messages: Conversation) -> Iterator[Message]:
    """Harmony's template takes only one of them beside a call."""
    for message in messages:
        has_both = message["content"] and "tool_calls" in message
        yield {key: value for key, value in message.items() if not has_both or key not in REASONING_KEYS}


def _one_call_a_turn(messages: Conversation) -> Iterator[Message]:
    waiting: dict[str, Message] = {}  # by id: each later call goes just before its result
    for message in messages:
        if message["role"] != "tool":
            yield from waiting.values()
            waiting = {}
        elif call := waiting.pop(str(message.get("tool_call_id")), None):
            yield call
        first, *later = message.get("tool_calls", [None])
        for i, call in enumerate(later):
            key = str(call.get("id"))
            waiting[f"{key} {i}" if key in waiting else key] = {
                "role": "assistant",
                "content": "",
                "tool_calls": [call],
            }
        yield message | {"tool_calls": [first]} if later else message
    yield from waiting.values()


def _joined(messages: Conversation, role_of: Callable[[int, Message], str]) -> Iterator[Message]:
    """Gives messages new roles. Neighbours that share one become one message, if a role has changed."""
    for role, numbered in groupby(enumerate(messages), lambda pair: role_of(*pair)):
        group = [message for _, message in numbered]
        if role == "system" or any(message["role"] != role for message in group):
            yield {"role": role, "content": "\n\n".join(filter(None, (m["content"] for m in group)))}
        else:
            yield from group


def _one_system_message(messages: Conversation) -> Iterator[Message]:
    """Later ones stay where they are, as the user's words, so that the prompt's start can be reused."""
    opening = next((i for i, message in enumerate(messages) if message["role"] != "system"), len(messages))
    return _joined(messages, lambda i, m: "user" if m["role"] == "system" and i >= opening else m["role"])


def _no_system_message(messages: Conversation) -> Iterator[Message]:
    return _joined(messages, lambda _, m: "user" if m["role"] == "system" else m["role"])


def _taking_turns(messages: Conversation) -> Iterator[Message]:
    """Joins neighbouring messages of the user, or of the assistant up to its calls."""
    texts: list[str] = []
    for message, following in pairwise([*messages, {}]):
        texts.append(message["content"])
        may_go_on = message["role"] in ("user", "assistant") and "tool_calls" not in message
        if not may_go_on or following.get("role") != message["role"]:
            yield message | {"content": "\n\n".join(filter(None, texts))}
            texts = []


def _calls_as_text(messages: Conversation) -> Iterator[Message]:
    for message in messages:
        bodies = (json.dumps(c["function"], ensure_ascii=False) for c in message.get("tool_calls", ()))
        parts = [message["content"], *(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)]
        kept = {key: value for key, value in message.items() if key != "tool_calls"}
        yield kept | {"content": "\n".join(filter(None, parts))}


def _results_as_text(messages: Conversation) -> Iterator[Message]:
    roles = ("tool", "ipython")
    tagged = [
        m | {"content": f"<tool_response>\n{m['content']}\n</tool_response>"} if m["role"] in roles else m
        for m in messages
    ]
    return _joined(tagged, lambda _, m: "user" if m["role"] in roles else m["role"])


def as_parts(messages: Conversation) -> Iterator[Message]:
    return (m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages)


Rewording = Callable[[Conversation], Iterator[Message]]
# From the mildest to the most drastic, which is also the order in which they apply.
REWORDINGS: tuple[Rewording, ...] = (
    _short_ids,
    _content_or_thinking,
    _one_call_a_turn,
    _one_system_message,
    _taking_turns,
    _no_system_message,
    _calls_as_text,
    _results_as_text,
)
