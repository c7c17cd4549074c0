"""Schemas, tool calls and thinking budgets, enforced by token masks."""

import json
import re

import jsonschema
import numpy as np
import pytest

from checkpoints import make_tokenizer
from replies import (
    ANALYSIS,
    BARE,
    BARE_NOW,
    CITY,
    FINAL,
    FORMATS,
    FUNCTIONS,
    GEMMA,
    GEMMA_NOW,
    GEMMA_OSLO,
    HARMONY,
    HARMONY_NOW,
    HARMONY_OSLO,
    LISTED,
    LISTED_NOW,
    LLAMA,
    MISTRAL,
    MISTRAL_LIST,
    MISTRAL_NOW,
    MISTRAL_OSLO,
    NOW,
    OSLO,
    PHI,
    PHI_CALLS,
    PLAN,
    QWEN,
    SIGNS,
    TAGGED,
    TAGGED_NOW,
    TOOLS,
    XML,
    XML_NOW,
    XML_OSLO,
    parse,
)
from vdcores import InputError, SamplingParams, StructuredOutputsParams
from vdcores.assembler import TextPlan
from vdcores.formats import ReplyFormat
from vdcores.grammar import GrammarCompiler
from vdcores.reply import Reply
from vdcores.tokenizer import Tokenizer
from vdcores.tools import TextFunction, ToolChoice, choose_tools

NAMED = {"type": "function", "function": {"name": "now"}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
VOCAB_SIZE, END = 509, 0


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens([tag for form in (GEMMA, HARMONY, MISTRAL, PHI) for tag in form.tags])
    tokenizer.save(str(path))
    return Tokenizer(path)


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer, VOCAB_SIZE, [END])


def under(schema):
    return StructuredOutputsParams(json=schema)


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
        (QWEN, ALLOWED, None, ["Hi", TAGGED_NOW], [TAGGED]),
        (XML, "auto", None, ["Hi", f"So:\n{XML_OSLO}\n{XML_NOW}"], [XML_OSLO.replace("city", "c")]),
        (XML, "required", None, [XML_OSLO, XML_NOW + "\n"], ["Hi", XML_OSLO.replace("Oslo", "Trondheim")]),
        (GEMMA, "auto", None, ["Hi", f"So:{GEMMA_OSLO}{GEMMA_NOW}"], [GEMMA_OSLO.replace("city", "c")]),
        (GEMMA, NAMED, None, [f"<|channel>thought\nHm.<channel|>{GEMMA_NOW}"], ["Hi", GEMMA_OSLO]),
        (GEMMA, "none", None, ["Hi"], [GEMMA_NOW]),
        (HARMONY, "auto", None, [FINAL + "Hi", ANALYSIS + HARMONY_OSLO, HARMONY_NOW], ["Hi", ANALYSIS]),
        (HARMONY, "none", CITY, [ANALYSIS + FINAL + OSLO.arguments], [FINAL + "Hi", HARMONY_NOW]),
        (HARMONY, NAMED, None, [ANALYSIS + HARMONY_NOW], [FINAL + "Hi", HARMONY_OSLO]),
        (MISTRAL, "auto", None, ["Hi", f"So:{MISTRAL_OSLO}{MISTRAL_NOW}"], [MISTRAL_NOW.replace("now", "x")]),
        (PHI, "auto", None, ["Hi", f"So:{PHI_CALLS}"], [PHI_CALLS.replace("now", "x")]),
        (MISTRAL_LIST, "required", None, [LISTED + "]", LISTED + LISTED_NOW], ["Hi", LISTED]),
    ],
)
def test_tool_choice_is_enforced(form, choice, schema, good, bad, tokenizer, compiler):
    expected = ReplyFormat(may_think=True, tool_format=form)
    grammar = compiler.compile(schema and under(schema), choose_tools(TOOLS, choice, True), expected)
    accepted = [text for text in good + bad if accepts(grammar, tokenizer.encode(text, False))]
    assert accepted == good


def walk(grammar, tokenizer, generator):
    mask, tokens = grammar.mask(), []
    while END not in tokens:
        tokens.append(int(generator.choice(allowed_after(mask, tokens[-1:]))))
    return [tokenizer.decode(tokens[:-1])]


def test_any_walk_through_a_mask_fits_the_schema(tokenizer, compiler):
    expected = ReplyFormat(may_think=True, starts_thinking=True)
    grammar, generator = compiler.compile(under(CITY), ToolChoice(), expected), np.random.default_rng(0)
    for _ in range(20):
        jsonschema.validate(json.loads(parse(walk(grammar, tokenizer, generator), expected).content), CITY)


