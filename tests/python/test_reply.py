"""Thinking and tool calls: parsed from any split of the text, and enforced by token masks."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

from checkpoints import make_tokenizer
from vdcores import InputError, SamplingParams, StructuredOutputsParams
from vdcores.assembler import TextPlan
from vdcores.formats import ReplyFormat, ReplyParser, format_of
from vdcores.grammar import GrammarCompiler
from vdcores.reply import Reply, ToolCall
from vdcores.tokenizer import Tokenizer
from vdcores.tools import TextFunction, ToolChoice, choose_tools

SIGNS = ["<tool_call>", '"parameters"', "<tool_call><parameter=", "<|tool_call>", "<|channel|>"]
SIGNS += ["[TOOL_CALLS][ARGS]", "[TOOL_CALLS][CALL_ID][ARGS]", "[TOOL_CALLS]", "<|/tool|>"]
FORMATS = [*map(format_of, SIGNS)]
QWEN, LLAMA, XML, GEMMA, HARMONY, MISTRAL, MISTRAL_IDS, MISTRAL_LIST, PHI = FORMATS
OSLO, NOW = ToolCall("weather", '{"city": "Oslo"}'), ToolCall("now", "{}")
TAGGED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TAGGED_NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
BARE = '{"name": "weather", "parameters": {"city": "Oslo"}}'
BARE_NOW = '{"name": "now", "parameters": {}}'
Q = '<|"|>'
XML_OSLO = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
XML_NOW = "<tool_call>\n<function=now>\n</function>\n</tool_call>"
GEMMA_OSLO = f"<|tool_call>call:weather{{city:{Q}Oslo{Q}}}<tool_call|>"
GEMMA_NOW = "<|tool_call>call:now{}<tool_call|>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
HARMONY_OSLO = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
HARMONY_NOW = " to=functions.now<|channel|>commentary json<|message|>{}"
MISTRAL_OSLO, MISTRAL_NOW = '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', "[TOOL_CALLS]now[ARGS]{}"
LISTED = '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "abcDEF123"}'
LISTED_NOW = ', {"name": "now", "arguments": {}}]'
PHI_CALLS = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}' + LISTED_NOW + "<|/tool_call|>"
DIGITS = '{"sum": 1.000000000000000001}'
EVERY_TYPE = ToolCall(
    "plan",
    '{"code": "12", "days": 1.10, "fast": true, "note": null, "text": " a \\"b\\"\\n", "to": [{"x": 1}]}',
)
XML_VALUES = {"code": 12, "days": "1.10", "fast": True, "note": None, "text": ' a "b"\n', "to": '[{"x": 1}]'}
XML_PLAN = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in XML_VALUES.items())
GEMMA_PLAN = f'code:{Q}12{Q},days:1.10,fast:true,note:null,text:{Q} a "b"\n{Q},to:[{{x:1}}]'
REPLIES = [
    (QWEN, "<think>Hm.</think>\n\n    return 1\n", Reply("    return 1\n", "Hm.")),
    (QWEN, f"One.\n\n{TAGGED}\n{TAGGED}\n; two.", Reply("One.\n\n; two.", "", [OSLO, OSLO])),
    (HARMONY, ANALYSIS.replace("analysis", "commentary") + FINAL + "Yes.", Reply("Hm.\nYes.")),
    (QWEN, TAGGED_NOW.replace("{}", DIGITS), Reply("", "", [ToolCall("now", DIGITS)])),
    (QWEN, '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}', Reply("", "", [OSLO])),
    (QWEN, TAGGED.replace("Oslo", "a\nb"), Reply("", "", [ToolCall("weather", '{"city": "a\\nb"}')])),
    (QWEN, TAGGED.replace('"Oslo"', "NaN"), Reply(TAGGED.replace('"Oslo"', "NaN"))),
    (XML, f"<think>Hm.</think>\n\nSo:\n\n{XML_OSLO}\n{XML_NOW}", Reply("So:", "Hm.", [OSLO, NOW])),
    (XML, f"<tool_call>\n<function=plan>\n{XML_PLAN}</function>\n</tool_call>", Reply("", "", [EVERY_TYPE])),
    (XML, XML_OSLO.replace("\n", ""), Reply("", "", [OSLO])),
    (XML, XML_OSLO[:52], Reply(XML_OSLO[:52])),
    (XML, XML_NOW.replace("now", "other"), Reply(XML_NOW.replace("now", "other"))),
    (
        GEMMA,
        f"<|channel>thought\nHm.\n<channel|>So:{GEMMA_OSLO}{GEMMA_NOW}",
        Reply("So:", "Hm.", [OSLO, NOW]),
    ),
    (GEMMA, f"<|tool_call>call:plan{{{GEMMA_PLAN}}}<tool_call|>", Reply("", "", [EVERY_TYPE])),
    (GEMMA, GEMMA_OSLO.replace(Q, ""), Reply(GEMMA_OSLO.replace(Q, ""))),
    (HARMONY, f"{ANALYSIS}{FINAL}Yes. ", Reply("Yes. ", "Hm.")),
    (HARMONY, ANALYSIS + HARMONY_OSLO, Reply("", "Hm.", [OSLO])),
    (HARMONY, ANALYSIS.replace("analysis", "commentary") + HARMONY_NOW, Reply("Hm.", "", [NOW])),
    (HARMONY, ANALYSIS + "<|channel|>fin", Reply("", "Hm.")),
    (HARMONY, HARMONY_OSLO[:-3], Reply('{"city": "Osl')),
    (HARMONY, "to be plain", Reply("to be plain")),
    (MISTRAL, f"[THINK]Hm.[/THINK]So:{MISTRAL_OSLO}{MISTRAL_NOW}", Reply("So:", "Hm.", [OSLO, NOW])),
    (MISTRAL_IDS, "[TOOL_CALLS]now[CALL_ID]abcDEF123[ARGS]{}", Reply("", "", [NOW])),
    (MISTRAL_LIST, LISTED + LISTED_NOW, Reply("", "", [OSLO, NOW])),
    (PHI, f"<think>Hm.</think>So:{PHI_CALLS}", Reply("So:", "Hm.", [OSLO, NOW])),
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
STEP = {
    "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["x"],
    "type": "object",
}
PLAN = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "days": {"enum": [1.1, 2]},
        "fast": {"type": "boolean"},
        "note": {"anyOf": [{"enum": ["a", "b c"]}, {"type": "null"}]},
        "text": {"type": "string", "minLength": 1, "maxLength": 7},
        "to": {"type": "array", "items": {"$ref": "#/$defs/step"}, "maxItems": 2},
    },
    "required": ["days", "to"],
    "$defs": {"step": STEP},
}
FUNCTIONS = {tool["function"]["name"]: tool["function"] for tool in TOOLS} | {"plan": {"parameters": PLAN}}
NAMED = {"type": "function", "function": {"name": "now"}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
VOCAB_SIZE, END = 509, 0


def parse(parts, expected):
    """The reply, once the text and the pieces have been seen to add up to it."""
    parser, reply, texts, pieces = ReplyParser(expected), Reply(), [], []
    for i, part in enumerate(parts):
        text, more, more_pieces = parser.push(part, final=i == len(parts) - 1)
        texts.append(text)
        reply.extend(more)
        pieces += more_pieces
    assert "".join(texts) == "".join(parts)
    streamed = Reply()
    for kind, text in pieces:
        if kind == "arguments":
            call = streamed.tool_calls.pop()
            streamed.tool_calls.append(ToolCall(call.name, call.arguments + text))
        else:
            streamed.extend(
                Reply(tool_calls=[ToolCall(text, "")]) if kind == "call" else Reply(**{kind: text})
            )
    if len(streamed.tool_calls) == len(reply.tool_calls):
        assert streamed == reply
    else:  # a broken call had begun
        assert streamed.tool_calls[:-1] == reply.tool_calls
    return reply


@pytest.mark.parametrize(("form", "text", "reply"), REPLIES)
def test_every_split_gives_the_same_reply(form, text, reply):
    expected = ReplyFormat(may_think=True, tool_format=form, functions=FUNCTIONS)
    for parts in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert parse(parts, expected) == reply


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (QWEN, TAGGED),
        (LLAMA, BARE),
        (XML, XML_OSLO),
        (GEMMA, GEMMA_OSLO),
        (HARMONY, HARMONY_OSLO),
        (MISTRAL, MISTRAL_OSLO),
        (MISTRAL_LIST, LISTED),
    ],
)
def test_arguments_stream_as_they_are_written_and_nothing_piles_up(form, text):
    parser = ReplyParser(ReplyFormat(tool_format=form, functions=FUNCTIONS))
    assert parser.push(text[: text.index("lo")])[2] == [("call", "weather"), ("arguments", '{"city": "Os')]
    assert parser.push("lo")[2] == [("arguments", "lo")]
    assert parser.reader.unread == 0


REPEATING = '{"a": {"k": 1, "k": {"k": [2, 3], "k": "}"}, "j": 4, "\\u006b": 5}, "k": [{"k": 6}], "a": 7}'
ONCE_EACH = '{"a": {"k": 1, "j": 4}, "k": [{"k": 6}]}'
XML_TWICE = XML_OSLO.replace("</function>", "<parameter=city>\nRome\n</parameter>\n</function>")


@pytest.mark.parametrize(
    ("form", "text", "call"),
    [
        (QWEN, TAGGED_NOW.replace("{}", REPEATING), ToolCall("now", ONCE_EACH)),
        (MISTRAL, MISTRAL_NOW.replace("{}", REPEATING), ToolCall("now", ONCE_EACH)),
        (XML, XML_TWICE, OSLO),
        (GEMMA, GEMMA_OSLO.replace("}", ",city:1}"), OSLO),
    ],
)
def test_a_forced_call_keeps_the_first_of_a_repeated_key(form, text, call):
    expected = ReplyFormat(tool_format=form, functions=FUNCTIONS, must_call=True)
    for parts in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert parse(parts, expected) == Reply("", "", [call])
    (free,) = parse([text], ReplyFormat(tool_format=form, functions=FUNCTIONS)).tool_calls
    assert len(free.arguments) > len(call.arguments)


def test_arguments_are_a_call_just_when_they_are_json():
    generator, expected = random.Random(0), ReplyFormat(tool_format=MISTRAL, functions=FUNCTIONS)
    whole, verdicts = (
        '{"a": [-0.5e+10, 0, true, null, {}], "b": {"c": "é\\n\\u00e9", "d": [[]]}, "e": 12}',
        set(),
    )
    for _ in range(3000):
        at = generator.randrange(1, len(whole))
        text = whole[:at] + generator.choice(["", *'{}[],:"\\0-.eu é']) + whole[at + generator.randrange(2) :]
        try:
            calls = [ToolCall("now", text[: json.JSONDecoder().raw_decode(text)[1]])]
        except ValueError:
            calls = []
        assert parse(["[TOOL_CALLS]now[ARGS]" + text], expected).tool_calls == calls
        verdicts.add(bool(calls))
    assert verdicts == {True, False}


def test_an_answer_under_a_schema_is_never_taken_for_a_call():
    answer = json.dumps({"example": json.loads(BARE)})
    expected = ReplyFormat(tool_format=LLAMA, functions=FUNCTIONS, constrained=True)
    assert parse(list(answer), expected) == Reply(answer)
    assert parse(list(BARE), expected) == Reply("", "", [OSLO])


def test_the_prompt_may_open_the_thinking():
    expected = ReplyFormat(may_think=True, starts_thinking=True)
    assert parse(list("\nHm.\n</think>\nYes"), expected) == Reply("Yes", "Hm.")


def test_content_is_not_held_back():
    parser = ReplyParser(ReplyFormat(may_think=True, functions=FUNCTIONS))
    assert [parser.push(part)[1].content for part in ("Hi", " <", "b")] == ["Hi", "", " <b"]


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
