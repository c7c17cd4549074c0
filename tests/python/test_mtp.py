"""Drafts from the layer that a Qwen3.5 checkpoint has for them."""

import functools
import importlib
import shutil

import pytest
import torch
import transformers

import quantized_checkpoints as published
from checkpoints import edit_json, load_model, make_tokenizer, random_tokens, write_checkpoint
from comparisons import greedy
from drafts import check_draft_logits
from test_draft_networks import speculators
from test_recurrent_families import CASES
from vdcores import LLM, InputError, SamplingParams

MTP = {"method": "mtp"}


def add_mtp(tensors):
    """Its layer has the values of the model's attention layer, shuffled."""
    torch.manual_seed(1)
    for name, weight in list(tensors.items()):
        if ".layers.1." in name and "visual" not in name:
            shuffled = weight.flatten()[torch.randperm(weight.numel())].view_as(weight)
            tensors["mtp.layers.0." + name.split(".layers.1.")[1]] = shuffled
    hidden = len(tensors["mtp.layers.0.input_layernorm.weight"])
    tensors["mtp.fc.weight"] = (torch.randn(hidden, 2 * hidden) / (2 * hidden) ** 0.5).bfloat16()
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{norm}.weight"] = (torch.rand(hidden) - 0.5).bfloat16()


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(case):
        family, options = CASES[case]
        if case == "experts":  # with all chosen, no router can be near a tie
            options = options | {"num_experts": options["num_experts_per_tok"]}
        folder = write_checkpoint(tmp_path_factory.mktemp(case), family, **options)
        make_tokenizer().save(str(folder / "tokenizer.json"))
        published.edit_tensors(folder, add_mtp)
        return folder

    return write


def logits_of_speculators(folder):
    """Its own converter reads the tensors. A draft's row follows those before it, as in vLLM."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    speculators()
    converter = importlib.import_module("speculators.convert.mtp.converter").MTPConverter()
    classes = importlib.import_module("speculators.models.mtp.model_definitions").mtp_model_classes
    stored = converter.convert_to_state_dict(folder)

    @functools.cache
    def networks(dtype):
        target = load_model(folder, text_only=True, dtype=dtype)
        assert target.config.model_type == config.model_type
        layer = classes[config.model_type].first_layer_class(target.config)
        layer.load_state_dict({name.removeprefix("mtp_layers.0."): value for name, value in stored.items()})
        return target, layer.to(dtype)

    def logits(inputs, tokens, drafts):
        target, layer = networks(inputs[0].dtype)
        states, text = target.model.norm(inputs[-1][:, : len(tokens) - 1]), tokens[1:] + drafts
        for _ in drafts:
            length = states.shape[1]
            angles = target.model.rotary_emb(states, torch.arange(length).expand(3, 1, -1))
            embedded = target.model.embed_tokens(torch.tensor([text[:length]]))
            states = torch.cat([states, layer(states, embedded, position_embeddings=angles)[:, -1:]], 1)
        return target.lm_head(states[0, -len(drafts) :])

    return logits


# The drafts choose the tokens, which so cannot be redrawn where a router is near a tie.
UNTIED = ["seeing", "text", "experts", "all-experts"]


@pytest.mark.release
@pytest.mark.parametrize(("case", "backend"), [*((case, "cpu") for case in UNTIED), ("seeing", "emulator")])
def test_logits_against_speculators(case, backend, written):
    check_draft_logits(written(case), MTP, logits_of_speculators(written(case)), backend)


def replies(folder, device, config):
    """Hot draws make drafts right. The pool is so small that sequences are preempted."""
    sizes = {"kv_cache_tokens": 160, "max_model_len": 128, "max_num_batched_tokens": 24}
    llm = LLM(folder, device=device, deterministic=True, speculative_config=config, **sizes)
    llm._model.engine._draft_in_full()  # or on a GPU the clock would decide
    hot = SamplingParams(max_tokens=40, temperature=6, seed=1, n=2, ignore_eos=True)
    results = llm.generate([random_tokens(40, 0), random_tokens(9, 1)], hot)
    results += llm.generate(results[0].prompt_token_ids + results[0].outputs[0].token_ids, greedy(9))
    assert results[-1].num_cached_tokens > 0 and llm._model.engine.stats().preemptions > 0
    return [output for result in results for output in result.outputs]


@pytest.mark.parametrize("case", ["text", "experts"])
def test_rejected_drafts_leave_no_trace(case, device, written):
    plain, drafted = (replies(written(case), device, config) for config in ({"method": "none"}, MTP))
    assert [(o.token_ids, o.logprobs) for o in drafted] == [(o.token_ids, o.logprobs) for o in plain]
    assert 0 < sum(o.accepted_tokens for o in drafted) < sum(o.drafted_tokens for o in drafted)


def test_the_layer_may_be_in_fp8(written, tmp_path):
    """As in the published FP8 files. Its scales are powers of two, so a twin in bf16 has the same values."""
    folder, twin = (shutil.copytree(written("text"), tmp_path / name) for name in ("fp8", "twin"))
    values = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.startswith("mtp.") and name.endswith("proj.weight")]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full(
                [-(-side // 128) for side in tensors[name].shape], 1 / 64
            )
            values[name] = tensors[name].bfloat16() / 64

    published.edit_tensors(folder, quantize)
    published.edit_tensors(twin, lambda tensors: tensors.update(values))
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )
    got, wanted = ([o.accepted_tokens for o in replies(each, "cpu", MTP)] for each in (folder, twin))
    assert got == wanted and sum(got) > 0


def test_a_model_without_such_a_layer_is_refused(tiny_model, written, tmp_path):
    def refusal(folder):
        with pytest.raises(InputError) as raised:
            LLM(folder, device="cpu", speculative_config={"method": "qwen3_next_mtp"})
        return str(raised.value)

    assert "not for qwen3" in refusal(tiny_model)
    folder = shutil.copytree(written("text"), tmp_path / "model")
    edit_json(folder / "config.json", mtp_num_hidden_layers=2)
    assert "mtp_num_hidden_layers is 2" in refusal(folder)
    published.edit_tensors(folder, lambda tensors: tensors.pop("mtp.fc.weight"))
    assert "has no mtp.fc.weight" in refusal(folder)
