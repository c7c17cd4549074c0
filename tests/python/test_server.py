"""A real server process, through the official client and through plain HTTP."""

import json
import re
from unittest.mock import ANY

import pytest
import torch

from checkpoints import BARE_TEMPLATE, make_tokenizer, random_tokens, reference_logits
from servers import completion, events, run_mixed_load, serve, wait_until

openai = pytest.importorskip("openai")
jsonschema = pytest.importorskip("jsonschema")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

USER = [{"role": "user", "content": "What is the capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 8},
        "days": {"type": "array", "items": {"enum": [1, 2, "all"]}, "maxItems": 3},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
JSON_SCHEMA = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, "--max-body-bytes", "1000000") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def real_server(real_model):
    with serve(real_model) as server:
        yield server


def chat_both_ways(client, **options):
    """The plain reply, once the streamed deltas have been seen to add up to it."""
    options = {"model": "base", "messages": USER} | options
    # Warms the prefix cache, so that both replies come from steps of the same shapes and round alike.
    client.chat.completions.create(**options | {"max_completion_tokens": 1})
    plain = client.chat.completions.create(**options).choices[0]
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**options, stream=True)]
    deltas = [choice.delta for choice in choices]
    assert deltas[0].role == "assistant"
    for key in ("content", "reasoning_content", "reasoning"):
        streamed = "".join(getattr(delta, key, None) or "" for delta in deltas)
        whole = getattr(plain.message, key, None) or ""
        is_cut_call = key == "content" and plain.finish_reason == "length" and "tools" in options
        assert whole.startswith(streamed) if is_cut_call else streamed == whole
    calls = []
    for piece in (piece for delta in deltas for piece in delta.tool_calls or []):
        if piece.id:
            calls.append({"name": piece.function.name, "arguments": ""})
        assert piece.index == len(calls) - 1
        calls[-1]["arguments"] += piece.function.arguments
    whole = [call.function.to_dict() for call in plain.message.tool_calls or []]
    assert calls[: len(whole)] == whole
    assert len(calls) <= len(whole) + (plain.finish_reason == "length")
    assert choices[-1].finish_reason == plain.finish_reason
    return plain


def test_the_real_model_plain_and_streamed(real_server):
    with real_server.client() as client:
        reply = chat_both_ways(client, temperature=0, max_completion_tokens=30, stop=None)
        assert ("Paris" in reply.message.content, reply.finish_reason) == (True, "stop")
        cut = chat_both_ways(client, temperature=0, max_tokens=30, stop=["ance is"])
        assert cut.message.content == reply.message.content.split("ance is")[0]
        assert cut.message.content != reply.message.content


def test_the_real_model_calls_a_tool(real_server):
    with real_server.client() as client:
        named = {"type": "function", "function": {"name": "now"}}
        reply = chat_both_ways(client, tools=TOOLS, tool_choice=named, max_tokens=60)
    assert [call.function.name for call in reply.message.tool_calls] == ["now"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_is_cancelled(stream, real_server):
    cancelled = 'vdcores_replies_total{finish_reason="cancelled"}'
    before = real_server.metric(cancelled)
    with real_server.connect() as connection:
        connection.request("POST", "/v1/completions", json.dumps(completion(4000, stream=stream)))
        wait_until(lambda: real_server.metric("vdcores_kv_pages_used"))
    wait_until(lambda: real_server.metric(cancelled) == before + 1)
    wait_until(real_server.is_idle)


def test_choices_logprobs_and_usage(client):
    options = {"model": "base", "max_tokens": 5, "n": 2, "seed": 1, "extra_body": {"ignore_eos": True}}
    reply = client.completions.create(prompt=[[5, 6], [7]], logprobs=3, **options)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in reply.choices}) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 20)
    assert all(len(top) in (3, 4) for top in reply.choices[0].logprobs.top_logprobs)

    reply = client.chat.completions.create(messages=USER, logprobs=True, top_logprobs=2, **options)
    for scored in reply.choices[1].logprobs.content:
        first, second = scored.top_logprobs
        assert 0 >= first.logprob >= max(second.logprob, scored.logprob)


