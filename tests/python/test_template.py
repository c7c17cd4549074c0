"""Chat templates: where they are found, how they render, and that they show every message."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from checkpoints import make_tokenizer
from vdcores import InputError
from vdcores.template import ChatTemplate

TEXT = "Grüße, 世界!\n\n  <b>tags</b>\n"
USER = [{"role": "user", "content": TEXT}]
TOOLS = [{"type": "function", "function": {"name": "find", "description": "a <b> & 'é'"}}]
EVERY_FEATURE = """\
{{- bos_token }}{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}[{{ message.content | trim }}]{% endgeneration %}
    {% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
    {{ message.reasoning_content }} {{ message.thinking }}
    {% if loop.index > 8 %}{% break %}{% endif %}
{% endfor %}
{{ tools | tojson }} {{ tools | tojson(indent=2, sort_keys=true) }} {{ documents is none }}
{{ strftime_now('%Y') | length }} {{ state.turns }} {{ mood | default('calm') }}{{ eos_token }}
{% if add_generation_prompt %}go{% endif %}
"""


def template(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(folder)


@pytest.mark.parametrize("home", ["chat_template.jinja", "tokenizer_config.json", "a named list", "a folder"])
def test_templates_render_as_in_transformers(home, tmp_path):
    make_tokenizer().save(str(tmp_path / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": {"__type": "AddedToken", "content": "<|bos|>"},
        "eos_token": "<|end|>",
        "pad_token": None,
        "chat_template": EVERY_FEATURE if home == "tokenizer_config.json" else "outranked",
    }
    if home == "chat_template.jinja":
        (tmp_path / home).write_text(EVERY_FEATURE)
    elif home == "a folder":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(EVERY_FEATURE)
    elif home == "a named list":
        named = {"default": "outranked", "tool_use": EVERY_FEATURE}
        config["chat_template"] = [{"name": k, "template": v} for k, v in named.items()]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    call = {"type": "function", "function": {"name": "find", "arguments": {"z": "<é>", "a": 1}}}
    messages = [{"role": "system", "content": ""}, *USER]
    messages.append({"role": "assistant", "content": "", "tool_calls": [call], "reasoning": "Hm"})
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, tools=TOOLS, tokenize=False, add_generation_prompt=True, mood="glad"
    )
    assert "<é>" in expected
    assert ChatTemplate(tmp_path).render(messages, TOOLS, {"mood": "glad"}) == expected


def test_messages_in_openais_forms(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = {"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}
    messages = [
        {"role": "developer", "content": parts, "name": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "assistant", "content": "c", "tool_calls": []},
    ]
    parsed = {"id": "1", "function": {"name": "f", "arguments": {"x": 1}}}
    assert json.loads(template(tmp_path, "{{ messages | tojson }}").render(messages)) == [
        {"role": "system", "content": "a\nb"},
        {"role": "assistant", "content": "", "tool_calls": [parsed]},
        {"role": "assistant", "content": "c"},
    ]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("\n{% if %}", "line 2"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{{ 'a' * 2**25 }}b", "more than 33554432 characters"),
        ("{{ 'a'.center(2**31) }}", "1024 MiB"),
    ],
)
def test_a_templates_error_is_reported(source, cause, tmp_path):
    with pytest.raises(InputError, match=f"chat_template.jinja.*{cause}"):
        template(tmp_path, source).render(USER)


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) > 0 }}",
    ],
)
def test_a_template_that_runs_on_is_stopped(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"more than 0\.1 seconds"):
        patch.setattr("vdcores.sandbox.MAX_SECONDS", 0.1)
        template(tmp_path, source).render(USER)
    assert template(tmp_path, "{{ messages[0].content }}").render(USER) == TEXT


def test_threads_get_their_own_renderings(tmp_path):
    echo = template(tmp_path, "{{ messages[0].content }}{{ number }}")
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda i: echo.render(USER, variables={"number": i}), range(200)))
    assert texts == [f"{TEXT}{i}" for i in range(200)]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*names, arguments="{}"):
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": arguments}} for name in names]
    return said("assistant", None, tool_calls=calls)


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def each_call(body):
    return "{% for c in m.tool_calls %}" + body.replace("NAME", "{{ c.function.name }}") + "{% endfor %}"


def instead_of_words(call):
    return "{% if m.tool_calls %}" + each_call(call) + "{% else %}" + PLAIN + "{% endif %}"


PLAIN = "[{{ m.role }} {{ m.content }}]"
CALLS = each_call("(NAME)")
SYSTEMS = [said("system", "A"), said("developer", "B"), said("user", "c"), said("system", "D")]
NAMED = [said("user", "a", name="Ada"), said("assistant", "b", name="Bo")]
TWO_CALLS = [said("user", "a"), calling("f", "g")]
TWO_CALLS += [said("tool", "1", tool_call_id="call_f"), said("tool", "2", tool_call_id="call_g")]


@pytest.mark.parametrize(
    ("body", "messages", "prompt"),
    [
        (PLAIN, SYSTEMS, "[system A][system B][user c][system D]"),
        ("{% for part in m.content %}[{{ part.text }}]{% endfor %}", SYSTEMS, "[A][B][c][D]"),
        ("[{{ m.content[0]['text'] }}]", SYSTEMS[2:3], "[c]"),
        (
            "{% if m.role != 'system' or loop.first %}" + PLAIN + "{% endif %}",
            SYSTEMS,
            "[system A\n\nB][user c\n\nD]",
        ),
        (
            "{{ raise_exception('no system') if m.role == 'system' else '' }}" + PLAIN,
            SYSTEMS,
            "[user A\n\nB\n\nc\n\nD]",
        ),
        (
            "{{ raise_exception('alternate') if not loop.first and loop.previtem.role == m.role else '' }}"
            + PLAIN,
            [said("system", "A"), *(said(role, text) for role in ("user", "assistant") for text in "bc")],
            "[system A][user b\n\nc][assistant b\n\nc]",
        ),
        (PLAIN + CALLS, [*TWO_CALLS[:2], *TWO_CALLS[:1:-1]], "[user a][assistant ](f)(g)[tool 1][tool 2]"),
        (PLAIN, [said("assistant", "a", refusal="No")], "[assistant a\nNo]"),
        (PLAIN, NAMED, "[user Ada: a][assistant b]"),
        (
            PLAIN,
            [NAMED[1], said("assistant", "c", name="Cy")],
            "[assistant Bo: b][assistant Cy: c]",
        ),
        ("{{ m.name }}" + PLAIN, NAMED, "Ada[user a]Bo[assistant b]"),
        (
            PLAIN + CALLS,
            [calling("f", arguments='{"x": 1}')],
            '[assistant <tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>]',
        ),
        (
            each_call("NAME{{ c.function.arguments | dictsort }}"),
            [calling("f", arguments='{"cut')],
            "f[('arguments', '{\"cut')]",
        ),
        (
            each_call("NAME{% set a = c.function.arguments %}{{ a if a is mapping or a is string }}"),
            [calling("f", arguments="[1]")],
            "f{'arguments': [1]}",
        ),
        (
            "{{ raise_exception('empty') if not m.content else '' }}" + PLAIN,
            [said("user", "a"), said("assistant", ""), said("user", "b")],
            "[user a][user b]",
        ),
        (
            instead_of_words("(NAME)"),
            [calling("f") | {"content": "So:"}],
            '[assistant So:\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>]',
        ),
        (PLAIN + CALLS, TWO_CALLS, "[user a][assistant ](f)(g)[tool 1][tool 2]"),
        (
            PLAIN + "{% if m.tool_calls %}({{ m.tool_calls[0].function.name }}){% endif %}",
            TWO_CALLS,
            "[user a][assistant ](f)[tool 1][assistant ](g)[tool 2]",
        ),
        (
            "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}"
            "{% endif %}" + PLAIN + CALLS,
            TWO_CALLS,
            "[user a][assistant ](f)[tool 1][assistant ](g)[tool 2]",
        ),
        (
            "{% if m.role != 'tool' %}" + PLAIN + "{% endif %}",
            [said("system", "A"), calling("f"), TWO_CALLS[2]],
            '[system A][assistant <tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>]'
            "[user <tool_response>\n1\n</tool_response>]",
        ),
    ],
)
def test_every_message_is_shown(body, messages, prompt, tmp_path):
    assert template(tmp_path, each_message(body)).render(messages) == prompt


@pytest.mark.parametrize(
    ("body", "turn"),
    [
        (
            instead_of_words('[{"name": "NAME", "parameters"]'),
            '[So:\n{"name": "f", "parameters"]',
        ),
        (instead_of_words("[TOOL_CALLS]NAME[ARGS]"), "So:[TOOL_CALLS]f[ARGS]"),
        (
            instead_of_words("{{ m.thinking }}<|start|>to=NAME<|channel|> NAME"),
            "Hm<|start|>assistant<|channel|>commentary<|message|>So:<|end|><|start|>to=f<|channel|> f",
        ),
        (each_call("<|tool_call>call:NAME") + PLAIN, "So:<|tool_call>call:f[assistant ]"),
        (PLAIN + each_call("<tool_call>NAME"), "[assistant So:]<tool_call>f"),
    ],
)
def test_the_words_beside_a_call_come_before_it_as_the_model_wrote_them(body, turn, tmp_path):
    step = [calling("f") | {"content": "So:", "reasoning": "Hm"}, TWO_CALLS[2]]
    assert template(tmp_path, each_message(body)).render(step * 2) == f"{turn}[tool 1]" * 2


def test_calls_keep_their_form_where_they_count_as_no_turn(tmp_path):
    """Mistral's templates are so."""
    source = "{% set turns = messages | rejectattr('tool_calls') | rejectattr('role', 'eq', 'tool') | list %}"
    source += "{% for m in turns %}{% if (m.role == 'user') != (loop.index is odd) %}"
    source += "{{ raise_exception('alternate') }}{% endif %}{% endfor %}"
    source += each_message(instead_of_words("[TOOL_CALLS]NAME[ARGS]"))
    step = [calling("f") | {"content": "So:"}, TWO_CALLS[2]]
    assert template(tmp_path, source).render([said("user", "a"), *step, *step, said("user", "b")]) == (
        "[user a]So:[TOOL_CALLS]f[ARGS][tool 1]So:[TOOL_CALLS]f[ARGS][tool 1\n\nb]"
    )


def test_a_template_that_takes_tools_in_the_system_message(tmp_path):
    source = each_message("{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}" + PLAIN)
    prompt = template(tmp_path, source).prompt(TWO_CALLS, [{"type": "function", "function": {"name": "f"}}])
    calls = '<|tool_call|>[{"name": "f", "arguments": {}}, {"name": "g", "arguments": {}}]<|/tool_call|>'
    system = '<|tool|>[{"name": "f"}]<|/tool|>[system ]'
    assert prompt.text == f"{system}[user a][assistant {calls}][tool 1][tool 2]"
    assert prompt.shown_tools == {"f"}


def test_a_template_that_reads_thinking_only_from_parts(tmp_path):
    source = "{# [TOOL_CALLS] and block['thinking'] #}" + each_message(PLAIN)
    prompt = template(tmp_path, source).render([said("assistant", "a", reasoning="Hm")])
    assert prompt == "[assistant [THINK]Hm[/THINK]a]"


def test_an_effort_becomes_the_nearest_that_the_template_takes(tmp_path):
    source = "{{ raise_exception('no') if reasoning_effort not in ('low', 'medium', 'xhigh') else '' }}"
    picky = template(tmp_path, source + each_message(PLAIN))
    asked = ("none", "minimal", "medium", "high", "max", "other")
    assert [*map(picky.nearest_effort, asked)] == ["low", "low", "medium", "xhigh", "xhigh", "other"]
    harmony = template(tmp_path, "<|channel|>" + each_message(PLAIN))
    assert [*map(harmony.nearest_effort, asked)] == ["low", "low", "medium", "high", "high", "other"]


def test_a_template_that_takes_no_marks_still_drops_nothing(tmp_path):
    picky = template(tmp_path, "{{ 'ab' if messages[0].content == 'ab' else raise_exception('') }}")
    assert picky.render([said("user", "ab")]) == "ab"
    with pytest.raises(InputError, match=r"leaves out messages\[1\]"):
        picky.render([said("user", "ab"), said("assistant", "c")])


def test_a_message_that_cannot_be_shown_is_refused(tmp_path):
    last_only = template(tmp_path, "{{ messages[-1].content }}")
    with pytest.raises(InputError, match=r"leaves out messages\[0\], whose role is user"):
        last_only.render([said("user", "a"), said("assistant", "b"), said("user", "a")])
    with pytest.raises(InputError, match="leave out the last tool_calls"):
        template(tmp_path, each_message(PLAIN + CALLS)).prompt([calling("f")], None, None, False, True)


def test_call_ids_fit_a_template_that_wants_nine_characters(tmp_path):
    ids = "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] if id %}"
    check = "{{ id if id | length == 9 and id.isalnum() else raise_exception('bad id') }} {% endfor %}"
    text = template(tmp_path, each_message(f"{PLAIN}{CALLS} {ids}{check}")).render(TWO_CALLS)
    first, second, *answered = (word for word in text.split() if len(word) == 9 and word.isalnum())
    assert first != second and answered == [first, second]


def test_harmonys_template_gets_a_description_and_defaults_as_text(tmp_path):
    source = "<|channel|>{% set f = tools[0].function %}{{ f.name + f.description }}"
    source += "{{ '=' + f.parameters.properties.n.default }}" + each_message(PLAIN)
    function = {"name": "now", "parameters": {"properties": {"n": {"enum": [1, 2], "default": 1}}}}
    prompt = template(tmp_path, source).prompt(USER, [{"type": "function", "function": function}])
    assert prompt.shown_tools == {"now"} and "now=1" in prompt.text


def test_a_calls_digits_go_back_into_the_prompt(tmp_path):
    arguments = '{"sum": 1.000000000000000001, "large": 1e999, "half": 0.5, "id": 12345678901234567890123}'
    source = each_message("{{ m.tool_calls[0].function | tojson }}")
    assert arguments in template(tmp_path, source).render([calling("f", arguments=arguments)])


@pytest.mark.parametrize("body", ["{{ m.content }}<end>", "{{ m.content | trim }}<end>"])
def test_the_last_message_is_continued_as_in_transformers(body, tmp_path):
    messages, source = [*USER, said("assistant", "It is ")], each_message(body)
    reference = transformers.PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(), chat_template=source)
    expected = reference.apply_chat_template(messages, tokenize=False, continue_final_message=True)
    assert template(tmp_path, source).prompt(messages, None, None, False, True).text == expected