@pytest.mark.parametrize("form", FORMATS, ids=SIGNS)
def test_any_forced_call_fits_its_schema_with_no_other_or_repeated_key(form, tokenizer, compiler):
    def once_each(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    functions, generator, keys = {"plan": FUNCTIONS["plan"]}, np.random.default_rng(0), set()
    expected = ReplyFormat(tool_format=form, functions=functions)
    grammar = compiler.compile(None, ToolChoice(functions, True, True, False), expected)
    for _ in range(15):
        (call,) = parse(walk(grammar, tokenizer, generator), expected).tool_calls
        jsonschema.validate(arguments := json.loads(call.arguments, object_pairs_hook=once_each), PLAN)
        keys |= arguments.keys() | {key for step in arguments["to"] for key in step}
    assert keys == {*PLAN["properties"], "x"}


X, Y = ({"properties": {key: {"const": 1}}, "required": [key]} for key in "xy")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, "{}", '{"x": 1}'),
        (X | {"additionalProperties": True}, '{"x": 1}', '{"x": 1, "y": 1}'),
        ({"allOf": [{"$ref": "#/$defs/x"}], "$defs": {"x": X}}, '{"x": 1}', '{"x": 1, "y": 1}'),
        ({"allOf": [X, Y]}, '{"x": 1, "y": 1}', '{"x": 1, "y": 1, "x": 1}'),
        (
            {"allOf": [X, {"$ref": "#/$defs/y"}], "$defs": {"y": Y}},
            '{"x": 1, "y": 1}',
            '{"x": 1, "y": 1, "z": 1}',
        ),
        ({"properties": {"x": {}}, "anyOf": [{"required": ["x"]}, Y]}, '{"y": 1}', '{"x": 1, "z": 1}'),
        ({"allOf": [X, {"additionalProperties": {"const": 1}}]}, '{"x": 1, "z": 1}', '{"x": 1, "z": 2}'),
        ({"properties": {"map": {"type": "object"}}}, '{"map": {"y": 1}}', '{"y": 1}'),
    ],
)
def test_closing_a_forced_call_bars_nothing_that_is_declared(schema, good, bad, tokenizer, compiler):
    grammar = compiler.compile(None, ToolChoice({"now": {"parameters": schema}}, True, True), ReplyFormat())
    texts = (TAGGED_NOW.replace("{}", arguments) for arguments in (good, bad))
    assert [accepts(grammar, tokenizer.encode(text, False)) for text in texts] == [True, False]


@pytest.mark.parametrize("form", [QWEN, XML, GEMMA])
def test_a_schema_is_enforced_or_refused(form, compiler):
    rich = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": rich}}]
    compiler.compile(None, choose_tools(tools, "auto", True), ReplyFormat(tool_format=form))
    with pytest.raises(InputError, match="uniqueItems"):
        compiler.compile(None, choose_tools(tools, "required", True), ReplyFormat(tool_format=form))
    with pytest.raises(InputError, match="uniqueItems"):
        compiler.compile(under(rich), ToolChoice(), ReplyFormat())
    with pytest.raises(InputError, match="limit"):
        compiler.compile(under({"description": "x" * 300_000}), ToolChoice(), ReplyFormat())


