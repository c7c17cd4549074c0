"""Mistral: `[TOOL_CALLS]f[ARGS]{...}`, or in older models `[TOOL_CALLS]` and a JSON list of calls."""

import json

from vdcores.formats.base import ToolFormat
from vdcores.formats.json_calls import read_call, read_container
from vdcores.formats.reader import Reader, Step
from vdcores.formats.rules import Rules

_ID = "/[a-zA-Z0-9]{9}/"


class Mistral(ToolFormat):
    think_open, think_close = "[THINK]", "[/THINK]"
    openers = ("[TOOL_CALLS]",)
    tags = ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    separator = ""

    def __init__(self, writes_ids: bool = False) -> None:
        self._writes_ids = writes_ids

    def read_calls(self, reader: Reader) -> Step[None]:
        yield from reader.expect("[TOOL_CALLS]")
        if (yield from reader.accept("[")):
            yield from read_call(reader)
            while (yield from reader.accept(",")):
                yield from read_call(reader)
            yield from reader.close("]")
            return
        name = (yield from reader.expect(*(name + "[" for name in reader.functions)))[:-1]
        if (yield from reader.expect("ARGS]", "CALL_ID]")) == "CALL_ID]":
            yield from reader.through(("[ARGS]",), lambda _: None)
        reader.begin_call(name)
        yield from read_container(reader, reader.add_arguments)
        reader.end_call()

    def call_rule(self, rules: Rules, name: str, arguments: str) -> str:
        identity = f"({rules.literal('[CALL_ID]')} {_ID})?" if self._writes_ids else ""
        return f"{rules.literal('[TOOL_CALLS]' + name)} {identity} {rules.literal('[ARGS]')} {arguments}"


class MistralList(Mistral):
    separator = ", "

    def call_rule(self, rules: Rules, name: str, arguments: str) -> str:
        head = rules.literal(f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ')
        identity = rules.terminal(rf'", \"id\": \"" {_ID} "\""')
        return f'{head} {arguments} {identity}? "}}"'

    def calls_rule(self, rules: Rules, call: str, parallel: bool) -> str:
        return f'{rules.literal("[TOOL_CALLS]")} " "? "[" {super().calls_rule(rules, call, parallel)} "]"'