def test_a_prompt_is_scored_as_transformers_scores_it(tiny_model, server):
    tokens = random_tokens(150, seed=21)
    exact, rounded = (
        torch.tensor(reference_logits(tiny_model, [tokens], dtype)[0][:-1]).log_softmax(1)[
            range(149), tokens[1:]
        ]
        for dtype in (torch.float32, torch.bfloat16)
    )
    body = {"prompt": tokens, "echo": True, "logprobs": 2, "max_tokens": 0, "prompt_logprobs": 0}
    for _ in ("cold", "cached"):
        (choice,) = server.call("/v1/completions", body)[1]["choices"]
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert (torch.tensor(scores) - exact).abs().max() <= 2 * (rounded - exact).abs().max()
        assert (first, choice["prompt_logprobs"][0], choice["finish_reason"]) == (None, None, "length")
        for token, score, entry in zip(tokens[1:], scores, choice["prompt_logprobs"][1:], strict=True):
            assert entry == {str(token): {"logprob": score, "rank": ANY, "decoded_token": ANY}}


def test_echo_whole_and_streamed(server):
    body = {"prompt": ["the city", "a"], "echo": True, "logprobs": 1, "max_tokens": 2, "n": 2, "seed": 0}
    body["allowed_token_ids"] = [make_tokenizer().token_to_id("z")]
    with server.open("/v1/completions", body | {"stream": True}) as response:
        parts = [event["choices"][0] for event in events(response)]
    for choice in server.call("/v1/completions", body)[1]["choices"]:
        text, logprobs = choice["text"], choice["logprobs"]
        assert text == body["prompt"][choice["index"] // 2] + "zz"
        _, *placed = zip(logprobs["tokens"], logprobs["text_offset"], strict=True)  # after the BOS token
        assert all(text.startswith(token, at) for token, at in placed)
        own = [part for part in parts if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == text
        assert [token for part in own for token in part["logprobs"]["tokens"]] == logprobs["tokens"]
    chat = server.call(CHAT, {"messages": USER, "max_tokens": 1, "prompt_logprobs": 3})[1]
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    assert {1, 2, 3} <= {entry["rank"] for entry in chat["prompt_logprobs"][1].values()}


def test_bias_and_penalties_reach_the_engine(client):
    bias = {str(make_tokenizer().token_to_id("z")): 100}
    options = {"model": "base", "prompt": "the", "temperature": 0, "logit_bias": bias}
    assert client.completions.create(**options).choices[0].text == "z" * 16
    penalised = client.completions.create(**options, max_tokens=80, frequency_penalty=2)
    assert penalised.choices[0].text.count("z") < 70


def test_a_warm_prompt_reports_cached_tokens(client):
    options = {"model": "base", "prompt": list(range(3, 300)), "max_tokens": 1}
    assert client.completions.create(**options).usage.prompt_tokens_details.cached_tokens == 0
    stream = client.completions.create(**options, stream=True, stream_options={"include_usage": True})
    *tokens, last = stream
    assert (tokens[0].usage, last.choices) == (None, [])
    assert last.usage.prompt_tokens_details.cached_tokens >= 256


@pytest.mark.parametrize("think", [False, True])
def test_constrained_replies_validate_on_random_weights(think, client):
    bias = {str(make_tokenizer().token_to_id("</think>")): 5}
    options = {"response_format": JSON_SCHEMA, "logit_bias": bias, "max_tokens": 400}
    options["extra_body"] = {"chat_template_kwargs": {"think": think}}
    replies = [chat_both_ways(client, seed=seed, **options) for seed in range(6)]
    stopped = [reply.message for reply in replies if reply.finish_reason == "stop"]
    assert len(stopped) >= 4
    assert not think or any(hasattr(message, "reasoning_content") for message in stopped)
    for message in stopped:
        jsonschema.validate(json.loads(message.content), SCHEMA)


def check_required_calls(client):
    bias = {str(make_tokenizer().token_to_id("<think>")): -100}
    options = {"tools": TOOLS, "tool_choice": "required", "logit_bias": bias, "max_tokens": 400}
    replies = [chat_both_ways(client, seed=seed, **options) for seed in range(6)]
    assert "tool_calls" in {reply.finish_reason for reply in replies}
    for reply in replies:
        for call in reply.message.tool_calls:
            schema = SCHEMA if call.function.name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(call.function.arguments), schema)
    return replies[0].message


def test_required_calls_and_their_results(client):
    message = check_required_calls(client)
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}
    chat_both_ways(client, messages=[*USER, message, result], max_tokens=3, seed=0)


