"""How families of models write thinking and tool calls. A file for each has its reader and its grammar."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vdcores._core import InputError
from vdcores.formats.base import ToolFormat
from vdcores.formats.gemma import Gemma
from vdcores.formats.harmony import Harmony
from vdcores.formats.hermes import Hermes
from vdcores.formats.llama import Llama
from vdcores.formats.mistral import Mistral, MistralList
from vdcores.formats.qwen_xml import QwenXml
from vdcores.formats.reader import Reader, Stopped
from vdcores.formats.rules import Rules
from vdcores.formats.schemas import Unenforceable, closed
from vdcores.reply import Piece, Reply
from vdcores.tools import ToolChoice

HERMES = Hermes()
# A template that holds the text writes the format. The first match decides.
_BY_SIGN = {
    "<|channel|>": Harmony(),
    "<|tool_call>": Gemma(),
    "[CALL_ID]": Mistral(writes_ids=True),
    "[ARGS]": Mistral(),
    "[TOOL_CALLS]": MistralList(),
    "<parameter=": QwenXml(),
    "<tool_call>": HERMES,
    '"parameters"': Llama(),
}


def format_of(template: str) -> ToolFormat:
    return next((form for sign, form in _BY_SIGN.items() if sign in template), HERMES)


@dataclass(frozen=True)
class ReplyFormat:
    """What a reply may hold besides content."""

    may_think: bool = False
    starts_thinking: bool = False  # the prompt ends within the thinking
    tool_format: ToolFormat = HERMES
    functions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    constrained: bool = False  # the content is held to a grammar
    continues: bool = False  # the reply goes on from the prompt's last words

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
        form = self.tool_format
        rules, options = Rules(form.tags, tag), []
        for name, function in tools.functions.items():
            arguments = self._arguments_rule(rules, name, function, tools.required, enforceable)
            options.append(form.call_rule(rules, name, arguments))
        calls = ""
        if options:
            calls = rules.rule(form.calls_rule(rules, rules.rule(" | ".join(options)), tools.parallel))
        start = form.reply_rule(rules, self, rules.rule(answer) if answer else "", calls, tools.required)
        return "\n".join([f"start: {start}", *rules.lines])

    def _arguments_rule(
        self,
        rules: Rules,
        name: str,
        function: Mapping[str, Any],
        forced: bool,
        enforceable: Callable[[str], bool],
    ) -> str:
        """A call that is neither forced nor strict is not refused for a schema too rich to enforce."""
        schema = {"type": "object", **(function.get("parameters") or {})}
        is_strict = forced or function.get("strict")
        declares = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "required"} or schema.get("properties")
        if not declares and (is_strict or not function.get("parameters")):
            schema.setdefault("additionalProperties", False)
        own = rules.fork()
        try:
            rule = self.tool_format.arguments_rule(own, closed(schema) if is_strict else schema)
            if is_strict or enforceable("\n".join([f"start: {rule}", *own.lines])):
                rules.lines += own.lines
                return rule
        except (Unenforceable, RecursionError, TypeError, ValueError) as error:
            if is_strict:
                raise InputError(f"the schema of {name!r:.60} cannot be enforced: {error}") from None
        return self.tool_format.arguments_rule(rules, {"type": "object"})


class ReplyParser:
    """Splits a reply into its parts. `stops` end it where they occur in the content."""

    def __init__(self, expected: ReplyFormat, stops: Sequence[str] = (), inclusive: bool = False) -> None:
        self._reader = Reader(expected.functions, stops, inclusive)
        self._steps = expected.tool_format.read_reply(self._reader, expected)
        self.hit: str | None = None

    def push(self, text: str, final: bool = False, may_stop: bool = True) -> tuple[str, Reply, list[Piece]]:
        """The text that is now settled: as written, as a part of the reply, and as pieces."""
        reader = self._reader
        reader.text, reader.ended, reader.may_stop = reader.text + text, final, may_stop
        try:
            next(self._steps, None)
        except Stopped as stop:
            self.hit = str(stop)
        return reader.collect()
