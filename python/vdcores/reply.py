"""A chat reply: its thinking, content and tool calls."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON text


@dataclass
class Reply:
    """A reply, or a part of one. Its calls are whole: one that is cut off or malformed is content."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def extend(self, piece: "Reply") -> None:
        self.content += piece.content
        self.reasoning += piece.reasoning
        self.tool_calls += piece.tool_calls


class Piece(NamedTuple):
    """Text as it is written. A "call" holds a function's name, and the "arguments" after it are its JSON."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
