"""The script that times vLLM, against a stand-in whose clock is its own. vLLM itself needs a GPU."""

import json
import os
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from compressed_tensors import QuantizationConfig

import vllm_decode
from vdcores.cli.bench import find_program


class StandIn:
    """A step admits one prompt, at 0.1 ms a token, and takes 1 ms for each sequence that runs."""

    __version__, SamplingParams = "0", SimpleNamespace

    def __init__(self):
        self.llm_engine, self.now, self.waiting, self.running = self, 0.0, [], []
        self.model_config = SimpleNamespace(get_vocab_size=lambda: 100)
        self.layer = torch.nn.Linear(2, 2)
        self.model_runner = SimpleNamespace(get_model=lambda: self.layer, model_memory_usage=24)

    def collective_rpc(self, name):
        return [getattr(pkgutil.resolve_name(self.options["worker_extension_cls"]), name)(self)]

    def LLM(self, folder, **options):
        self.config, self.options = json.loads(Path(folder, "config.json").read_text()), options
        return self

    def add_request(self, name, prompt, params):
        assert len(prompt["prompt_token_ids"]) + params.max_tokens <= self.options["max_model_len"]
        self.waiting.append((len(prompt["prompt_token_ids"]), params.max_tokens))

    def has_unfinished_requests(self):
        return bool(self.waiting or self.running)

    def step(self):
        self.now += len(self.running) / 1000
        if self.waiting:
            prompt, tokens = self.waiting.pop()
            self.now += prompt / 10_000
            self.running.append(tokens)
        outputs, self.running = self.running, [left - 1 for left in self.running if left > 1]
        return outputs


@pytest.fixture
def vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", vllm := StandIn())
    monkeypatch.setattr(vllm_decode, "time", SimpleNamespace(perf_counter=lambda: vllm.now))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    return vllm


def run(*flags):
    vllm_decode.main(["--model", "smollm2-135m", "--bench", find_program(), *flags])


def test_only_steps_of_the_whole_batch_count(vllm, capsys):
    run("--batches", "1", "50", "--prefill", "2000")
    one, fifty, prompt = map(json.loads, capsys.readouterr().out.splitlines())
    assert [one["ms_per_step"], fifty["ms_per_step"], prompt["ttft_ms"]] == pytest.approx([1, 50, 200])
    assert (fifty["version"], fifty["contexts"], prompt["prefill"]) == (1, [128] * 50, 2000)
    assert vllm.options["compilation_config"]["cudagraph_capture_sizes"] == [1, 50]
    assert one["weight_bytes"] == 24 and vllm.layer.weight.all() and not vllm.layer.bias.any()
    with pytest.raises(SystemExit, match="never ran all 70"):
        run("--batches", "70")


def test_each_format_is_asked_for(vllm):
    asked = []
    for weights in ("bf16", "fp8", "int4"):
        run("--format", weights)
        asked.append((vllm.options["quantization"], "quantization_config" in vllm.config))
    assert asked == [(None, False), ("fp8", False), (None, True)]
    (group,) = QuantizationConfig.model_validate(vllm.config["quantization_config"]).config_groups.values()
    assert (group.weights.num_bits, group.weights.group_size) == (4, 128)


def test_options_reach_the_engine(vllm):
    run("--options", '{"attention_backend": "TRITON_ATTN"}')
    assert vllm.options["attention_backend"] == "TRITON_ATTN"


@pytest.mark.parametrize(
    ("model", "architecture", "billions"),
    [
        ("llama-3.1-8b", "LlamaForCausalLM", 8.03),
        ("qwen3-30b-a3b", "Qwen3MoeForCausalLM", 30.53),
        ("gpt-oss-20b", "GptOssForCausalLM", 20.91),
        ("qwen3.6-35b-a3b", "Qwen3_5MoeForConditionalGeneration", 34.66),
        ("qwen3.8-27b", "Qwen3_5ForConditionalGeneration", 26.9),
        ("gemma-4-31b", "Gemma4ForCausalLM", 30.7),
    ],
)
def test_others_read_a_shape_at_its_size(model, architecture, billions):
    config = vllm_decode.config_of(find_program(), model, "bf16")
    assert config["architectures"] == [architecture]
    text = transformers.AutoConfig.for_model(**config.get("text_config", config))
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(text)
    assert round(built.num_parameters() / 1e9, 2) == billions
