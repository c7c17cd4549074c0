"""Speculation as a user turns it on."""

import json
import subprocess
import sys

import pytest
import torch

from checkpoints import load_model, write_checkpoint
from comparisons import greedy
from drafts import PROMPT, check_draft_logits, reply_with_full_drafts
from servers import serve, wait_until
from vdcores import LLM, InputError, SamplingParams
from vdcores.cli import main

NONE = {"method": "none"}
NGRAM = {"method": "ngram", "prompt_lookup_min": 1}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("target"), "llama")


def test_draft_model_against_transformers(target, tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    write_checkpoint(tmp_path, "qwen3", hidden_size=64, tie_word_embeddings=True, **window)

    def logits(inputs, tokens, guesses):
        model = load_model(tmp_path, dtype=inputs[0].dtype)
        return model(torch.tensor([tokens + guesses[:-1]])).logits[0, len(tokens) - 1 :]

    check_draft_logits(target, {"model": str(tmp_path), "num_speculative_tokens": 2}, logits)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "medusa"}, "must be one of none, ngram"),
        ({"method": "eagle3"}, "eagle3 needs a model"),
        ({"method": "ngram", "model": "smollm2-135m"}, "ngram takes no model"),
        ({"num_speculative_tokens": 3}, "needs a method or a model"),
        ({"method": "ngram", "num_speculative_tokens": 16}, "num_speculative_tokens is 16"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "not 4 and 3"),
        ({"method": "ngram", "draft_tensor_parallel_size": 2}, "draft_tensor_parallel_size"),
        ({"model": "gpt-9-eagle3"}, "gpt-9-eagle3: is neither"),
        ("ngram", "speculative_config"),
    ],
)
def test_bad_configurations(config, message, target):
    with pytest.raises(InputError, match=message):
        LLM(target, device="cpu", speculative_config=config)


def test_no_option_of_a_request_changes_with_drafts(tiny_model, tiny_adapter, device):
    few = {"logit_bias": {70: 20, 71: 20}}
    cases = [
        greedy(40, logprobs=3, frequency_penalty=0.1, **few),
        greedy(40, prompt_logprobs=1),
        SamplingParams(max_tokens=40, temperature=0.7, top_p=0.9, seed=1, n=2, stop="dedde", **few),
        SamplingParams(max_tokens=40, temperature=0, structured_outputs={"regex": "(ab|c)+"}),
    ]

    def replies(config):
        options = {"adapters": {"a": tiny_adapter}, "deterministic": True, "kv_cache_tokens": 2048}
        llm = LLM(tiny_model, device=device, speculative_config=config, **options)
        llm._model.engine._draft_in_full()  # or on a GPU the clock would decide
        prompt = "the weather in the city is " * 6
        results = [llm.generate(prompt, case, adapter=name)[0] for name in (None, "a") for case in cases]
        assert results[2].num_cached_tokens > 0
        return [output for result in results for output in result.outputs]

    plain, drafted = replies(NONE), replies(NGRAM)
    for got, expected in zip(drafted, plain, strict=True):
        for field in ("token_ids", "logprobs", "top_logprobs", "text", "finish_reason"):
            assert getattr(got, field) == getattr(expected, field)
    assert not any(output.drafted_tokens for output in plain)
    assert all(output.drafted_tokens > 0 for output in drafted[:4] + drafted[5:9])  # all but the grammar's
    assert drafted[0].accepted_tokens > 0 and drafted[5].accepted_tokens > 0  # the second has the adapter


FAMILIES = {
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 96},
    "gpt_oss": {"num_local_experts": 8, "intermediate_size": 96, "sliding_window": 21, "head_dim": 64},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 21,
        "num_kv_shared_layers": 2,
        "global_head_dim": 256,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": 509,
    },
}


@pytest.mark.parametrize("backend", ["cpu", pytest.param("emulator", marks=pytest.mark.release)])
@pytest.mark.parametrize("family", FAMILIES)
def test_experts_sinks_and_shared_kv_draft_and_verify(family, backend, tmp_path):
    write_checkpoint(tmp_path, family, **FAMILIES[family])
    reply = reply_with_full_drafts(
        tmp_path, {"model": str(tmp_path), "num_speculative_tokens": 3}, backend, 13
    )
    assert [len(one["drafts"]) for one in reply["rounds"]] == [3, 3, 3]  # so all were right
    params = SamplingParams(max_tokens=13, temperature=5, seed=1, ignore_eos=True)
    llm = LLM(tmp_path, device="cpu", speculative_config=NONE)
    (plain,) = llm.generate({"prompt_token_ids": PROMPT}, params)
    assert reply["tokens"] == PROMPT + plain.outputs[0].token_ids


def test_generate_reports_drafts(tiny_model):
    flags = ["--model", tiny_model, "--device", "cpu", "--speculative-config", json.dumps(NGRAM), "--json"]
    flags += ["--override-generation-config", '{"suppress_tokens": ' + str(list(range(3, 509))) + "}"]
    flags += ["--temperature", "0", "--max-tokens", "30", "--ignore-eos", "--token-ids", "0,1,0,1"]
    command = [sys.executable, "-m", "vdcores", "generate", *flags]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert 0 < report["accepted_tokens"] <= report["drafted_tokens"] and len(report["token_ids"]) == 30


def test_a_server_drafts_by_default_and_counts_it(tiny_model):
    with serve(tiny_model) as server:
        body = {"prompt": "the", "max_tokens": 30, "temperature": 0, "logit_bias": {"70": 100}}
        assert server.call("/v1/completions", body)[1]["usage"]["completion_tokens"] == 30
        wait_until(lambda: server.metric("vdcores_drafted_tokens_total"))
        drafted, accepted = (
            server.metric(f"vdcores_{kind}_tokens_total") for kind in ("drafted", "accepted")
        )
    assert 20 < accepted <= drafted < 30


def test_a_forced_round_says_that_it_is_one(target, capfd):
    flags = ["bench", "--model", str(target), "--steps", "3", "--accept", "2", "--speculative-config"]
    assert main([*flags, '{"method": "ngram"}', "--json"]) == 0
    line = json.loads(capfd.readouterr().out)
    assert (line["forced_accepts"], line["tokens_per_round"]) == (2, 3) and line["ms_per_round"] > 0
    assert main([*flags, '{"method": "ngram"}']) == 0
    assert "not a real speed" in capfd.readouterr().out
    assert main([*flags, '{"method": "ngram", "num_speculative_tokens": 1}']) != 0
    assert "--accept is 2, but 1 tokens are drafted" in capfd.readouterr().err


def test_a_trace_shows_a_whole_round(target, capfd):
    config = json.dumps({"model": str(target), "num_speculative_tokens": 2})
    assert main(["trace", "--model", str(target), "--device", "cpu", "--speculative-config", config]) == 0
    assert "draft." in (shown := capfd.readouterr().out) and "accept" in shown


def test_a_benchmark_has_no_drafts_unless_a_method_is_named(target, capfd):
    assert main(["bench", "--model", str(target), "--accept", "1", "--speculative-config", "{}"]) != 0
    assert "but 0 tokens are drafted" in capfd.readouterr().err
