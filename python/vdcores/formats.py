"""What a reply may hold, for the readers and grammars of src/reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vdcores._core import ExpectedReply, ReplyReader, ToolFormat, format_of
from vdcores.reply import Piece, Reply, ToolCall
from vdcores.tools import ToolChoice

__all__ = ["ReplyFormat", "ReplyParser", "format_of"]
_USUAL = format_of("")


@dataclass(frozen=True)
class ReplyFormat:
    may_think: bool = False
    starts_thinking: bool = False  # the prompt ends within the thinking
    tool_format: ToolFormat = _USUAL
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    constrained: bool = False  # the content is held to a grammar
    continues: bool = False  # the reply goes on from the prompt's last words
    must_call: bool = False

    @cached_property
    def native(self) -> ExpectedReply:
        return self._with(self.functions, self.must_call)

    def lark(
        self,
        tools: ToolChoice,
        answer: str | None,
        tag: Callable[[str], str],
        enforceable: Callable[[str], bool],
    ) -> str:
        """The grammar of a whole reply, whose content is the expression `answer` or else free.

        `tag` gives the expression for a tag, and `enforceable` says whether a grammar compiles.
        """
        tags = {text: tag(text) for text in self.tool_format.tags}
        native = self._with(tools.functions, tools.required)
        return native.grammar(answer or "", tools.required, tools.parallel, tags, enforceable)

    def _with(self, functions: Mapping[str, Mapping[str, Any]], must_call: bool) -> ExpectedReply:
        flags = (self.may_think, self.starts_thinking, self.constrained, self.continues)
        return ExpectedReply(self.tool_format, dict(functions), must_call, *flags)


class ReplyParser:
    """Splits a reply into its parts. `stops` end it where they occur in the content."""

    def __init__(self, expected: ReplyFormat, stops: Sequence[str] = (), inclusive: bool = False) -> None:
        self.reader = ReplyReader(expected.native, stops, inclusive)

    def push(self, text: str, final: bool = False, may_stop: bool = True) -> tuple[str, Reply, list[Piece]]:
        """The text that is now settled: as written, as a part of the reply, and as pieces."""
        text, content, reasoning, calls, pieces = self.reader.push(text, final, may_stop)
        reply = Reply(content, reasoning, [ToolCall(*call) for call in calls])
        return text, reply, [Piece(*piece) for piece in pieces]
