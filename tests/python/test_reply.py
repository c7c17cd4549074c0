"""Thinking and tool calls, parsed from any split of the text."""

import json
import random

import pytest

from replies import (
    ANALYSIS,
    BARE,
    BARE_NOW,
    DIGITS,
    EVERY_TYPE,
    FINAL,
    FUNCTIONS,
    GEMMA,
    GEMMA_NOW,
    GEMMA_OSLO,
    GEMMA_PLAN,
    HARMONY,
    HARMONY_NOW,
    HARMONY_OSLO,
    LISTED,
    LISTED_NOW,
    LLAMA,
    MISTRAL,
    MISTRAL_IDS,
    MISTRAL_LIST,
    MISTRAL_NOW,
    MISTRAL_OSLO,
    NOW,
    OSLO,
    PHI,
    PHI_CALLS,
    QWEN,
    TAGGED,
    TAGGED_NOW,
    XML,
    XML_NOW,
    XML_OSLO,
    XML_PLAN,
    Q,
    parse,
)
from vdcores.formats import ReplyFormat, ReplyParser
from vdcores.reply import Reply, ToolCall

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
