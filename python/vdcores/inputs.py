"""Prompts and adapters in the forms that vLLM takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from vdcores._core import InputError
from vdcores.files import without_nulls
from vdcores.params import SamplingParams


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]


AnyPrompt = str | Sequence[int] | TextPrompt | TokensPrompt


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter in a folder or on the hub, which is loaded by the first request that names it."""

    lora_name: str
    lora_int_id: int
    lora_path: str | Path

    @property
    def name(self) -> str:
        return self.lora_name


def unpack_prompt(prompt: Any, params: SamplingParams) -> tuple[Any, SamplingParams]:
    """The text or token ids of a prompt that may be a dict, and the options with any that it holds."""
    if not isinstance(prompt, Mapping):
        return prompt, params
    members = without_nulls(dict(prompt))
    if unknown := members.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        raise InputError(f"{min(map(str, unknown))} in a prompt is not supported")
    if "cache_salt" in members and isinstance(params, SamplingParams):
        params = replace(params, cache_salt=members["cache_salt"])
    if "prompt" not in members and "prompt_token_ids" not in members:
        raise InputError("a prompt that is a dict needs `prompt` or `prompt_token_ids`")
    return members.get("prompt_token_ids", members.get("prompt")), params
