"""gpt-oss: messages such as `<|channel|>commentary to=functions.f<|message|>{...}<|call|>`.

A header names the channel and any recipient, in either order. The `analysis` channel is the thinking.
"""

import re
from typing import TYPE_CHECKING

from vdcores.formats.base import ToolFormat
from vdcores.formats.json_calls import read_container
from vdcores.formats.reader import Reader, Step
from vdcores.formats.rules import Rules, text_without

if TYPE_CHECKING:
    from vdcores.formats import ReplyFormat

_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_NEXT = "<|end|><|start|>assistant"


class Harmony(ToolFormat):
    tags = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
    ends = ("<|return|>", "<|call|>")
    needs_descriptions = True

    def read_reply(self, reader: Reader, expected: "ReplyFormat") -> Step[None]:
        while reader.text or not reader.ended:
            letters: list[str] = []
            if (yield from reader.peek("<|start|>", "<|channel|>", "to=functions.")):
                reader.take(len((yield from reader.until(("<|message|>",), letters.append))))
            header = "".join(letters)
            recipient = _RECIPIENT.search(header)
            if recipient and recipient[1] in reader.functions:
                yield from reader.calls(_read_arguments(reader, recipient[1]))
                yield from reader.skip_line_ends()
            thinks = "<|channel|>analysis" in header
            end = yield from reader.prose("reasoning" if thinks else "content", ("<|end|>", "<|start|>"))
            reader.drop_space()
            reader.take(len(end) if end == "<|end|>" else 0)

    def call_rule(self, rules: Rules, name: str, arguments: str) -> str:
        channel, recipient = rules.literal("<|channel|>commentary"), rules.literal(f" to=functions.{name}")
        kind = f'(" " {rules.literal("<|constrain|>")}? "json")?'
        header = f"({channel} {recipient} | {recipient} {channel}) {kind}"
        return f"{header} {rules.literal('<|message|>')} {arguments}"

    def calls_rule(self, rules: Rules, call: str, parallel: bool) -> str:
        return call  # the token after a call ends the reply

    def reply_rule(self, rules: Rules, expected: "ReplyFormat", answer: str, calls: str, forced: bool) -> str:
        text = rules.terminal(text_without("<|end|>", "<|start|>"))
        if expected.continues:
            return answer or text

        def aside(channel: str) -> str:
            return f"({rules.literal(f'<|channel|>{channel}<|message|>')} {text} {rules.literal(_NEXT)})?"

        final = f"{rules.literal('<|channel|>final<|message|>')} {answer or text}"
        if not calls:
            return f"{aside('analysis')} {final}"
        preamble = "" if forced or answer else aside("commentary")
        return f"{aside('analysis')} ({preamble} {calls}{'' if forced else ' | ' + final})"


def _read_arguments(reader: Reader, name: str) -> Step[None]:
    reader.begin_call(name)
    yield from read_container(reader, reader.add_arguments)
    reader.end_call()
