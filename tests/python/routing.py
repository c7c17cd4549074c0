"""Sequences on which no router is near a tie.

Rounding decides such a tie, and the other expert changes the logits far more than rounding does. That would
fail a correct engine, or, where it happens to the reference's bf16, widen the tolerance until nothing fails.
"""

import numpy as np
import torch

from checkpoints import Reference, load_model

MARGIN = 0.06  # in deviations of the logits, of which bf16 moves them by about 0.01


def untied_sequences(folder, lengths):
    """Redraws the tokens that come near a tie. No token changes an earlier one, so that ends."""
    model = load_model(folder, dtype=torch.float32)
    config = model.config.get_text_config()
    chosen = getattr(config, "num_experts_per_tok", None) or config.top_k_experts
    rng = np.random.default_rng(0)
    tokens = rng.integers(3, 300, (len(lengths), max(lengths)))
    gaps = []

    def note_gaps(module, inputs, outputs):
        scores = outputs[0].reshape(*tokens.shape, -1)
        logits = scores.log() if (scores >= 0).all() else scores
        if chosen < logits.shape[-1]:
            best = logits.topk(chosen + 1).values
            gaps.append((best[..., -2] - best[..., -1]) / (logits - logits.mean((0, 1))).std())

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(note_gaps)
    is_used = np.arange(max(lengths)) < np.array(lengths)[:, None]
    for _ in range(1000):
        gaps[:] = [torch.ones(tokens.shape)]
        with torch.no_grad():
            model(torch.tensor(tokens), logits_to_keep=1)
        is_near = (torch.stack(gaps).amin(0) < MARGIN).numpy() & is_used
        if not is_near.any():
            return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
        tokens[is_near] = rng.integers(3, 300, is_near.sum())
    raise AssertionError("some position is near a tie for every token")


def untied_reference(folder, lengths):
    return Reference(folder, untied_sequences(folder, lengths))
