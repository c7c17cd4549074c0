import json

import pytest
import torch
import torch.nn.functional as F

import torch_decode
from torch_baseline.adapters import METHODS, random_adapter
from torch_baseline.batch import Batch
from torch_baseline.model import EAGER, PRESETS, Projection, matrix, normal, random_model

TINY = PRESETS["tiny"]
BF16_ERROR = 2**-6  # a few roundings of 2**-8


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def distance(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def varlen_by_definition(q, k, v, cum_seq_q, cum_seq_k, *_, **__):
    outputs = []
    for queries, keys, values in zip(
        q.tensor_split(cum_seq_q[1:-1].tolist()),
        k.tensor_split(cum_seq_k[1:-1].tolist()),
        v.tensor_split(cum_seq_k[1:-1].tolist()),
        strict=True,
    ):
        by_head = (tensor.transpose(0, 1) for tensor in (queries, keys, values))
        outputs.append(F.scaled_dot_product_attention(*by_head, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs), *(torch.empty(0) for _ in range(4))


@pytest.mark.parametrize("attention", ["flash", "varlen"])
def test_an_uneven_batch_decodes_what_prefilling_each_prompt_gives(attention):
    model, contexts = random_model(TINY), [9, 3, 3, 1]
    prompts = [Batch(TINY, [context], prefill=True) for context in contexts]
    expected = torch.cat([prompt.step(model, EAGER) for prompt in prompts])

    batch = Batch(TINY, contexts)
    batch.tokens = torch.stack([prompt.tokens[-1] for prompt in prompts])
    for layer, caches in enumerate(batch.caches):
        for kind, cache in enumerate(caches):
            cache.copy_(torch.cat([prompt.caches[layer][kind] for prompt in prompts]))
            cache[batch.slots] = torch.nan
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", varlen_by_definition, "CPU")
        assert distance(batch.step(model, EAGER, attention), expected) < BF16_ERROR


@pytest.mark.parametrize("method", METHODS)
def test_each_row_gets_its_own_adapter(method):
    base = Projection(matrix(64, 48), [32, 16, 16])
    adapters = [random_adapter(base, rank) for rank in (8, 24, 16)]
    x = normal(3, 48)
    expected = []
    for row, adapter in zip(x.float(), adapters, strict=True):
        pairs = zip(adapter.up.float().split(base.widths), adapter.down.float(), strict=True)
        expected.append((base.weight + torch.cat([up @ down for up, down in pairs])) @ row)
    assert distance(METHODS[method](base, adapters).apply(x), torch.stack(expected)) < BF16_ERROR
    assert distance(base.apply(x), torch.stack(expected)) > 10 * BF16_ERROR


def test_a_failing_variant_is_reported_and_the_rest_go_on(capsys):
    flags = (
        "--models tiny --device cpu --no-compile --steps 1 --attention varlen flash --uneven 5,2 --prefill 4"
    )
    assert torch_decode.main(flags.split()) == 3
    varlen, flash, prefill = map(json.loads, capsys.readouterr().out.splitlines())
    assert "_flash_attention_forward" in varlen["error"]
    assert flash["contexts"] == [5, 2] and flash["ms_per_step"] > 0
    assert prefill["ttft_ms"] > 0
