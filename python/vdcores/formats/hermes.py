"""Qwen 2.5 and 3, and Hermes: `<tool_call>{"name": "f", "arguments": {...}}</tool_call>`."""

import json

from vdcores.formats.base import ToolFormat
from vdcores.formats.json_calls import read_call
from vdcores.formats.reader import Reader, Step
from vdcores.formats.rules import Rules


class Hermes(ToolFormat):
    def read_calls(self, reader: Reader) -> Step[None]:
        yield from reader.expect("<tool_call>")
        yield from read_call(reader)
        yield from reader.close("</tool_call>")

    def call_rule(self, rules: Rules, name: str, arguments: str) -> str:
        head = rules.literal(f'<tool_call>\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ')
        tail = rules.literal("}\n</tool_call>")
        return f"{head} {arguments} {tail}"
