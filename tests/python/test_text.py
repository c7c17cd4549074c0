"""Files, the tokenizer, templates and streaming text. None of it runs the engine."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import transformers

from checkpoints import make_tokenizer
from vdcores import InputError, SamplingParams
from vdcores.cli.bench import resolve_models
from vdcores.files import read_config, read_text
from vdcores.params import read_defaults, with_defaults
from vdcores.template import ChatTemplate
from vdcores.tokenizer import Detokenizer, StopStrings, Tokenizer

TEXT = "Grüße, 世界!\n\n  A family 👨‍👩‍👧 and 1234 <b>tags</b>\n"
USER = [{"role": "user", "content": TEXT}]
TOOLS = [{"type": "function", "function": {"name": "find", "description": "a <b> & 'é'"}}]
EVERY_FEATURE = """\
{{- bos_token }}{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}[{{ message.content | trim }}]{% endgeneration %}
    {% for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}
    {% if loop.index > 8 %}{% break %}{% endif %}
{% endfor %}
{{ tools | tojson }} {{ tools | tojson(indent=2, sort_keys=true) }} {{ documents is none }}
{{ strftime_now('%Y') | length }} {{ state.turns }} {{ mood | default('calm') }}{{ eos_token }}
{% if add_generation_prompt %}go{% endif %}
"""


def saved(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder / "tokenizer.json")


def template(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(folder)


def pieces(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(tokenizer, context)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_read_the_same_however_saved(encoding, newline, tmp_path):
    (tmp_path / "f").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "f") == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('{\n"a": "é"}'.encode("cp1252"), "line 2 is not UTF-8"),
        (b'{"a": 1', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_bad_config_is_named_with_its_cause(data, cause, tmp_path):
    (tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(InputError, match=f"bad.json.*{cause}"):
        read_config(tmp_path / "bad.json")


def test_bench_resolves_only_models(monkeypatch):
    monkeypatch.setattr("vdcores.cli.bench.resolve_model", lambda name: f"/{name}")
    given = ["--model=a", "b", "--batch", "1,2", "--json"]
    assert resolve_models(given) == ["--model", "/a", "/b", "--batch", "1,2", "--json"]


@pytest.mark.parametrize(
    ("config", "asked", "temperature", "top_k"),
    [
        ({}, {}, 0, None),
        ({}, {"top_k": 5}, 1, 5),
        ({"do_sample": True, "top_k": None}, {}, 1, None),
        ({"do_sample": False, "temperature": 0.6}, {}, 0, None),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {}, 0.6, 20),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0}, 0, 20),
    ],
)
def test_sampling_defaults(config, asked, temperature, top_k, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    params = with_defaults(SamplingParams(**asked), read_defaults(tmp_path))
    assert (params.temperature, params.top_k) == (temperature, top_k)


def test_truncation_and_padding_are_ignored(tmp_path):
    tokenizer = make_tokenizer()
    expected = tokenizer.encode(TEXT).ids
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=200)
    assert saved(tokenizer, tmp_path).encode(TEXT) == expected


def test_the_real_model_is_tokenized_as_by_transformers(real_model):
    reference = transformers.AutoTokenizer.from_pretrained(real_model)
    tokenizer = Tokenizer(real_model / "tokenizer.json")
    assert tokenizer.encode(TEXT) == reference.encode(TEXT)
    expected = reference.apply_chat_template(USER, add_generation_prompt=True)["input_ids"]
    assert tokenizer.encode(ChatTemplate(real_model).render(USER), False) == expected


@pytest.mark.parametrize("home", ["chat_template.jinja", "tokenizer_config.json", "a named list"])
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
    elif home == "a named list":
        named = {"default": "outranked", "tool_use": EVERY_FEATURE}
        config["chat_template"] = [{"name": k, "template": v} for k, v in named.items()]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    call = {"type": "function", "function": {"name": "find", "arguments": {"z": "<é>", "a": 1}}}
    messages = [{"role": "system", "content": "s"}, *USER]
    messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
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
    echo = template(tmp_path, "{{ number }}")
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda i: echo.render(USER, variables={"number": i}), range(200)))
    assert texts == [str(i) for i in range(200)]


def test_a_character_is_held_until_it_is_whole(tmp_path):
    tokenizer = saved(make_tokenizer(), tmp_path)
    assert pieces(tokenizer, tokenizer.encode("a世<think>")) == ["", "a", "", "", "世", "<think>", ""]


def test_pieces_add_up_for_any_tokens(tmp_path):
    reference = make_tokenizer()
    tokenizer, generator = saved(reference, tmp_path), random.Random(0)
    for _ in range(300):
        tokens = generator.choices(range(tokenizer.size), k=12) + tokenizer.encode(TEXT)[:14]
        assert "".join(pieces(tokenizer, tokens)) == reference.decode(tokens)


def test_sentencepiece_keeps_its_spaces(tmp_path):
    words = ["<s>", "▁one", "▁two", "▁", *(f"<0x{byte:02X}>" for byte in "世".encode())]
    model = tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [], byte_fallback=True)
    reference, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    reference.add_special_tokens(["<s>"])
    reference.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    tokenizer = saved(reference, tmp_path)
    tokens = [1, 0, 2, 3, 3, 4, 5, 6, 4, 5, 6, 1]
    assert "".join(pieces(tokenizer, tokens)) == "one two  世世 one"
    assert "".join(pieces(tokenizer, [2], context=[0, 1])) == " two"


@pytest.mark.parametrize(
    ("text", "expected"), [("a STO STOP b", "a STO "), ("aaab!", "a"), ("ends in ST", "ends in ST")]
)
@pytest.mark.parametrize("size", [1, 2, 3, 20])
def test_no_part_of_a_stop_string_is_sent(text, expected, size):
    stops, sent = StopStrings(["STOP", "aab"]), ""
    for at in range(0, len(text), size):
        sent += stops.push(text[at : at + size], final=at + size >= len(text))
        if stops.hit:
            break
    assert (sent, stops.hit) == (expected, expected != text)
