"""The engine's binding, on token ids."""

import shutil

import numpy as np
import pytest
import torch

from checkpoints import Reference, edit_json, random_tokens, write_checkpoint
from vdcores import _core


def first_outputs(engine):
    outputs = {}
    while engine.has_work():
        for output in engine.step():
            outputs.setdefault(output.request_id, output)
    return list(outputs.values())


def reply(engine, **options):
    engine.add([5, 6], temperature=0, max_tokens=4, **options)
    tokens = []
    while engine.has_work():
        tokens += [output.token for output in engine.step()]
    return tokens


def test_scores_match_transformers_whatever_is_cached(tiny_model, device):
    prompt = random_tokens(70, 1)
    reference = Reference(tiny_model, [prompt])
    exact, rounded = (
        torch.log_softmax(torch.tensor(logits[0][:-1]), dim=1).numpy()
        for logits in (reference.exact, reference.rounded)
    )
    tolerance = 2 * float(np.abs(exact - rounded).max())
    expected = exact[np.arange(69), prompt[1:]]

    engine = _core.Engine(str(tiny_model), device=device, max_num_seqs=12, kv_cache_tokens=512)
    for max_tokens in (0, 2):
        engine.add(prompt, max_tokens=max_tokens, prompt_logprobs=3, top_p=0.9, presence_penalty=1)
        [output] = first_outputs(engine)
        assert (output.token is None) == (max_tokens == 0)
        assert [score for score, _, _ in output.prompt_logprobs] == pytest.approx(expected, abs=tolerance)
        tops = [[score for _, score in top] for _, _, top in output.prompt_logprobs]
        assert np.abs(tops + np.sort(-exact)[:, :3]).max() < tolerance
        ranks = np.array([rank for _, rank, _ in output.prompt_logprobs])
        assert (ranks > (exact > expected[:, None] + tolerance).sum(axis=1)).all()
        assert (ranks <= (exact > expected[:, None] - tolerance).sum(axis=1)).all()


def test_barred_tokens(tiny_model):
    engine = _core.Engine(str(tiny_model), device="cpu", kv_cache_tokens=512)
    liked = {"logit_bias": {2: 100, 10: 75, 11: 50, 12: 25}}
    assert reply(engine, **liked) == [2]
    assert reply(engine, **liked, min_tokens=2) == [10, 10, 2]
    assert reply(engine, **liked, begin_suppress_tokens=[2, 10]) == [11, 2]
    assert reply(engine, **liked, allowed_token_ids=[11, 12]) == [11] * 4
    words = [[2], [6, 10], [10, 10]]
    assert reply(engine, **liked, bad_words=words) == [10, 11, 10, 11]
    assert reply(engine, **liked, bad_words_ids=words) == [11, 10, 11, 10]


def test_a_layer_that_the_configuration_leaves_out_is_refused(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "config.json", num_hidden_layers=1, layer_types=None)
    with pytest.raises(_core.InputError, match=r"has tensor model\.layers\.1\."):
        _core.Engine(str(folder), device="cpu")


def test_rounded_weights_get_one_notice(tmp_path):
    write_checkpoint(tmp_path, "llama", dtype=torch.float16)
    notices = []
    _core.Engine(str(tmp_path), device="cpu", on_notice=notices.append)
    assert notices == [f"{tmp_path}: converting F16 weights to BF16"]