def test_required_calls_in_llamas_format(tiny_model, tmp_path):
    (tmp_path / "template").write_text(BARE_TEMPLATE)
    with serve(tiny_model, "--chat-template", tmp_path / "template") as server:
        check_required_calls(server.client())


def test_a_broken_template_is_told_at_the_start(tiny_model, tmp_path, capsys):
    (tmp_path / "template").write_text("{% if %}")
    with serve(tiny_model, "--chat-template", tmp_path / "template") as server:
        assert server.call(CHAT, {"messages": USER})[0] == 400
        assert server.call("/v1/completions", completion(1, stream=False))[0] == 200
    assert "Chat requests may fail: the chat template (template): line 1" in capsys.readouterr().out


def test_tokenize_and_detokenize(server):
    body = {"prompt": "Zürich 世界", "add_special_tokens": False}
    tokens = server.call("/tokenize", body)[1]["tokens"]
    assert server.call("/detokenize", {"tokens": tokens}) == (200, {"prompt": body["prompt"]})
    usage = server.call(CHAT, {"messages": USER, "max_tokens": 1})[1]["usage"]
    assert server.call("/tokenize", {"messages": USER})[1]["count"] == usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, "{", 400, "JSON"),
        (CHAT, "[" * 100_000, 400, "JSON"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "Unicode"),
        (CHAT, {"messages": [{"role": "user", "content": "a b" * 300_000}]}, 400, "too long"),
        (CHAT, {"model": "other"}, 404, "other"),
        (CHAT, {"model": "\ud800"}, 400, "model must be valid Unicode"),
        (CHAT, {"max_tokens": 5000}, 400, "max_model_len"),
        (CHAT, {"temperature": "hot"}, 400, "temperature"),
        (CHAT, {"stream": "yes"}, 400, "stream"),
        (CHAT, {"n": 1000}, 400, "n must"),
        (CHAT, {"logit_bias": {"x": 1}}, 400, "logit_bias"),
        (CHAT, {"stop_token_ids": [1] * 100_000}, 400, "stop_token_ids has 100000 entries"),
        (CHAT, {"tools": TOOLS * 257}, 400, "tools has 514 entries"),
        (CHAT, {"response_format": JSON_SCHEMA, "stop": ","}, 400, "stop and"),
        (CHAT, {"tools": TOOLS, "tool_choice": "required", "stop_token_ids": [5]}, 400, "stop and"),
        ("/tokenize", {"messages": USER, "echo": True}, 400, "echo"),
        ("/v1/completions", {"prompt": [2**70]}, 400, "out of range"),
        (CHAT, {"reasoning_effort": "huge"}, 400, "reasoning_effort"),
        (CHAT, {"tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, {"tools": [{"type": "web_search"}]}, 400, "tools[0]"),
        (CHAT, {"response_format": {"type": "xml"}}, 400, "response_format"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, 400, "chat_template_kwargs"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("/v1/completions", {"prompt": ""}, 400, "empty"),
        ("/v1/completions", {"prompt": [1.5]}, 400, "token id"),
        (CHAT, {"logprobs": 2, "top_logprobs": 0}, 400, "top_logprobs needs"),
        (CHAT, {"logprobs": "yes"}, 400, "logprobs must be true, false or an integer"),
        (CHAT, {"tool_choice": 5}, 400, "tool_choice must be a string or an object"),
        (CHAT, {"stream_options": {"include_usage": 1}}, 400, "stream_options.include_usage must"),
        (CHAT, {"response_format": {"type": "json_schema"}}, 400, "response_format.json_schema is missing"),
        (CHAT, {"messages": [{}] * 20_001}, 400, "messages has 20001 entries"),
        (CHAT, {"metadata": [[]] * 140_000}, 413, "brackets"),
        ("/v1/completions", {"prompt": [1] * 200_000}, 413, "commas"),
        (CHAT, {"verbosity": "low"}, 400, "verbosity is not supported"),
        (CHAT, {"user": 5}, 400, "user must be a string"),
        (CHAT, {"structured_outputs": {"regex": "("}}, 400, "structured_outputs cannot be enforced"),
        (CHAT, {"structured_outputs": {"grammar": "what"}}, 400, "structured_outputs.grammar"),
        (CHAT, {"structured_outputs": {"regex": "a" * 300_000}}, 400, "limit"),
        ("/v1/completions", {}, 400, "prompt is missing"),
        (CHAT, {"top_logprobs": 2}, 400, "top_logprobs needs"),
        ("/tokenize", {"messages": USER, "prompt": "a"}, 400, "not both"),
        ("/tokenize", {"model": "other", "prompt": "a"}, 404, "other"),
        ("/detokenize", {"model": "other", "tokens": [1]}, 404, "other"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens"),
        ("/v1/load_lora_adapter", {}, 404, "Not Found"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_refused_by_name(path, body, status, cause, server):
    body = {"messages": USER} | body if path == CHAT and isinstance(body, dict) else body
    got, reply = server.call(path, body)
    assert got == status
    assert cause in reply["error"]["message"]


@pytest.mark.parametrize(
    ("body", "param", "code"),
    [
        ({"temperature": "hot"}, "temperature", "invalid_value"),
        ({"temperature": -1}, "temperature", "invalid_value"),
        ({"audio": {}}, "audio", "unsupported_parameter"),
        ({"messages": [{"role": "king"}]}, "messages[0]", "invalid_value"),
        ({"model": "other"}, "model", "model_not_found"),
        ({"messages": [{"role": "user", "content": "a b" * 1000}]}, ANY, "context_length_exceeded"),
    ],
)
def test_an_error_has_its_param_and_code(body, param, code, server):
    error = server.call(CHAT, {"messages": USER} | body)[1]["error"]
    assert (error["param"], error["code"]) == (param, code)


def test_options_at_their_neutral_values_change_nothing(server):
    body = {"messages": USER, "max_tokens": 8}
    neutral = {"top_p": 1, "n": 1, "best_of": 1, "echo": False, "min_tokens": 0, "stop": [], "tools": []}
    neutral |= {"verbosity": "medium", "logit_bias": {}, "seed": None, "store": True, "metadata": {"a": "b"}}
    neutral |= {"response_format": {"type": "text"}, "logprobs": False, "top_logprobs": 0, "top_k": -1}
    neutral |= {"functions": [], "function_call": "none", "documents": [], "early_stopping": False}
    replies = [server.call(CHAT, body | options)[1]["choices"] for options in ({}, neutral, {"top_p": 0})]
    assert replies[0] == replies[1] == replies[2]


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": ["yes", "n/o", 'é"']}, 'yes|n/o|é"'),
        ({"regex": r"^\d{2}/[a-c]{3}$"}, r"\d{2}/[a-c]{3}"),
        ({"grammar": 'root ::= "SELECT " col\ncol ::= "a" | "b"'}, "SELECT [ab]"),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
        ({"json": {"type": "boolean"}}, "true|false"),
    ],
)
def test_structured_outputs(constraint, pattern, server):
    body = {"prompt": "a", "n": 4, "seed": 0, "max_tokens": 100, "structured_outputs": constraint}
    for choice in server.call("/v1/completions", body)[1]["choices"]:
        assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def test_a_large_body_is_refused(server):
    assert server.call(CHAT, "", {"content-length": "1000001"})[0] == 413
    assert server.call(CHAT, iter([b" " * 1_000_001]))[0] == 413


def test_prefix_caching_can_be_turned_off(tiny_model):
    with serve(tiny_model, "--no-enable-prefix-caching") as server:
        for _ in range(2):
            reply = server.call("/v1/completions", completion(1, prompt=list(range(3, 300)), stream=False))[1]
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_two_hundred_mixed_clients(server):
    run_mixed_load(server, range(600))
    assert server.metric("vdcores_time_to_first_token_seconds_count") > 300
