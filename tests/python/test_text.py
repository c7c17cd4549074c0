"""Files, the tokenizer and streaming text. None of it runs the engine."""

import json
import math
import random

import pytest
import tokenizers
import transformers

from checkpoints import make_tokenizer
from vdcores import InputError
from vdcores._core import StopList, StopStrings
from vdcores.cli.bench import resolve_models
from vdcores.files import read_config, read_text
from vdcores.template import ChatTemplate
from vdcores.tokenizer import Detokenizer, Tokenizer

TEXT = "Grüße, 世界!\n\n  A family 👨‍👩‍👧 and 1234 <b>tags</b>\n"
USER = [{"role": "user", "content": TEXT}]


def saved(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder / "tokenizer.json")


def pieces(tokenizer, tokens, context=()):
    detokenizer = Detokenizer(tokenizer, {*tokenizer.special.values()}, context)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
def test_files_read_the_same_however_saved(encoding, newline, tmp_path):
    mark = "\ufeff" if "16" in encoding else ""
    (tmp_path / "f").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(tmp_path / "f") == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('{\n"a": "é"}'.encode("cp1252"), "line 2 is not UTF-8"),
        ("{\n\n}".encode("utf-16")[:-1], "line 3 is not UTF-16"),
        ("{}".encode("utf-16-le"), "without a byte-order mark"),
        ("{}".encode("utf-32"), "UTF-32"),
        (bytes(4096), "NUL characters, so it is damaged"),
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


def test_a_config_may_hold_what_python_writes(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"limit": [0, math.inf]}))
    assert read_config(tmp_path / "config.json") == {"limit": [0, math.inf]}


NEW = {"content": "<|new|>", "special": True, "normalized": False}
LLAMA = {"config.json": {"model_type": "llama"}}


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": {"324": NEW}}, {}),
        ({"added_tokens_decoder": {"324": NEW | {"lstrip": True, "special": False}}}, {}),
        ({"added_tokens_decoder": {"2": {"content": "<|end|>", "rstrip": True, "special": True}}}, {}),
        ({"additional_special_tokens": ["<|other|>", "<|new|>"], "pad_token": "<|pad|>"}, {}),
        ({"extra_special_tokens": {"turn_token": "<|new|>"}}, {}),
        ({"pad_token": "<|new|>", "eos_token": "<|other|>"}, {}),
        ({"eos_token": "<|end|>"}, {"special_tokens_map.json": {"eos_token": "<|new|>"}}),
        (
            {"eos_token": "<|end|>", "added_tokens_decoder": {}},
            {"special_tokens_map.json": {"eos_token": "<|new|>"}},
        ),
        ({}, {"added_tokens.json": {"<|new|>": 324}}),
        ({"split_special_tokens": True}, {}),
        ({"add_bos_token": False, "add_eos_token": True, "eos_token": "<|end|>"}, {}),
        ({"clean_up_tokenization_spaces": True, "add_prefix_space": True}, LLAMA),
    ],
)
def test_settings_beside_the_tokenizer_mean_what_they_do_in_transformers(settings, files, tmp_path):
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    for name, content in {"tokenizer_config.json": settings, **files}.items():
        (tmp_path / name).write_text(json.dumps(content))
    tokenizer, text = saved(make_tokenizer(), tmp_path), "a <|new|> b<|end|> <|other|><|pad|> ."
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (tokens := tokenizer.encode(text)) == reference.encode(text)
    assert "".join(pieces(tokenizer, tokens)) == reference.decode(tokens, skip_special_tokens=True)
    assert tokenizer.end_token == reference.eos_token_id


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "auto_map"),
        ("qwen3", {"add_prefix_space": True}, "add_prefix_space"),
        ("mistral", {"fix_mistral_regex": True}, "fix_mistral_regex"),
        ("llama", {"added_tokens_decoder": {"5": {"text": "a"}}}, "added_tokens_decoder.5 must be a token"),
    ],
)
def test_a_tokenizer_that_would_behave_otherwise_is_refused(family, settings, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=f"tokenizer_config.json: {cause}"):
        saved(make_tokenizer(), tmp_path)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}])
def test_a_llama_tokenizer_puts_spaces_where_transformers_does(family, settings, tmp_path):
    words = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "<0x0A>"]
    model = tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [("▁", "a")], byte_fallback=True)
    source, before, after = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
    source.add_special_tokens(words[:3])
    source.normalizer = before.Sequence([before.Prepend("▁"), before.Replace(" ", "▁")])
    source.decoder = after.Sequence(
        [after.Replace("▁", " "), after.ByteFallback(), after.Fuse(), after.Strip(" ", 1)]
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", **settings})
    )
    tokenizer, reference = saved(source, tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("a</s>\na", " a<s>a a"):
        assert (tokens := tokenizer.encode(text)) == reference.encode(text)
        assert "".join(pieces(tokenizer, tokens)) == reference.decode(tokens, skip_special_tokens=True)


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
    assert "".join(pieces(tokenizer, [1], context=[2, 4, 5, 6, 4, 5, 6])) == " one"
    assert "".join(pieces(tokenizer, [6, 1], context=[2, 4, 5])) == "世 one"
    assert "".join(pieces(tokenizer, [1], context=[2, 4, 5])) == " one"
    assert "".join(pieces(tokenizer, [4, 5, 6, 4, 1])) == "世\ufffd one"


def test_bytes_that_never_make_a_character_are_not_held(tmp_path):
    tokenizer = saved(make_tokenizer(), tmp_path)
    assert pieces(tokenizer, tokenizer.encode("世", False)[:1] * 5) == ["", *"\ufffd" * 5]


def test_the_end_of_a_long_text_is_tokenized_as_within_it(tmp_path):
    tokenizer = saved(make_tokenizer(), tmp_path)
    for text in (TEXT, TEXT * 500):
        assert tokenizer.encode_end(text, 20, True) == tokenizer.encode(text)[-20:]


@pytest.mark.parametrize(
    ("text", "expected"), [("a STO STOP b", "a STO "), ("aaab!", "a"), ("ends in ST", "ends in ST")]
)
@pytest.mark.parametrize("size", [1, 2, 3, 20])
def test_no_part_of_a_stop_string_is_sent(text, expected, size):
    stops, sent = StopStrings(StopList(["STOP", "aab"], [])), ""
    for at in range(0, len(text), size):
        sent += stops.push(text[at : at + size], final=at + size >= len(text))
        if stops.hit:
            break
    assert (sent, bool(stops.hit)) == (expected, expected != text)
