"""Splits a chat reply into thinking, content and tool calls, the same way however it is cut up."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field

from vdcores.tokenizer import find_marker

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class ToolFormat:
    """How a family writes a call: a JSON object, between tags or bare."""

    open: str
    close: str
    arguments_key: str
    markers: tuple[str, ...]  # what a call starts with

    @staticmethod
    def of_template(source: str) -> "ToolFormat":
        return LLAMA if "<tool_call>" not in source and '"parameters"' in source else QWEN


QWEN = ToolFormat("<tool_call>", "</tool_call>", "arguments", ("<tool_call>",))
LLAMA = ToolFormat("", "", "parameters", ('{"name"', '{"type"'))


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON text


@dataclass
class Reply:
    """A reply, or a piece of one."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def extend(self, piece: "Reply") -> None:
        self.content += piece.content
        self.reasoning += piece.reasoning
        self.tool_calls += piece.tool_calls


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold besides content."""

    may_think: bool = False
    starts_thinking: bool = False  # the prompt ends with the opening tag
    tool_format: ToolFormat = QWEN
    tool_names: Collection[str] = ()


class ReplyParser:
    """A call is passed on once it is whole. One that is cut off or malformed stays text."""

    def __init__(self, expected: ReplyFormat) -> None:
        self._format = expected.tool_format
        self._names = expected.tool_names
        self._thinking = expected.starts_thinking
        self._undecided = expected.may_think and not expected.starts_thinking
        self._skip = " \n" if self._thinking else ""  # characters to drop before the next text
        self._held = ""

    def push(self, text: str, final: bool = False) -> Reply:
        self._held += text
        piece = Reply()
        if self._undecided:
            head = self._held.lstrip()
            if head.startswith(THINK_OPEN):
                self._thinking = True
                self._resume(head[len(THINK_OPEN) :])
            elif THINK_OPEN.startswith(head) and not final:
                return piece
            self._undecided = False
        if self._thinking:
            piece.reasoning, closed = self._take_until((THINK_CLOSE,), final)
            if not closed:
                return piece
            self._thinking = False
            self._resume(self._held.lstrip()[len(THINK_CLOSE) :])
        while True:
            content, found = self._take_until(self._format.markers if self._names else (), final)
            piece.content += content
            if not found or not self._take_call(piece, final):
                return piece

    def _resume(self, rest: str, skip: str = " \n") -> None:
        self._held, self._skip = rest, skip

    def _take_until(self, markers: tuple[str, ...], final: bool) -> tuple[str, bool]:
        """Takes the text that surely precedes a marker and the white space before that."""
        text = self._held.lstrip(self._skip)
        at, found = find_marker(text, markers)
        taken = text[:at].rstrip() if markers and (found or not final) else text
        self._resume(text[len(taken) :], "" if text else self._skip)
        return taken, found

    def _take_call(self, piece: Reply, final: bool) -> bool:
        """Settles the call that the held text starts with. False if that takes more text."""
        body = self._held.lstrip()[len(self._format.open) :].lstrip()
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(body)
        except (ValueError, RecursionError):
            if not final:
                return False
            value, end = None, 0
        if call := self._as_call(value):
            rest, close = body[end:].lstrip(), self._format.close
            if len(rest) < len(close) and close.startswith(rest):
                if not final:
                    return False
                rest = ""
            piece.tool_calls.append(call)
            self._resume(rest.removeprefix(close), " \n;")
        else:
            past_marker_start = len(self._held) - len(self._held.lstrip()) + 1
            piece.content += self._held[:past_marker_start]
            self._resume(self._held[past_marker_start:], "")
        return True

    def _as_call(self, value: object) -> ToolCall | None:
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            return None
        arguments = value.get("arguments", value.get("parameters")) or {}
        if name not in self._names or not isinstance(arguments, dict):
            return None
        return ToolCall(name, json.dumps(arguments, ensure_ascii=False))
