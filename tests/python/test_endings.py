"""Where a reply ends and what it says, and what a checkpoint's generation_config.json does to it."""

import json
import shutil
from types import SimpleNamespace

import pytest

from checkpoints import edit_json, make_tokenizer
from vdcores import LLM, InputError, Reply, SamplingParams, ToolCall
from vdcores.formats import format_of
from vdcores.generation_config import GenerationConfig

USER = [{"role": "user", "content": "Tell me a joke about the weather"}]
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
NO_TOOLS = "{% for m in messages %}{{ m.content }}{% endfor %}"
A, B, C, START, END = map(make_tokenizer().token_to_id, ["a", "b", "c", "<|start|>", "<|end|>"])


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, device="cpu", max_model_len=256)


@pytest.fixture
def edited(tiny_model, tmp_path):
    """Loads the model with changes to its JSON files, by their stems."""

    def load(options=None, **files):
        folder = shutil.copytree(tiny_model, tmp_path / "model", dirs_exist_ok=True)
        for stem, changes in files.items():
            edit_json(folder / f"{stem}.json", **changes)
        return LLM(folder, device="cpu", max_model_len=256, **options or {})

    return load


def scripted(llm, text, prompt=USER, chat=None, **options):
    """The output when the model writes `text`, which is checked against its deltas."""
    model, deltas = llm._model, []
    job = model.start(llm._prepare_either(prompt, SamplingParams(**options), None, chat or {}), deltas.append)
    (request_id,), tokens = job.choices, model.encode(text, False)
    for i, token in enumerate(tokens, 1):
        fields = {"request_id": request_id, "logprob": 0, "top_logprobs": []}
        fields |= {"cached_tokens": 0, "drafted_tokens": 0, "accepted_tokens": 0}
        reason = "length" if i == len(tokens) else None
        model.deliver([SimpleNamespace(token=token, finish_reason=reason, **fields)])
    (output,) = job.result.outputs
    assert "".join(delta.text for delta in deltas) == output.text
    return output


def says(llm, *favourites, prompt="the", **options):
    """The output when the model likes these tokens best, in order."""
    bias = {token: 100 - 25 * i for i, token in enumerate(favourites)}
    run = llm.generate if isinstance(prompt, str) else llm.chat
    return run(prompt, SamplingParams(logit_bias=bias, **options))[0].outputs[0]


@pytest.mark.parametrize("prompt", ["the", USER])
@pytest.mark.parametrize(
    ("text", "options", "kept", "stop"),
    [
        ("a<|start|>b", {"stop": "<|start|>"}, "a", "<|start|>"),
        ("a\n<|start|>b\n<|start|>user c", {"stop": "\n<|start|>user"}, "a\nb", "\n<|start|>user"),
        ("a<|start|>b", {"stop": "start"}, "ab", None),
        ("xa<|start|>b!", {"stop": "ab"}, "x", "ab"),
        ("a<|start|>b", {"skip_special_tokens": False}, "a<|start|>b", None),
        ("a<|start|>b", {"skip_special_tokens": False, "stop": "<|start|>"}, "a", "<|start|>"),
        ("a, b. c", {"stop": [".", "!"], "include_stop_str_in_output": True}, "a, b.", "."),
        ("a.b.c.d", {"stop": ".", "min_tokens": 4}, "a.b.c", "."),
        ("\n\nb", {"stop": "\n"}, "", "\n"),
        ("a S", {"stop": "STOP"}, "a S", None),
    ],
)
def test_stop_strings(prompt, text, options, kept, stop, llm):
    output = scripted(llm, text, prompt, **options)
    assert (output.text, output.reply.content, output.stop_reason) == (kept, kept, stop)
    assert output.finish_reason == ("stop" if stop else "length")


def test_in_a_chat_stop_strings_apply_to_the_answer(llm):
    text = "<think>Plan Next:</think>\n\nDone Next: more"
    output = scripted(llm, text, stop=["Next:", "\n", "think"])
    assert (output.reply, output.text) == (Reply("Done ", "Plan Next:"), text.removesuffix("Next: more"))
    assert scripted(llm, text, stop="</think>").reply == Reply("", "Plan Next:")
    assert scripted(llm, text, "the", stop="Next:").text == "<think>Plan "
    reply = scripted(llm, CALL, chat={"tools": TOOLS}, stop=["\n", "}"]).reply
    assert reply == Reply(tool_calls=[ToolCall("weather", "{}")])


