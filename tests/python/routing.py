"""Sequences on which no router is near a tie.

Rounding decides such a tie, and the other expert changes the logits far more than rounding does. That would
fail a correct engine, or, where it happens to the reference's bf16, widen the tolerance until nothing fails.
"""

import contextlib

import numpy as np
import torch

from checkpoints import Reference, load_model

MARGIN = 0.06  # in deviations of the logits, of which bf16 moves them by about 0.01


def near_ties(model, tokens):
    """Marks the tokens of a batch at which a router is near one."""
    config = model.config.get_text_config()
    gaps = [torch.ones(tokens.shape)]

    def note_gaps(module, inputs, outputs):
        chosen = getattr(config, "num_experts_per_tok", None) or config.top_k_experts
        scores = outputs[0].reshape(*tokens.shape, -1)
        logits = scores.log() if (scores >= 0).all() else scores
        if chosen < logits.shape[-1]:
            best = logits.topk(chosen + 1).values
            gaps.append((best[..., -2] - best[..., -1]) / (logits - logits.mean((0, 1))).std())

    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    if routers:
        with hooked(routers, note_gaps):
            model(torch.tensor(tokens), logits_to_keep=1)
    return (torch.stack(gaps).amin(0) < MARGIN).numpy()


@contextlib.contextmanager
def hooked(modules, hook):
    with contextlib.ExitStack() as handles, torch.no_grad():
        for module in modules:
            handles.enter_context(module.register_forward_hook(hook))
        yield


def redrawn_sequences(lengths, is_unfit):
    """Redraws the tokens of a batch that `is_unfit` marks. No token changes an earlier one, so that ends."""
    rng = np.random.default_rng(0)
    tokens = rng.integers(3, 300, (len(lengths), max(lengths)))
    is_used = np.arange(max(lengths)) < np.array(lengths)[:, None]
    for _ in range(1000):
        marked = is_unfit(tokens) & is_used
        if not marked.any():
            return [row[:length].tolist() for row, length in zip(tokens, lengths, strict=True)]
        tokens[marked] = rng.integers(3, 300, marked.sum())
    raise AssertionError("some position is unfit with every token")


def untied_reference(folder, lengths):
    model = load_model(folder, dtype=torch.float32)
    return Reference(folder, redrawn_sequences(lengths, lambda tokens: near_ties(model, tokens)))


def steer_to_one_expert(tensors):
    """For routers without a bias. Every token gets one large feature, which only one expert answers."""
    tensors["model.embed_tokens.weight"][:, 0] = 8
    for name, router in tensors.items():
        if name.endswith((".gate.weight", ".router.proj.weight")):
            router[2, 0] = 8
