"""The real engine through the real clients. Their own types judge the replies."""

import asyncio
import json

import pydantic
import pytest

from forecaster import write_forecaster
from servers import serve

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")

QUESTION, ANSWER, RESULT = "How is the weather?", "It is sunny", "22 degrees"
USER = [{"role": "user", "content": QUESTION}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OSLO = {"city": "Oslo"}
FUNCTION = {"type": "function", "name": "weather", "parameters": CITY}
TOOL = {"name": "weather", "input_schema": CITY}


class Place(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Started by a line written for vLLM."""
    flags = "--api-key secret --max-model-len 4k --dtype bfloat16 --tensor-parallel-size 1"
    flags += " --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3"
    flags += " --served-model-name base alias --disable-log-requests"
    model = write_forecaster(tmp_path_factory.mktemp("forecaster"))
    with serve(model, *flags.split(), positional=True) as server:
        yield server


def options_for(url):
    return {"base_url": url, "api_key": "secret", "max_retries": 0, "_strict_response_validation": True}


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(**options_for(server.url)) as client:
        yield client


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(**options_for(server.url.removesuffix("/v1"))) as client:
        yield client


def prompt_length(server, **body):
    return server.call("/tokenize", body, {"x-api-key": "secret"})[1]["count"]


def test_chat_through_a_call_and_its_result(client):
    options = {
        "model": "alias",
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
    }
    reply = client.chat.completions.create(messages=USER, **options)
    (call,) = (message := reply.choices[0].message).tool_calls
    assert (json.loads(call.function.arguments), reply.choices[0].finish_reason) == (OSLO, "tool_calls")
    assert "refusal" in message.model_fields_set

    chunks = client.chat.completions.create(messages=USER, stream=True, **options)
    pieces = [c.function.arguments for chunk in chunks for c in chunk.choices[0].delta.tool_calls or []]
    assert "".join(pieces) == call.function.arguments and len(list(filter(None, pieces))) > 2

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    reply = client.chat.completions.create(messages=[*USER, message, result], **options)
    assert reply.choices[0].message.content == ANSWER


def test_chat_with_effort_allowed_tools_and_a_started_reply(client):
    def ask(messages=USER, **options):
        return client.chat.completions.create(model="base", messages=messages, **options).choices[0].message

    assert ask(reasoning_effort="high").reasoning == "Hm"
    assert not hasattr(ask(reasoning_effort="none"), "reasoning")
    tools = [{"type": "function", "function": {"name": name}} for name in ("a", "b")]
    for tool in tools:
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool]}}
        assert ask(tools=tools, tool_choice=choice).tool_calls[0].function.name == tool["function"]["name"]
    started = [*USER, {"role": "assistant", "content": "It is"}]
    assert ask(started, extra_body={"continue_final_message": True}).content == " sunny"


def test_vllms_keys_reach_the_engine(client):
    def ask(**extra):
        return client.chat.completions.create(model="base", messages=USER, max_tokens=9, extra_body=extra)

    def text(**extra):
        return ask(**extra).choices[0].message.content

    assert text(priority=-3, min_tokens=0, bad_words=[]) == ANSWER
    assert ask(min_tokens=6).usage.completion_tokens > 6
    assert "It is" not in text(bad_words=["It is"])
    assert text(stop="sun", include_stop_str_in_output=True) == "It is sun"
    assert text(skip_special_tokens=False, include_stop_str_in_output=True) == ANSWER + "<|end|>"
    assert ask(truncate_prompt_tokens=2).usage.prompt_tokens == 2


def respond_both_ways(client, **options):
    """The whole response, once the stream has been seen to give the same."""

    def without_ids(response):
        return [{k: v for k, v in item.to_dict().items() if "id" not in k} for item in response.output]

    whole = client.responses.create(model="base", **options)
    events = list(client.responses.create(model="base", stream=True, **options))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    assert without_ids(events[-1].response) == without_ids(whole)
    for index, item in enumerate(whole.output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[-1].type) == ("response.output_item.added", "response.output_item.done")
        text = (
            item.content[0].text
            if hasattr(item, "content")
            else getattr(item, "input", None) or item.arguments
        )
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
    return whole


def test_responses_through_a_call_and_its_result(client, server):
    first = respond_both_ways(client, input=QUESTION, tools=[FUNCTION], instructions="Be brief")
    (call,) = first.output
    assert (call.name, json.loads(call.arguments)) == ("weather", OSLO)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    resent = respond_both_ways(client, input=[*USER, call, result], tools=[FUNCTION], store=False)
    continued = respond_both_ways(client, input=[result], tools=[FUNCTION], previous_response_id=first.id)
    assert resent.output_text == continued.output_text == ANSWER
    assert resent.usage.input_tokens == continued.usage.input_tokens  # and instructions do not carry over
    assert client.responses.retrieve(first.id) == first
    with pytest.raises(openai.NotFoundError) as refusal:
        client.responses.create(model="base", input="a", previous_response_id=resent.id)
    assert refusal.value.code == "previous_response_not_found"
    counted = client.responses.input_tokens.count(model="base", input=QUESTION)
    assert counted.input_tokens == prompt_length(server, messages=USER)


def test_responses_with_thinking_a_schema_logprobs_and_a_limit(client):
    thought = respond_both_ways(client, input=QUESTION, reasoning={"effort": "low"}, top_logprobs=2)
    assert (thought.output[0].content[0].text, thought.output_text) == ("Hm", ANSWER)
    assert 0 < thought.usage.output_tokens_details.reasoning_tokens <= 3
    scored = thought.output[1].content[0].logprobs
    assert [(entry.token, len(entry.top_logprobs)) for entry in scored][-2:] == [("It is", 2), (" sunny", 2)]
    assert client.responses.parse(model="base", input=QUESTION, text_format=Place).output_parsed == Place(
        **OSLO
    )
    cut = respond_both_ways(client, input=QUESTION, max_output_tokens=1)
    assert (cut.output_text, cut.incomplete_details.reason) == ("It is", "max_output_tokens")


def test_responses_with_tools_that_are_not_functions(client, server):
    """With the other keys that Codex sends."""
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": ".*"},
    }
    options = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "session"}
    options |= {"parallel_tool_calls": False, "extra_body": {"client_metadata": {"a": "b"}}}
    hosted = respond_both_ways(client, input=QUESTION, tools=[{"type": "web_search"}], **options)
    assert (hosted.output_text, hosted.usage.input_tokens) == (ANSWER, prompt_length(server, messages=USER))

    (call,) = respond_both_ways(client, input=QUESTION, tools=[patch], **options).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "Oslo")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": RESULT}
    assert respond_both_ways(client, input=[*USER, call, result], tools=[patch]).output_text == ANSWER

    patch["format"] = {"type": "grammar", "syntax": "lark", "definition": 'start: "In\\n" ("Oslo" | "Rome")'}
    assert respond_both_ways(client, input=QUESTION, tools=[patch]).output[0].input == "In\nOslo"

    group = {"type": "namespace", "name": "sky", "description": "", "tools": [FUNCTION]}
    plain = respond_both_ways(client, input=QUESTION, tools=[group])
    assert (plain.output[0].namespace, plain.output[0].name) == ("sky", "weather")
    described = respond_both_ways(client, input=QUESTION, tools=[group | {"description": "Forecasts"}])
    assert described.usage.input_tokens > plain.usage.input_tokens


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"extra_body": {"n": 2}}, "n"),
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input[0].call_id"),
    ],
)
def test_responses_refuses_by_name(options, param, client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(**{"model": "base", "input": "a"} | options)
    assert refusal.value.param == param


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk_at_its_defaults(streamed, server, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or it reports to OpenAI
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        """Tells the weather."""
        asked.append(city)
        return RESULT

    async def run():
        async with openai.AsyncOpenAI(**options_for(server.url)) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            agent = agents.Agent("forecaster", instructions="Be brief", model="base", tools=[weather])
            if not streamed:
                return await agents.Runner.run(agent, QUESTION, run_config=config)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    assert (asyncio.run(run()).final_output, asked) == (ANSWER, ["Oslo"])


def message_both_ways(claude, **options):
    def without_ids(message):
        keys = ("type", "text", "thinking", "signature", "name", "input")
        return [[getattr(block, key, None) for key in keys] for block in message.content]

    options = {"model": "base", "max_tokens": 100, "messages": USER, "timeout": 120} | options
    whole = claude.messages.create(**options)
    with claude.messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    assert without_ids(streamed) == without_ids(whole)
    assert (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def test_messages_through_a_call_and_its_result(claude):
    options = {"tools": [TOOL], "system": "Be brief"}
    first = message_both_ways(claude, **options)
    (call,) = first.content
    assert (call.name, call.input, first.stop_reason) == ("weather", OSLO, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": RESULT}]}
    options["messages"] = [
        *USER,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    second = message_both_ways(claude, **options)
    assert (second.content[0].text, second.stop_reason) == (ANSWER, "end_turn")
    counted = claude.messages.count_tokens(model="base", **options).input_tokens
    assert counted == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_messages_with_thinking_stops_a_schema_and_a_started_reply(claude):
    thinking, text = message_both_ways(claude, thinking={"type": "adaptive"}).content
    assert (thinking.thinking, text.text) == ("Hm", ANSWER)
    stopped = message_both_ways(claude, stop_sequences=["sun"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "It is ",
        "stop_sequence",
        "sun",
    )
    assert message_both_ways(claude, max_tokens=1).stop_reason == "max_tokens"
    parsed = claude.messages.parse(model="base", max_tokens=50, messages=USER, output_format=Place)
    assert parsed.parsed_output == Place(**OSLO)
    started = [*USER, {"role": "assistant", "content": "It is"}]
    assert message_both_ways(claude, messages=started).content[0].text == " sunny"


def test_thinking_ends_at_its_budget_in_each_api(claude, client):
    always = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    for options in ({"type": "enabled", "budget_tokens": 0}, {"type": "disabled"}):
        (block,) = message_both_ways(claude, thinking=options, **always).content
        assert block.text == ANSWER
    enough = message_both_ways(claude, thinking={"type": "enabled", "budget_tokens": 1})
    assert enough.content[0].thinking == "Hm"
    (message,) = respond_both_ways(client, input=QUESTION, reasoning={"effort": "none"}, **always).output
    assert message.content[0].text == ANSWER
    budget = {"reasoning_effort": "low", "extra_body": {"thinking_token_budget": 0}}
    message = client.chat.completions.create(model="base", messages=USER, **budget).choices[0].message
    assert (message.content, hasattr(message, "reasoning")) == (ANSWER, False)


def test_messages_with_the_keys_that_claude_code_sends(claude, server):
    cached = {"cache_control": {"type": "ephemeral"}}
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1"},
        {"type": "text", "text": "Be", **cached},
    ]
    later = {"role": "system", "content": "The user is in a hurry"}
    reply = claude.beta.messages.create(
        model="base",
        max_tokens=32000,
        timeout=120,
        system=system,
        messages=[*USER, later],
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        thinking={"type": "enabled", "budget_tokens": 31999},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "someone"},
    )
    assert reply.content[-1].text == ANSWER
    shown = [{"role": "system", "content": "Be"}, *USER, later]
    assert reply.usage.input_tokens == prompt_length(server, messages=shown)


def test_a_deferred_tool_is_shown_once_a_search_has_found_it(claude):
    """Claude Code searches for most of its tools."""
    later = {"tools": [TOOL | {"defer_loading": True}]}
    assert message_both_ways(claude, **later).content[0].text == ANSWER
    search = {"type": "tool_use", "id": "1", "name": "search", "input": {}}
    found = {
        "type": "tool_result",
        "tool_use_id": "1",
        "content": [{"type": "tool_reference", "tool_name": "weather"}],
    }
    messages = [*USER, {"role": "assistant", "content": [search]}, {"role": "user", "content": [found]}]
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    forced = {"tool_choice": {"type": "tool", "name": "weather"}}
    for options in ({"messages": messages}, {"tools": [*later["tools"], hosted]}, forced):
        assert message_both_ways(claude, **later | options).content[0].name == "weather"


def test_a_system_message_may_set_the_effort_or_last_for_one_turn(claude):
    def length(*messages, **options):
        return claude.messages.count_tokens(model="base", messages=messages, **options).input_tokens

    low = {"output_config": {"effort": "low"}}
    assert length(*USER, {"role": "system", **low}) == length(*USER, **low) > length(*USER)
    hint = {"role": "system", "content": "Hurry"}
    brief, later = hint | {"clear_at": "next_user_message"}, [{"role": "assistant", "content": "So"}, *USER]
    assert length(*USER, brief) == length(*USER, hint)
    assert length(*USER, brief, *later) == length(*USER, *later) < length(*USER, hint, *later)


def test_an_image_is_refused_in_each_api(client, claude):
    def showing(kind):
        return [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": kind}]}]

    for kind, ask in {
        "image_url": lambda messages: client.chat.completions.create(model="base", messages=messages),
        "input_image": lambda messages: client.responses.create(model="base", input=messages),
        "image": lambda messages: claude.messages.create(model="base", max_tokens=1, messages=messages),
    }.items():
        with pytest.raises(
            (openai.BadRequestError, anthropic.BadRequestError), match="is not supported"
        ) as refusal:
            ask(showing(kind))
        assert "[0].content[1]" in str(refusal.value) and kind in str(refusal.value)


def test_messages_joins_turns_and_lets_the_context_end_a_reply(claude, server):
    joined = prompt_length(server, messages=[{"role": "user", "content": f"{QUESTION}\n{QUESTION}"}])
    assert claude.messages.count_tokens(model="base", messages=USER * 2).input_tokens == joined
    room = 4000 - prompt_length(server, messages=[{"role": "user", "content": ""}])
    nearly_full = [{"role": "user", "content": "x" * (room - 1)}]
    assert message_both_ways(claude, messages=nearly_full).stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):  # Claude Code then compacts
        message_both_ways(claude, messages=nearly_full * 2)


def test_anthropics_errors_and_models(claude):
    def refusal(kind, client=claude, **options):
        with pytest.raises(kind) as caught:
            client.messages.create(**{"model": "base", "max_tokens": 1, "messages": USER} | options)
        return anthropic.types.ErrorResponse.model_validate(caught.value.body).error

    assert refusal(anthropic.NotFoundError, model="other").type == "not_found_error"
    assert refusal(anthropic.AuthenticationError, claude.copy(api_key="a")).type == "authentication_error"
    assert "messages[0].content" in refusal(anthropic.BadRequestError, messages=[{"role": "user"}]).message
    assert "container" in refusal(anthropic.BadRequestError, container="a").message
    assert [model.id for model in claude.models.list()] == ["base", "alias"]


def test_an_effort_of_high_is_anthropics_default(claude):
    def length(**options):
        return claude.messages.count_tokens(model="base", messages=USER, **options).input_tokens

    assert length(output_config={"effort": "high"}) == length() < length(output_config={"effort": "low"})