@pytest.mark.parametrize(
    ("start", "reply"), [("It is", Reply(" <think>a</think> b")), ("<think>So", Reply("b", " <think>a"))]
)
def test_a_continued_message_goes_on_where_it_was(start, reply, llm):
    messages = [*USER, {"role": "assistant", "content": start}]
    chat = {"continue_final_message": True}
    assert scripted(llm, " <think>a</think> b", messages, chat).reply == reply


def test_a_required_call_takes_the_stop_strings_that_cannot_cut_it(llm):
    chat = {"tools": TOOLS, "tool_choice": "required"}
    assert scripted(llm, CALL, chat=chat, stop=["\n", "}"]).reply.tool_calls == [ToolCall("weather", "{}")]
    with pytest.raises(InputError, match="cut short"):
        scripted(llm, CALL, chat=chat, stop="</tool_call>")


def test_a_tool_that_the_prompt_does_not_show_is_called_only_by_force(llm):
    chat = {"tools": TOOLS, "chat_template": NO_TOOLS}
    assert scripted(llm, CALL, chat=chat).reply == Reply(CALL)
    assert scripted(llm, CALL, chat=chat | {"tool_choice": "required"}).reply.tool_calls
    bias = {make_tokenizer().token_to_id("<tool_call>"): 100, make_tokenizer().token_to_id("<think>"): -100}
    params = SamplingParams(json_schema={"const": "ha"}, logit_bias=bias)
    assert llm.chat(USER, params, **chat)[0].outputs[0].reply == Reply('"ha"')
    assert llm.chat(USER, params, tools=TOOLS, parallel_tool_calls=False)[0].outputs[0].reply.tool_calls


@pytest.mark.parametrize(
    "sign", ["<parameter=", "<|tool_call>", "<|channel|>", "[TOOL_CALLS][ARGS]", "[TOOL_CALLS]"]
)
def test_a_format_whose_tags_are_special_tokens(sign, edited):
    form, template = format_of(sign), f"{{{{ tools | tojson }}}}{sign}{NO_TOOLS}"
    llm = edited(
        tokenizer_config={"chat_template": template, "extra_special_tokens": [*form.tags, *form.ends]}
    )
    added = llm._model.tokenizer.added
    thinking = added.get(form.think_open.removesuffix("thought"), START)
    params = SamplingParams(logit_bias={thinking: -100, added[form.tags[-1]]: 50})
    parameters = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    (result,) = llm.chat(USER, params, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert result.outputs[0].reply.tool_calls == [ToolCall("weather", '{"city": "Oslo"}')]
    assert (result.outputs[0].reply.content, result.outputs[0].finish_reason) == ("", "stop")
    for end in form.ends:
        assert says(llm, added[end], prompt=USER, max_tokens=3).token_ids == [added[end]]


def test_a_reply_ends_at_the_tokenizers_end_token(edited):
    llm = edited(config={"eos_token_id": 0}, generation_config={"eos_token_id": 0})
    assert says(llm, END, max_tokens=3).token_ids == [END]
    assert says(llm, END, max_tokens=3, ignore_eos=True).token_ids == [END] * 3


def test_a_chat_ends_where_its_template_ends_a_turn(edited):
    base = {"eos_token_id": 0}
    llm = edited(config=base, generation_config=base, tokenizer_config={"eos_token": "<|bos|>"})
    assert says(llm, END, prompt=USER, max_tokens=3).token_ids == [END]
    assert says(llm, END, max_tokens=3).token_ids == [END] * 3


def test_a_stop_token_is_named_and_may_be_shown(llm):
    assert (says(llm, A, stop_token_ids=[A]).text, says(llm, END).stop_reason) == ("", None)
    output = says(llm, A, stop_token_ids=[A], include_stop_str_in_output=True)
    assert (output.text, output.stop_reason) == ("a", A)


@pytest.mark.parametrize(
    "neutral",
    [
        {"top_p": 1.0, "top_k": 0, "min_p": 0.0},
        {"top_k": -1, "n": 1, "repetition_penalty": 1, "presence_penalty": 0, "min_tokens": 0},
        {"stop": [], "stop_token_ids": [], "logit_bias": {}, "bad_words": [], "structured_outputs": {}},
        {"top_p": 0},
    ],
)
def test_a_neutral_option_changes_nothing(neutral, llm):
    plain, other = (llm.generate("the", SamplingParams(max_tokens=12, **given))[0] for given in ({}, neutral))
    assert other.outputs[0].token_ids == plain.outputs[0].token_ids


@pytest.mark.parametrize(
    ("config", "asked", "temperature", "top_k"),
    [
        ({}, {}, 0, None),
        ({}, {"top_k": 5}, 1, 5),
        ({}, {"seed": 0}, 1, None),
        ({}, {"n": 2}, 1, None),
        ({"temperature": 1.5}, {}, 0, None),
        ({"do_sample": True, "top_k": None}, {}, 1, None),
        ({"do_sample": False, "temperature": 0.6, "typical_p": 0.5}, {}, 0, None),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {}, 0.6, 20),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {"temperature": 0}, 0, 20),
    ],
)
@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_sampling_defaults(name, config, asked, temperature, top_k, tmp_path):
    (tmp_path / name).write_text(json.dumps(config))
    params = GenerationConfig.read(tmp_path).with_defaults(SamplingParams(**asked))
    assert (params.temperature, params.top_k) == (temperature, top_k)


