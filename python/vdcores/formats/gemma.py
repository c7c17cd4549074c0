"""Gemma 4: `<|tool_call>call:f{key:<|"|>text<|"|>,n:1}<tool_call|>`.

That is JSON with bare keys, and a token for its quote.
"""

import json
from typing import Any

from vdcores.formats.base import ToolFormat
from vdcores.formats.reader import MalformedCall, Reader, Step
from vdcores.formats.rules import Rules, json_rule, string_terminal
from vdcores.formats.schemas import Schema, Unenforceable, branches, properties, refuse_keywords

_QUOTE = '<|"|>'
_SPACED = {",": ", ", ":": ": "}


class Gemma(ToolFormat):
    think_open, think_close = "<|channel>thought", "<channel|>"
    openers = ("<|tool_call>",)
    tags = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", _QUOTE)
    ends = ("<turn|>", "<|tool_response>")
    separator = ""

    def read_calls(self, reader: Reader) -> Step[None]:
        yield from reader.expect("<|tool_call>")
        names = {f"call:{name}{{": name for name in reader.functions}
        reader.begin_call(names[(yield from reader.expect(*names))])
        reader.add_arguments("{")
        depth = 1
        while depth:
            letters: list[str] = []
            found = yield from reader.through((_QUOTE, "<tool_call|>", *"{}[],:"), letters.append)
            word = "".join(letters).strip()
            if found == "<tool_call|>":
                raise MalformedCall
            if found == _QUOTE:
                reader.add_arguments(word + '"')
                yield from reader.through((_QUOTE,), reader.add_string_part)
                reader.add_arguments('"')
                continue
            if found == ":" and word:
                word = json.dumps(word, ensure_ascii=False)
            reader.add_arguments(("null" if word == "None" else word) + _SPACED.get(found, found))
            depth += (found in "{[") - (found in "}]")
        reader.end_call()
        yield from reader.close("<tool_call|>")

    def call_rule(self, rules: Rules, name: str, arguments: str) -> str:
        return f"{rules.literal('<|tool_call>call:' + name)} {arguments} {rules.literal('<tool_call|>')}"

    def arguments_rule(self, rules: Rules, schema: Schema) -> str:
        return _value_rule(rules, schema, schema)


def _value_rule(rules: Rules, schema: object, root: Schema) -> str:
    def body() -> str:
        if not (options := branches(schema, root)):
            raise Unenforceable("a parameter that can have no value")
        return " | ".join(_branch_rule(rules, branch, root) for branch in options)

    return rules.recursive(("value", json.dumps(schema)), body)


def _branch_rule(rules: Rules, schema: Schema, root: Schema) -> str:
    match schema:
        case {"const": value}:
            return _constant_rule(rules, value)
        case {"type": "string"}:
            quote = rules.literal(_QUOTE)
            return f"{quote} {rules.terminal(string_terminal(schema, _QUOTE))} {quote}"
        case {"type": "array"}:
            refuse_keywords(schema, "prefixItems", "uniqueItems", "contains")
            fewest, most = int(schema.get("minItems", 0)), schema.get("maxItems")
            if most == 0:
                return '"[" "]"'
            item = _value_rule(rules, schema.get("items", True), root)
            more = "" if most == 1 else f'("," {item}){{{max(fewest - 1, 0)},{most - 1 if most else ""}}}'
            return f'"[" ({item} {more}){"" if fewest else "?"} "]"'
        case {"type": "object"}:
            refuse_keywords(
                schema, "patternProperties", "minProperties", "maxProperties", "dependentRequired"
            )
            return f'"{{" {_members_rule(rules, schema, root)} "}}"'
    return rules.rule(json_rule(schema))


def _members_rule(rules: Rules, schema: Schema, root: Schema) -> str:
    """Keys come in the alphabet's order, as the template shows them."""
    members = sorted(properties(schema), key=lambda member: member[0].lower())
    if not members and (others := schema.get("additionalProperties", True)) is not False:
        member = rules.rule(rf'/[\w.-]+/ ":" {_value_rule(rules, others, root)}')
        return f'({member} ("," {member})*)?'
    written, may_be_empty = "", True  # a rule for the members so far, if there is at least one
    for key, value, is_required in members:
        member = rules.rule(f"{json.dumps(key + ':')} {_value_rule(rules, value, root)}")
        options = [f'{written} ("," {member}){"" if is_required else "?"}'] if written else []
        written = rules.rule(" | ".join([*options, member] if may_be_empty else options))
        may_be_empty &= not is_required
    return f"{written}?" if written and may_be_empty else written


def _constant_rule(rules: Rules, value: Any) -> str:
    if isinstance(value, dict):
        members = (f"{json.dumps(key + ':')} {_constant_rule(rules, value[key])}" for key in sorted(value))
        return '"{" ' + ' "," '.join(members) + ' "}"'
    if isinstance(value, list):
        return '"[" ' + ' "," '.join(_constant_rule(rules, item) for item in value) + ' "]"'
    return rules.literal(_QUOTE + value + _QUOTE if isinstance(value, str) else json.dumps(value))