@pytest.mark.parametrize("form", [XML, GEMMA])
def test_references_cannot_multiply_the_work_without_bound(form, compiler):
    properties = {f"p{i}": {"$ref": "#/$defs/many", "title": str(i)} for i in range(900)}
    schema = {"properties": properties, "$defs": {"many": {"enum": list(range(20_000))}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    with pytest.raises(InputError, match="seconds"):
        compiler.compile(None, choose_tools(tools, "required", True), ReplyFormat(tool_format=form))


@pytest.mark.parametrize("form", [XML, GEMMA])
def test_references_that_never_end_are_refused(form, compiler):
    definitions = {str(i): {"type": "array", "items": {"$ref": f"#/$defs/{i + 1}"}} for i in range(2000)}
    for last in ("0", "loop") if form is GEMMA else ("loop",):
        schema = {"properties": {"a": {"$ref": f"#/$defs/{last}"}}}
        schema["$defs"] = definitions | {"loop": {"$ref": "#/$defs/loop"}}
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        compiler.compile(None, choose_tools(tools, "auto", True), ReplyFormat(tool_format=form))
        with pytest.raises(InputError, match="so many"):
            compiler.compile(None, choose_tools(tools, "required", True), ReplyFormat(tool_format=form))


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize("choice", [None, "required"])
@pytest.mark.parametrize("form", [QWEN, GEMMA, HARMONY, MISTRAL])
def test_a_budget_ends_the_thinking_and_the_answer_follows(form, choice, budget, tokenizer, compiler):
    """The model would think of z for ever, and then says y."""
    tools = choose_tools(TOOLS[1:], choice, False) if choice else ToolChoice()
    expected = ReplyFormat(may_think=True, tool_format=form, functions=tools.functions)
    own = compiler.compile(None, tools, expected).mask() if choice else None
    mask = TextPlan(tokenizer, SamplingParams(thinking_token_budget=budget), expected).within_budget(own)
    script = tokenizer.encode(ANALYSIS.partition("Hm")[0] if form is HARMONY else form.think_open, False)
    (z,), (y,), tokens = tokenizer.encode("z", False), tokenizer.encode("y", False), []
    while END not in tokens:
        allowed = allowed_after(mask, tokens[-1:]).tolist()
        has_ended = ("<|end|>" if form is HARMONY else form.think_close) in tokenizer.decode(tokens)
        wanted = [END if tokens[-1] == y else y, END] if has_ended else [*script[len(tokens) :][:1], z]
        tokens.append(next((token for token in wanted if token in allowed), allowed[0]))
        assert len(tokens) < 100
    answer = Reply("", "z" * budget, [NOW]) if choice else Reply("y", "z" * budget)
    assert parse([tokenizer.decode(tokens[:-1])], expected) == answer


def test_a_budget_counts_from_a_prompt_that_opens_the_thinking(tokenizer):
    expected = ReplyFormat(may_think=True, starts_thinking=True)
    mask = TextPlan(tokenizer, SamplingParams(thinking_token_budget=1), expected).within_budget(None)
    assert len(allowed_after(mask, [])) >= VOCAB_SIZE
    assert allowed_after(mask, tokenizer.encode("z", False)).tolist() == [tokenizer.added["</think>"]]


def text_tool(definition, syntax="lark"):
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    function = TextFunction(name="edit", parameters=schema, strict=True)
    function.grammar = {"syntax": syntax, "definition": definition}
    return ToolChoice({"edit": function}, True, True, False)


EDITS = r"""
start: "** Begin" LF edit+ "** End" LF?  // as an agent's patches are
edit: "File: " /[a-c\/]{1,3}/ LF line~1..2 -> lines
line: ("+" | "-") /["\\\té]{0,3}/ LF
%import common.LF
"""


@pytest.mark.parametrize("form", FORMATS, ids=SIGNS)
def test_any_input_of_a_custom_tool_fits_its_grammar(form, tokenizer, compiler):
    tools, generator, letters = text_tool(EDITS), np.random.default_rng(0), set()
    expected = ReplyFormat(tool_format=form, functions=tools.functions)
    grammar = compiler.compile(None, tools, expected)
    for _ in range(12):
        (call,) = parse(walk(grammar, tokenizer, generator), expected).tool_calls
        text = json.loads(call.arguments)["input"]
        assert re.fullmatch(r'\*\* Begin\n(File: [a-c/]{1,3}\n([+-]["\\\té]{0,3}\n){1,2})+\*\* End\n?', text)
        letters |= {*text}
    assert {*'"\\\té/'} <= letters


SUMS = """start: sum
?sum: sum "+" term
  | term
term: INT | "(" sum ")"
%import common (INT, WS)
%ignore WS"""


@pytest.mark.parametrize("form", [QWEN, XML])
@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        ("lark", SUMS, ["12", "+".join("1" * 40), "((((1 + 2)))) + 3"], ["", "1 2", "(1", "1+"]),
        ("lark", 'start: A ["-" start]\nA: "a".."c" "X."i', ["ax.", "bX.-cx."], ["dx.", "axx", "ax.-"]),
        ("lark", 'start: "a" start | /b.c/s N{2}\n%import common.DIGIT -> N', ["aab\nc12"], ["abc12"]),
        ("regex", r"^\d+$|x/y", ["12", "x/y"], ["1x", "ax/y"]),
    ],
)
def test_a_custom_tool_takes_just_the_texts_of_its_grammar(
    form, syntax, definition, good, bad, tokenizer, compiler
):
    def call(text):
        if form is XML:
            return XML_OSLO.replace("weather", "edit").replace("city", "input").replace("Oslo", text)
        return TAGGED_NOW.replace("now", "edit").replace("{}", json.dumps({"input": text}))

    grammar = compiler.compile(None, text_tool(definition, syntax), ReplyFormat(tool_format=form))
    assert [text for text in good + bad if accepts(grammar, tokenizer.encode(call(text), False))] == good


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        ("start: a", "a is not defined"),
        ('\nstart: "a', "line 2: a string"),
        ('start: "a" & "b"', "'&' is not supported"),
        ("%import os.path", "only common"),
        ('start: "(" start ")"', "no text fits"),
        ("start: /(?=a)/", "a schema or grammar cannot be enforced"),
        ("start: " + "(" * 9999, "too many levels"),
        ("start: r0\n" + "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(60)) + 'r60: "a"', "too large"),
    ],
    ids=lambda value: value[:24],
)
def test_a_custom_tools_grammar_is_enforced_or_refused(definition, cause, compiler):
    with pytest.raises(InputError, match=cause):
        compiler.compile(None, text_tool(definition), ReplyFormat())


def test_tags_that_are_no_tokens_can_follow_words(tmp_path):
    definition = make_tokenizer().to_str().replace("think>", "x>").replace("call>", "y>")
    (tmp_path / "tokenizer.json").write_text(definition)
    tokenizer = Tokenizer(tmp_path / "tokenizer.json")
    compiler = GrammarCompiler(tokenizer, VOCAB_SIZE, [END])
    for choice, texts in {"auto": [f"So:\n{TAGGED}", "Hi <", "<<tool <b>"], "required": [TAGGED]}.items():
        grammar = compiler.compile(None, choose_tools(TOOLS, choice, True), ReplyFormat(may_think=True))
        for text in (start + text for start in ("", "<think>Hm</think>\n") for text in texts):
            assert accepts(grammar, tokenizer.encode(text, False)), text
        assert not accepts(grammar, tokenizer.encode("So:" + TAGGED.replace("city", "c"), False))