@pytest.mark.parametrize(
    ("config", "favourites", "text"),
    [
        ({"max_new_tokens": 3}, [A], "aaa"),
        ({"max_length": 4}, [A], "aa"),
        ({"max_length": 2, "min_new_tokens": 3}, [END, A], "aaa"),
        ({"max_length": 20, "num_beams": 1, "stop_strings": "a" * 30}, [A], ""),
        ({"suppress_tokens": [A, 10**6], "max_new_tokens": 3}, [A, B], "bbb"),
        ({"begin_suppress_tokens": [A], "max_new_tokens": 3}, [A, B], "baa"),
        ({"bad_words_ids": [[A, A]], "max_new_tokens": 3}, [A, B], "aba"),
        ({"bad_words_ids": [[END]]}, [END, A], ""),
        ({"min_new_tokens": 2}, [END, A], "aa"),
        ({"min_length": 5}, [END, A], "aaa"),
    ],
)
def test_generation_config_is_applied(config, favourites, text, edited):
    output = says(edited(generation_config=config), *favourites)
    assert output.text == text
    assert "stop_strings" not in config or len(output.token_ids) == 30


@pytest.mark.parametrize(
    "config",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"forced_eos_token_id": 0},
        {"sequence_bias": [[[5], -1.0]]},
        {"typical_p": 0.5, "do_sample": True},
        {"suppress_tokens": "all"},
    ],
)
def test_a_setting_that_we_lack_is_refused_until_it_is_overridden(config, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=f"generation_config.json: {(name := next(iter(config)))} "):
        GenerationConfig.read(tmp_path)
    assert GenerationConfig.read(tmp_path, {name: None}).suppress_tokens == ()


def test_control_tokens_stay_out_of_a_chat_if_the_checkpoint_says_so(edited):
    llm = edited(tokenizer_config={"sanitize_control_tokens": True})
    assert says(llm, A, prompt=USER, max_tokens=1).text == "a"
    with pytest.raises(InputError, match="sanitize_control_tokens"):
        llm.chat([{"role": "user", "content": "<|end|>"}])


def test_vllms_limits_on_tokens(llm):
    assert says(llm, END, A, min_tokens=2).token_ids == [A, A, END]
    assert says(llm, A, B, C, bad_words=["b", "aa"], max_tokens=4).text == "acac"
    assert says(llm, A, B, allowed_token_ids=[B, C], max_tokens=2).text == "bb"
    for prompt, count, kept in [("abc" * 9000, 2, [B, C]), ([A] * 300 + [B], -1, [A] * 249 + [B])]:
        params = SamplingParams(truncate_prompt_tokens=count, max_tokens=6)
        assert llm.generate(prompt, params)[0].prompt_token_ids == kept
