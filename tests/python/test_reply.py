"""Thinking and tool calls: parsed from any split of the text, and enforced by token masks."""

import json

import jsonschema
import numpy as np
import pytest

from checkpoints import make_tokenizer
from vdcores import InputError
from vdcores.grammar import GrammarCompiler
from vdcores.reply import LLAMA, QWEN, Reply, ReplyFormat, ReplyParser, ToolCall
from vdcores.tokenizer import Tokenizer
from vdcores.tools import ToolChoice, choose_tools

OSLO, NOW = ToolCall("weather", '{"city": "Oslo"}'), ToolCall("now", "{}")
TAGGED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TAGGED_NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
BARE = '{"name": "weather", "parameters": {"city": "Oslo"}}'
BARE_NOW = '{"name": "now", "parameters": {}}'
REPLIES = [
    (QWEN, " plain <b> text \n", Reply(" plain <b> text \n")),
    (QWEN, f"{TAGGED}\n{TAGGED_NOW}\n", Reply("", "", [OSLO, NOW])),
    (QWEN, '<tool_call>{"name": "now"}</tool_call>', Reply("", "", [NOW])),
    (QWEN, f"Let me look.\n\n{TAGGED}", Reply("Let me look.", "", [OSLO])),
    (QWEN, f"{TAGGED}\n{TAGGED[:40]}", Reply(TAGGED[:40], "", [OSLO])),
    (QWEN, TAGGED[:-5], Reply("", "", [OSLO])),
    (QWEN, f"<think>\nUse {TAGGED}?\n</think>\n\nNo.", Reply("No.", f"Use {TAGGED}?")),
    (QWEN, f"\n<think>\nHm.\n</think>\n\n{TAGGED}", Reply("", "Hm.", [OSLO])),
    (QWEN, "<think>cut off </thi", Reply("", "cut off </thi")),
    (QWEN, "It writes <think> first.", Reply("It writes <think> first.")),
    (QWEN, f"<tool_call>oops</tool_call> {TAGGED}", Reply("<tool_call>oops</tool_call>", "", [OSLO])),
    (QWEN, TAGGED.replace("weather", "other"), Reply(TAGGED.replace("weather", "other"))),
    (
        QWEN,
        TAGGED.replace("Oslo", "</tool_call>é"),
        Reply("", "", [ToolCall("weather", '{"city": "</tool_call>é"}')]),
    ),
    (LLAMA, f"{BARE}; {BARE_NOW}", Reply("", "", [OSLO, NOW])),
    (LLAMA, '{"type": "function", "name": "now"}', Reply("", "", [NOW])),
    (LLAMA, f"Let me look. {BARE}", Reply("Let me look.", "", [OSLO])),
    (LLAMA, BARE[:-3], Reply(BARE[:-3])),
    (LLAMA, f"<think>{BARE}</think>{BARE_NOW}", Reply("", BARE, [NOW])),
    (LLAMA, 'Use {"name": "Ada"} or {}', Reply('Use {"name": "Ada"} or {}')),
]
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"type": "string", "maxLength": 6}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
NAMED = {"type": "function", "function": {"name": "now"}}
VOCAB_SIZE, END = 509, 2


def parse(parts, expected):
    parser, reply = ReplyParser(expected), Reply()
    for i, part in enumerate(parts):
        reply.extend(parser.push(part, final=i == len(parts) - 1))
    return reply


@pytest.mark.parametrize(("form", "text", "reply"), REPLIES)
def test_every_split_gives_the_same_reply(form, text, reply):
    expected = ReplyFormat(may_think=True, tool_format=form, tool_names={"weather", "now"})
    for parts in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert parse(parts, expected) == reply


def test_the_prompt_may_open_the_thinking():
    expected = ReplyFormat(may_think=True, starts_thinking=True)
    assert parse(list("\nHm.\n</think>\nYes"), expected) == Reply("Yes", "Hm.")


def test_content_is_not_held_back():
    parser = ReplyParser(ReplyFormat(may_think=True, tool_names={"now"}))
    assert [parser.push(part).content for part in ("Hi", " <", "b")] == ["Hi", "", " <b"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    make_tokenizer().save(str(path))
    return Tokenizer(path)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, VOCAB_SIZE, [END])


def allowed_after(mask, tokens):
    words = np.zeros((VOCAB_SIZE + 31) // 32, np.int32)
    mask(tokens, words)
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))


def accepts(grammar, tokens):
    mask, tokens = grammar.mask(), [*tokens, END]
    return all(token in allowed_after(mask, tokens[:i][-1:]) for i, token in enumerate(tokens))


@pytest.mark.parametrize(
    ("form", "choice", "schema", "good", "bad"),
    [
        (QWEN, "auto", None, ["Hi", f"So:\n{TAGGED}\n{TAGGED_NOW}"], [TAGGED.replace("city", "c")]),
        (QWEN, "none", None, ["Hi", f"<think>a</think>\n{BARE}"], [TAGGED, f"Hi {TAGGED}"]),
        (QWEN, "required", None, [TAGGED, f"<think>\na\n</think>\n\n{TAGGED}"], ["Hi", ""]),
        (QWEN, NAMED, None, [TAGGED_NOW], [TAGGED, f"{TAGGED_NOW}\n{TAGGED_NOW}"]),
        (QWEN, "auto", CITY, [TAGGED, '{"city": "Oslo"}'], ["Hi", "{}"]),
        (LLAMA, "auto", None, ["Hi {}", f"{BARE}; {BARE_NOW}"], [BARE.replace("city", "c")]),
        (LLAMA, "none", None, ["Hi"], [BARE]),
        (LLAMA, "required", None, [BARE], ["Hi"]),
        (LLAMA, NAMED, None, [BARE_NOW], [BARE]),
        (LLAMA, "auto", CITY, [BARE, '{"city": "Oslo"}'], ["Hi", "{}"]),
    ],
)
def test_tool_choice_is_enforced(form, choice, schema, good, bad, tokenizer, compiler):
    expected = ReplyFormat(may_think=True, tool_format=form)
    grammar = compiler.compile(schema, choose_tools(TOOLS, choice, True), expected)
    accepted = [text for text in good + bad if accepts(grammar, tokenizer.encode(text, False))]
    assert accepted == good


def test_any_walk_through_a_mask_fits_the_schema(tokenizer, compiler):
    expected = ReplyFormat(may_think=True, starts_thinking=True)
    grammar, generator = compiler.compile(CITY, ToolChoice(), expected), np.random.default_rng(0)
    for _ in range(20):
        mask, tokens = grammar.mask(), []
        while END not in tokens:
            tokens.append(int(generator.choice(allowed_after(mask, tokens[-1:]))))
        jsonschema.validate(json.loads(parse([tokenizer.decode(tokens[:-1])], expected).content), CITY)


def test_a_schema_is_enforced_or_refused(compiler):
    rich = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": rich}}]
    compiler.compile(None, choose_tools(tools, "auto", True), ReplyFormat())
    with pytest.raises(InputError, match="uniqueItems"):
        compiler.compile(None, choose_tools(tools, "required", True), ReplyFormat())
    with pytest.raises(InputError, match="uniqueItems"):
        compiler.compile(rich, ToolChoice(), ReplyFormat())
    with pytest.raises(InputError, match="limit"):
        compiler.compile({"description": "x" * 300_000}, ToolChoice(), ReplyFormat())
