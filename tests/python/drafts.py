"""Compares the logits from which the engine chooses its drafts with those of a reference."""

import json
import subprocess
from pathlib import Path

import numpy as np
import torch

from checkpoints import load_model

PROMPT = list(range(20, 41))


def layer_inputs(target, tokens, dtype):
    """Of each layer, and then of the last norm."""
    model = load_model(target, text_only=True, dtype=dtype).model
    inputs = []
    for norm in [*(layer.input_layernorm for layer in model.layers), model.norm]:
        norm.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    model(torch.tensor([tokens]))
    return inputs


def reply_with_full_drafts(target, config, device, max_tokens):
    """To `PROMPT`, at a temperature of 5 and with the seed 1."""
    program = Path(__file__).parents[2] / "build" / "tests" / "draft_logits"
    arguments = [device, target, json.dumps(config), str(max_tokens), " ".join(map(str, PROMPT))]
    return json.loads(subprocess.run([program, *arguments], stdout=subprocess.PIPE, check=True).stdout)


def reply_with_unlike_rounds(target, config, device, fewest_tokens):
    """With some random weights it takes longer until a draft is right."""
    for factor in (1, 2, 4, 8):
        reply = reply_with_full_drafts(target, config, device, factor * fewest_tokens)
        accepted = set(np.diff([one["position"] for one in reply["rounds"]]) - 1)
        if 0 in accepted and len(accepted) > 1:
            return reply
    raise AssertionError("the rounds should differ in how many drafts they accept")


def check_draft_logits(target, config, reference, device="cpu", max_tokens=24):
    """Every draft of a reply must be within twice the error that `reference` has in bf16.

    It is given the inputs of the target's layers, the tokens before the drafts, and the drafts.
    """
    reply = reply_with_unlike_rounds(target, config, device, max_tokens)
    tokens, rounds = reply["tokens"], reply["rounds"]

    def all_logits(dtype):
        inputs = layer_inputs(target, tokens, dtype)
        rows = [reference(inputs, tokens[: one["position"] + 1], one["drafts"]) for one in rounds]
        return torch.cat(rows).float().numpy()

    with torch.no_grad():
        exact, rounded = all_logits(torch.float32), all_logits(torch.bfloat16)
    ours, theirs = (
        np.square(logits - exact).mean(axis=1)
        for logits in (np.concatenate([one["logits"] for one in rounds]), rounded)
    )
    excess = np.sqrt(max(ours.mean() / theirs.mean(), ours.max() / theirs.max()))
    print(f"error: {excess:.2f} times that of the reference's bf16")
    assert theirs.max() < 0.01 * exact.var() and excess <= 2
