"""Random draft networks, written by the `speculators` package, against its own logits."""

import copy
import functools
import importlib
import json
import sys
from unittest.mock import MagicMock

import pytest
import safetensors.torch
import torch
import transformers

from checkpoints import write_checkpoint
from drafts import check_draft_logits
from vdcores.hub import resolve_draft

pytestmark = pytest.mark.release

LAYERS = 6


@functools.cache
def speculators():
    """It is installed without its dependencies. Only its training needs those that the tests lack."""
    absent = {name: MagicMock() for name in ("datasets", "hs_connectors") if name not in sys.modules}
    sys.modules.update(absent)
    package = importlib.import_module("speculators")
    for name in absent:
        del sys.modules[name]
    return package


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("target"), "llama", num_hidden_layers=LAYERS)


def layers_like(target, family, **changes):
    sizes = ["vocab_size", "hidden_size", "intermediate_size", "head_dim", "rope_parameters"]
    stated = json.loads((target / "config.json").read_text())
    own = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 1}
    return transformers.AutoConfig.for_model(
        family, attn_implementation="eager", **({name: stated[name] for name in sizes} | own | changes)
    )


def write_draft(folder, target, model):
    """As the package saves it. Embeddings, and a head for the whole vocabulary, are the target's."""
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
        else:
            weight.data.normal_(std=0.5 if name.endswith("bias") else 1.4 / weight.shape[1] ** 0.5)
    tensors = safetensors.torch.load_file(target / "model.safetensors")
    model.embed_tokens.weight.data.copy_(tensors["model.embed_tokens.weight"])
    if model.use_draft_vocab:
        tokens = torch.randperm(model.verifier_vocab_size)[: model.draft_vocab_size].sort().values
        model.d2t.copy_(tokens - torch.arange(len(tokens)))
        model.t2d[tokens] = True
    else:
        model.lm_head.weight.data.copy_(tensors["lm_head.weight"])
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(folder)
    return model.eval()


