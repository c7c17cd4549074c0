"""Teach the engine a model family of your own. See docs/adding-a-model.md."""

import functools
import json
import os
import runpy
from collections.abc import Callable

from vdcores import _core
from vdcores._core import (
    Config,
    InputError,
    Module,
    Value,
    causal_conv,
    decoder,
    expert_mlps,
    gated_delta_rule,
    gated_mlp,
    language_head,
    self_attention,
    sliding_windows,
)
from vdcores._core import configured_rope as rope

__all__ = [
    "Config",
    "Module",
    "Value",
    "causal_conv",
    "decoder",
    "expert_mlps",
    "gated_delta_rule",
    "gated_mlp",
    "language_head",
    "register",
    "rope",
    "self_attention",
    "sliding_windows",
]

Logits = Callable[[Module, Config, Value], Value]


def register(model_type: str, multimodal_type: str = "", **defaults: object) -> Callable[[Logits], Logits]:
    """Makes a function from tokens to logits the family of `model_type`, for the rest of the process.

    `defaults` are transformers' values for the keys that a config.json leaves out. `multimodal_type` is the
    `model_type` of checkpoints that have this family under `text_config`.
    """

    def decorate(logits: Logits) -> Logits:
        _core.register_family(model_type, json.dumps(defaults), logits, multimodal_type)
        return logits

    return decorate


@functools.cache
def load_named_families() -> None:
    """Runs the Python files that VDCORES_FAMILIES names, once."""
    for path in filter(None, os.environ.get("VDCORES_FAMILIES", "").split(os.pathsep)):
        if not os.path.isfile(path):
            raise InputError(f"VDCORES_FAMILIES: {path} is not a file")
        runpy.run_path(path)
