"""Sequences on which no position makes much more of rounding than the others do.

Where the terms of a DeltaNet head nearly cancel, its norm scales their rounding up with what is left. That
error has few degrees of freedom, so luck decides whether the engine or the reference's bf16 gets more of it.
"""

import functools

import numpy as np
import torch

from checkpoints import Reference, load_adapted, random_tokens
from routing import hooked, near_ties, redrawn_sequences

NOISE = 2**-9  # about that of bf16
TRIALS = 8
MOST_SENSITIVITY = 1.3  # times the median


def sensitivities(model, tokens):
    """How far noise in every product moves each position's logits. It is the same noise in every call."""
    generator = torch.Generator().manual_seed(0)

    def add_noise(module, inputs, output):
        by_copy = output.view(1 + TRIALS, -1)
        by_copy[1:] *= 1 + NOISE * torch.randn(by_copy[1:].shape, generator=generator)

    with hooked([module for module in model.modules() if isinstance(module, torch.nn.Linear)], add_noise):
        logits = model(torch.tensor([tokens] * (1 + TRIALS))).logits
    return (logits[1:] - logits[0]).square().mean((0, 2)).sqrt().numpy()


def steady_reference(folder, lengths, adapter=None):
    """No router is near a tie either."""
    model = load_adapted(folder, torch.float32, adapter=adapter)
    limit = MOST_SENSITIVITY * np.median(sensitivities(model, random_tokens(64, 0)))
    is_sensitive = functools.cache(lambda sequence: sensitivities(model, sequence) > limit)

    def is_unfit(tokens):
        marks = near_ties(model, tokens)
        for row, marked, length in zip(tokens, marks, lengths, strict=True):
            marked[:length] |= is_sensitive(tuple(row[:length].tolist()))
        return marks

    return Reference(folder, redrawn_sequences(lengths, is_unfit), adapter=adapter)
