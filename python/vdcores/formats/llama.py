"""Llama 3: a bare `{"name": "f", "parameters": {...}}`."""

import json

from vdcores.formats.base import ToolFormat
from vdcores.formats.json_calls import read_call
from vdcores.formats.reader import Reader, Step
from vdcores.formats.rules import ANY, Rules


class Llama(ToolFormat):
    openers = ('{"name"', '{"type"')
    separator = "; "

    def read_calls(self, reader: Reader) -> Step[None]:
        return read_call(reader)

    def call_rule(self, rules: Rules, name: str, arguments: str) -> str:
        head = rules.literal(f'"name": {json.dumps(name, ensure_ascii=False)}, "parameters":')
        return f'"{{" {head} " " {arguments} "}}"'  # cut where an answer in JSON is, or the lexer takes that

    def free_rule(self, rules: Rules, calls: str) -> str:
        """A call is told from text by its first character."""
        text = rules.terminal(f"/([^{{]{ANY})?/")
        return f"{text} | {calls}" if calls else text