def _made_for(target, method):
    return speculators().SpeculatorsConfig(
        algorithm=method,
        proposal_methods=[speculators().proposals.GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=speculators().VerifierConfig(name_or_path=str(target), architectures=[]),
    )


def write_eagle3(folder, target, layers, **options):
    config = speculators().Eagle3SpeculatorConfig(
        transformer_layer_config=layers, speculators_config=_made_for(target, "eagle3"), **options
    )
    return write_draft(folder, target, speculators().Eagle3DraftModel(config))


def write_dflash(folder, target, layers, **options):
    config = speculators().DFlashSpeculatorConfig(
        transformer_layer_config=layers, speculators_config=_made_for(target, "dflash"), **options
    )
    return write_draft(folder, target, speculators().DFlashDraftModel(config))


def as_its_authors_store_it(folder, first_layer, **settings):
    """The layers' settings are at the top, and there are no embeddings."""
    config = json.loads((folder / "config.json").read_text())["transformer_layer_config"] | settings
    (folder / "config.json").write_text(json.dumps(config))
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors.pop("embed_tokens.weight", None)
    renamed = {name.replace("layers.0.", first_layer): tensor for name, tensor in tensors.items()}
    safetensors.torch.save_file(renamed, folder / "model.safetensors")


def _in_type(model, dtype):
    converted = copy.deepcopy(model).to(dtype)
    converted.rotary_emb = model.rotary_emb  # its frequencies stay in fp32, as they do in a loaded model
    return converted


def eagle3_logits(model, read_layers):
    def logits(inputs, tokens, drafts):
        """In training, each link takes the text's next token, so the text goes on with the drafts."""
        last, length = len(tokens) - 2, len(tokens) + len(drafts) - 1
        features = torch.cat([inputs[layer][:, : last + 1] for layer in read_layers], -1)
        features = torch.nn.functional.pad(features, (0, 0, 0, len(drafts)))
        network, rows = _in_type(model, features.dtype), []
        network.lm_head.register_forward_hook(lambda _, given, result: rows.append(result[0, last]))
        following = torch.tensor([tokens[1:] + drafts])
        network(features, following, torch.zeros(1, length, dtype=torch.long), ttt_steps=len(drafts))
        return torch.stack(rows)

    return logits


def dflash_logits(model, read_layers):
    def logits(inputs, tokens, drafts):
        network, first = _in_type(model, inputs[0].dtype), 0 if model.config.sample_from_anchor else 1
        network.block_size = first + len(drafts)
        padding = network.block_size + 1
        features = torch.cat([inputs[layer][:, : len(tokens)] for layer in read_layers], -1)
        features = torch.nn.functional.pad(features, (0, 0, 0, padding))
        text = torch.tensor([tokens + [0] * padding])
        anchor = (torch.arange(text.shape[1]) == len(tokens) - 1)[None]
        unused = features[..., : network.hidden_size]
        results = network._backbone_forward(features, text, anchor, unused, text * 0, max_anchors=1)
        return results[1][0, first:]

    return logits


EAGLES = {
    "plain": ("llama", {}, {"draft_vocab_size": 400}),
    "normed": (
        "qwen3",
        {"attention_bias": True},
        {"draft_vocab_size": 509, "norm_before_residual": True, "norm_before_fc": True},
    ),
    "deep": (
        "llama",
        {"num_hidden_layers": 2},
        {"draft_vocab_size": 400, "fc_norm": True, "norm_output": True}
        | {"eagle_aux_hidden_state_layer_ids": [0, LAYERS]},
    ),
}


@pytest.mark.parametrize("case", EAGLES)
def test_eagle3_of_speculators(case, target, tmp_path):
    family, layers, options = EAGLES[case]
    model = write_eagle3(tmp_path, target, layers_like(target, family, **layers), **options)
    read_layers = options.get("eagle_aux_hidden_state_layer_ids", [2, LAYERS // 2, LAYERS - 3])
    check_draft_logits(target, {"model": str(tmp_path)}, eagle3_logits(model, read_layers))


@pytest.mark.parametrize("backend", ["cpu", "emulator"])
def test_eagle3_of_its_authors(backend, target, tmp_path):
    model = write_eagle3(tmp_path, target, layers_like(target, "llama"), draft_vocab_size=400)
    as_its_authors_store_it(
        tmp_path,
        "midlayer.",
        architectures=["LlamaForCausalLMEagle3"],
        draft_vocab_size=400,
        eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 2, 4]},
    )
    stored = tmp_path / "model.safetensors"
    torch.save(safetensors.torch.load_file(stored), tmp_path / "pytorch_model.bin")
    stored.unlink()
    config = {"method": "eagle3", "model": str(resolve_draft(tmp_path))}
    check_draft_logits(target, config, eagle3_logits(model, [1, 2, 4]), backend, max_tokens=14)


def small_dflash(folder, target, **options):
    layers = layers_like(target, "qwen3", num_hidden_layers=2)
    settings = {"block_size": 5, "mask_token_id": 7, "aux_hidden_state_layer_ids": [1, 4]}
    return write_dflash(folder, target, layers, **({"draft_vocab_size": 509} | settings | options))


@pytest.mark.parametrize("options", [{"draft_vocab_size": 400}, {"sample_from_anchor": True}], ids=str)
def test_dflash_of_speculators(options, target, tmp_path):
    model = small_dflash(tmp_path, target, **options)
    check_draft_logits(target, {"model": str(tmp_path)}, dflash_logits(model, [1, 4]))


@pytest.mark.parametrize("backend", ["cpu", "emulator"])
def test_dflash_of_its_authors(backend, target, tmp_path):
    model = small_dflash(tmp_path, target)
    as_its_authors_store_it(
        tmp_path,
        "layers.0.",
        architectures=["DFlashDraftModel"],
        auto_map={"AutoModel": "dflash.DFlashDraftModel"},
        block_size=5,
        num_target_layers=LAYERS,
        dflash_config={"mask_token_id": 7, "target_layer_ids": [0, 3]},
    )
    config = {"method": "dflash", "model": str(tmp_path)}
    check_draft_logits(target, config, dflash_logits(model, [1, 4]), backend, max_tokens=14)
