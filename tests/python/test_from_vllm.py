"""Programs as they are written for vLLM, but for their imports."""

import copy
import json
import re
from argparse import ArgumentParser
from enum import Enum

import numpy as np
import pytest
import torch
from pydantic import BaseModel, Field

from checkpoints import Reference, make_tokenizer, random_tokens
from comparisons import log_softmax
from vdcores import (
    LLM,
    EngineArgs,
    LLMEngine,
    LoRARequest,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)

PROMPTS = ["the weather in", "the city is", "Zürich"]


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(
        model=str(tiny_model),
        dtype=torch.bfloat16,
        tensor_parallel_size=1,
        trust_remote_code=True,
        enforce_eager=True,
        gpu_memory_utilization=0.5,
        max_model_len=512,
        enable_lora=True,
    )


def test_basic_generation(llm):
    outputs = llm.generate(PROMPTS, SamplingParams(temperature=0.8, top_p=0.95, max_tokens=8, logprobs=2))
    assert [output.prompt for output in outputs] == PROMPTS
    assert len({output.request_id for output in outputs}) == 3
    for output in outputs:
        completion = output.outputs[0]
        assert output.finished and completion.finished() and output.prompt_logprobs is None
        chosen = [step[token] for token, step in zip(completion.token_ids, completion.logprobs, strict=True)]
        assert sum(entry.logprob for entry in chosen) == pytest.approx(completion.cumulative_logprob)
        assert chosen[0].decoded_token == make_tokenizer().decode(completion.token_ids[:1], False)
        assert {entry.rank for entry in completion.logprobs[0].values()} >= {1, 2}
        # They are still the numbers that they have always been.
        numbers = [entry.logprob for entry in chosen]
        assert (
            json.loads(json.dumps(completion.logprobs)) == np.array(completion.logprobs).tolist() == numbers
        )
        assert copy.deepcopy(completion).logprobs[0].keys() == completion.logprobs[0].keys()


def test_prompts_as_dicts(llm):
    params, tokens = SamplingParams(temperature=0, max_tokens=1), random_tokens(64, 0)
    by_text, by_ids = llm.generate([{"prompt": "the"}, TokensPrompt(prompt_token_ids=tokens)], params)
    assert (by_text.prompt, by_ids.prompt, by_ids.prompt_token_ids) == ("the", None, tokens)
    again = [{"prompt_token_ids": tokens}, {"prompt_token_ids": tokens, "cache_salt": "mine"}]
    assert [bool(r.num_cached_tokens) for r in llm.generate(again, params, priority=[1, 0])] == [True, False]


def test_chat_from_a_command_line(tiny_model):
    parser = ArgumentParser()
    EngineArgs.add_cli_args(parser)
    parser.set_defaults(model=str(tiny_model))
    parser.add_argument("--max-tokens", type=int)
    args = vars(parser.parse_args(["--max-tokens", "5", "--max-model-len", "1K", "--seed", "3"]))
    max_tokens = args.pop("max_tokens")
    conversation = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]

    def run():
        llm = LLM(**args)
        params = llm.get_default_sampling_params()
        params.max_tokens, params.temperature, params.ignore_eos = max_tokens, 1.0, True
        return (
            llm,
            params,
            [o.outputs[0].token_ids for o in llm.chat([conversation] * 2, params, use_tqdm=False)],
        )

    (llm, params, first), (_, _, second) = run(), run()
    assert first == second and first[0] != first[1] and len(first[0]) == 5
    rendered = llm.get_tokenizer().apply_chat_template(
        conversation, tokenize=False, add_generation_prompt=True
    )
    assert llm.chat(conversation, params)[0].prompt == rendered
    template = "{% for message in messages %}{{ message['content'] }}!{% endfor %}"
    assert llm.chat(conversation, params, chat_template=template)[0].prompt == "Be brief!Hello!"


def test_several_adapters(llm, tiny_model, tiny_adapter):
    params = SamplingParams(temperature=0.0, logprobs=1, prompt_logprobs=1, max_tokens=6, ignore_eos=True)
    adapters = [None, LoRARequest("sql", 1, str(tiny_adapter)), LoRARequest("sql2", 2, str(tiny_adapter))]
    arguments = EngineArgs(
        model=str(tiny_model), enable_lora=True, max_loras=1, max_lora_rank=8, max_cpu_loras=2, max_num_seqs=4
    )
    engine, waiting, finished = LLMEngine.from_engine_args(arguments), list(enumerate(adapters)), {}
    while waiting or engine.has_unfinished_requests():
        if waiting:
            number, adapter = waiting.pop(0)
            engine.add_request(str(number), PROMPTS[0], params, lora_request=adapter)
        finished |= {output.request_id: output for output in engine.step() if output.finished}
    assert [finished[number].lora_request for number in "012"] == adapters
    base, first, second = (finished[number].outputs[0].text for number in "012")
    assert base != first == second
    assert llm.generate(PROMPTS[0], params, lora_request=adapters[1])[0].outputs[0].text == first


class Size(str, Enum):  # noqa: UP042 (as such programs write it)
    small = "small"
    large = "large"


class Town(BaseModel):
    name: str = Field(max_length=5)
    size: Size


def test_structured_outputs(llm):
    def answer(stop=None, **constraint):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), stop=stop)
        return llm.generate(prompts=PROMPTS[0], sampling_params=params)[0].outputs[0].text

    assert answer(choice=["Sunny", "Wet"]) in ("Sunny", "Wet")
    assert re.fullmatch(r"[a-z]{1,6}@[a-z]{1,6}\.com", answer(["\n"], regex=r"[a-z]{1,6}@[a-z]{1,6}\.com\n"))
    assert Town.model_validate_json(answer(json=Town.model_json_schema())).size in Size
    grammar = 'root ::= "go " way\nway ::= "north" | "south"'
    assert answer(grammar=grammar) in ("go north", "go south")


def test_scoring_a_prompt_agrees_with_transformers_with_a_cached_prefix_too(llm, tiny_model):
    tokens = random_tokens(70, 7)
    reference = Reference(tiny_model, [tokens])
    exact, rounded = log_softmax(reference.exact[0]), log_softmax(reference.rounded[0])
    for options in ({"max_tokens": 0}, {"max_tokens": 1}, {"max_tokens": 2, "n": 3, "ignore_eos": True}):
        (output,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(prompt_logprobs=2, **options))
        assert {(len(o.token_ids), o.finish_reason) for o in output.outputs} == {
            (options["max_tokens"], "length")
        }
        first, *steps = output.prompt_logprobs
        assert (first, len(steps)) == (None, 69)
        for token, step, row in zip(tokens[1:], steps, exact, strict=False):
            assert token in step and sorted(entry.rank for entry in step.values())[:2] == [1, 2]
            assert max(abs(e.logprob - row[t]) for t, e in step.items()) <= 2 * np.abs(rounded - exact).max()
