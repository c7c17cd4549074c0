"""Qwen3.5 and Qwen3-Coder: `<tool_call><function=f><parameter=key>value</parameter></function></tool_call>`.

Strings are not quoted, so only the tool's schema tells the number 1 from the text "1".
"""

import json
from contextlib import suppress

from vdcores.formats.base import ToolFormat
from vdcores.formats.json_calls import read_container
from vdcores.formats.reader import MalformedCall, Reader, Step, parse_json
from vdcores.formats.rules import Rules, json_rule, string_terminal
from vdcores.formats.schemas import (
    TYPES,
    Schema,
    Unenforceable,
    branches,
    properties,
    refuse_keywords,
    type_of,
)

_END = "</parameter>"
_ENDS = ("\n" + _END, _END)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the template writes them


class QwenXml(ToolFormat):
    def read_calls(self, reader: Reader) -> Step[None]:
        yield from reader.expect("<tool_call>")
        names = {f"<function={name}>": name for name in reader.functions}
        name = names[(yield from reader.expect(*names))]
        reader.begin_call(name)
        reader.add_arguments("{")
        separator = ""
        while (yield from reader.expect("<parameter=", "</function>")) == "<parameter=":
            letters: list[str] = []
            yield from reader.through(">", letters.append)
            key = "".join(letters)
            reader.add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            yield from reader.accept("\n", spaced=False)
            yield from _read_value(reader, _types(reader.functions[name].get("parameters") or {}, key))
            separator = ", "
        reader.add_arguments("}")
        reader.end_call()
        yield from reader.close("</tool_call>")

    def call_rule(self, rules: Rules, name: str, arguments: str) -> str:
        head, tail = f"<tool_call>\n<function={name}>\n", "</function>\n</tool_call>"
        return f"{rules.literal(head)} {arguments} {rules.literal(tail)}"

    def calls_rule(self, rules: Rules, call: str, parallel: bool) -> str:
        return rf'{super().calls_rule(rules, call, parallel)} "\n"?'  # or a line end would force another call

    def arguments_rule(self, rules: Rules, schema: Schema) -> str:
        options = []
        for branch in branches(schema, schema):
            refuse_keywords(branch, "const", "patternProperties", "minProperties", "dependentRequired")
            members = []
            for key, value, is_required in properties(branch):
                member = f"{json.dumps(f'<parameter={key}>')} {_value_rule(rules, value, schema)}"
                members.append(member if is_required else f"({member})?")
            others = branch.get("additionalProperties", True)
            if not members and others is not False:
                members = [rf'("<parameter=" /[^>\n]+>/ {_value_rule(rules, others, schema)})*']
            options.append(" ".join(members) or '""')
        return rules.rule(" | ".join(options))


def _types(parameters: Schema, key: str) -> set[str]:
    with suppress(Unenforceable):
        for branch in branches(parameters, parameters):
            if isinstance(declared := branch.get("properties"), dict) and key in declared:
                return set(map(type_of, branches(declared[key], parameters)))
        return set(map(type_of, branches(parameters.get("additionalProperties") or True, parameters)))
    return set(TYPES)


def _read_value(reader: Reader, types: set[str]) -> Step[None]:
    if "null" in types and (yield from reader.accept(*(w + e for w in ("null", "None") for e in _ENDS))):
        reader.add_arguments("null")
    elif types - {"null"} == {"string"}:
        reader.add_arguments('"')
        yield from reader.through(_ENDS, reader.add_string_part)
        reader.add_arguments('"')
    elif "string" not in types and (yield from reader.peek("{", "[")):
        yield from read_container(reader, reader.add_arguments)
        yield from reader.expect(_END)
    else:
        parts: list[str] = []
        yield from reader.through(_ENDS, parts.append)
        text = "".join(parts)
        value = _PYTHON_WORDS.get(text.strip(), text.strip())
        with suppress(MalformedCall):
            kind = type_of({"const": parse_json(value)})
            if "string" not in types or kind in types - {"string"}:
                return reader.add_arguments(value)
        reader.add_arguments(json.dumps(text, ensure_ascii=False))


def _value_rule(rules: Rules, schema: object, root: Schema) -> str:
    """From the line end before a value to the one after its tag."""
    end, options = json.dumps(f"\n{_END}\n"), list[str]()
    for branch in branches(schema, root):
        if branch.get("type") == "string":  # one terminal, or the text would swallow the tag's start
            options.append(rules.terminal(f"({string_terminal(branch, _END)}) {end}"))
        elif type_of(branch) in ("string", "boolean", "null"):
            options += (json.dumps(f"{word}\n{_END}\n") for word in _spellings(branch))
        else:
            refers = "$ref" in json.dumps(branch)
            definitions = {key: root[key] for key in ("$defs", "definitions") if refers and key in root}
            options.append(f"{rules.rule(json_rule({**branch, **definitions}))} {end}")
    if not options:
        raise Unenforceable("a parameter that can have no value")
    return '"\\n" ' + rules.rule(" | ".join(options))


def _spellings(branch: Schema) -> list[str]:
    if isinstance(text := branch.get("const"), str):
        return [text]
    values = [True, False] if branch.get("type") == "boolean" else [branch.get("const")]
    return [spell(value) for value in values for spell in (str, json.dumps)]
