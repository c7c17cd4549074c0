"""What the commands share: the engine's and the sampler's flags."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from contextlib import suppress
from decimal import Decimal
from typing import Any

from vdcores._core import InputError
from vdcores.model import Model
from vdcores.options import AS_IN_VLLM, check_model_options
from vdcores.params import SamplingParams
from vdcores.terminal import notice


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ArgumentTypeError(f"'{text}' is not a positive integer below 2^31")
    return int(text)


def _size(text: str) -> int:
    """As in vLLM, 4k is 4,000 and 4K is 4,096."""
    units = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,6})?)([kmKM])", text):
        return positive(str(int(Decimal(match[1]) * units[match[2]])))
    return positive(text)


def _context_length(text: str) -> int | None:
    return None if text in ("auto", "-1") else _size(text)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ArgumentTypeError(f"'{text:.60}' is not JSON: {error}") from None


def _number_or_text(text: str) -> object:
    with suppress(ValueError):
        return int(text) if text.isdecimal() else float(text)
    return text


def _named_adapter(text: str) -> tuple[str, str]:
    match _json(text) if text.startswith("{") else text.split("=", 1):
        case [name, folder] | {"name": str(name), "path": str(folder)} if name and folder:
            return name, folder
    raise ArgumentTypeError(f"'{text}' is not NAME=DIR")


# name: (type, placeholder, help)
_ENGINE_FLAGS: dict[str, tuple[Any, str, str]] = {
    "device": (str, "D", "auto (the default), cpu, cuda or cuda:N"),
    "quantization": (str, "Q", "how weights are held: auto (the default), none, packed12 or fp8"),
    "kv_cache_dtype": (str, "T", "auto (the default, bfloat16), or fp8 for half the bytes"),
    "max_model_len": (_context_length, "N", "tokens in one sequence, such as 4096 or 4K"),
    "max_num_seqs": (positive, "N", "sequences that run at once"),
    "max_num_batched_tokens": (_size, "N", "tokens in one step"),
    "kv_cache_tokens": (_size, "N", "the size of the KV pool"),
    "gpu_memory_utilization": (float, "F", "the share of the GPU's memory to use (0.9)"),
    "threads": (positive, "N", "threads of the CPU back end"),
    "max_loras": (positive, "N", "adapters on the device at once"),
    "max_lora_rank": (positive, "N", "the highest rank of an adapter"),
    "revision": (str, "R", "the branch, tag or commit of a hub id"),
    "download_dir": (str, "DIR", "where the hub's files are kept"),
    "tokenizer": (str, "DIR", "another folder or hub id for the tokenizer and its template"),
    "generation_config": (str, "auto|vllm", "vllm leaves out the checkpoint's sampling defaults"),
    "override_generation_config": (_json, "JSON", "changes settings of generation_config.json"),
    "default_chat_template_kwargs": (_json, "JSON", "variables for the chat template"),
    "chat_template": (str, "FILE", "a Jinja template to use instead of the checkpoint's"),
    "seed": (int, "S", "makes the draws repeatable"),
    "speculative_config": (_json, "JSON", 'how tokens are drafted ({"method": "ngram"})'),
    "schedule": (str, "S", "schedule options, or a schedule file"),
}
_SAMPLING_FLAGS: dict[str, tuple[Any, str, str]] = {
    "max_tokens": (positive, "N", "the longest reply (default: until the context is full)"),
    "temperature": (float, "T", "0 is greedy"),
    "top_k": (int, "K", "draw from the K likeliest tokens"),
    "top_p": (float, "P", "draw from the likeliest tokens that add up to P"),
    "min_p": (float, "P", "drop tokens less than P times as likely as the likeliest"),
    "repetition_penalty": (float, "R", "above 1, discourages tokens that have appeared"),
}
_SWITCHES = {
    "enable_prefix_caching": "reuses KV (the default)",
    "enable_lora": "prepares for adapters at the start (the default with --lora)",
    "deterministic": "a request gives the same bits alone and in any batch",
}
_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
    "quantization": ["-q"],
}


def _spellings(name: str) -> list[str]:
    return ["--" + name.replace("_", "-"), *_SHORT_FLAGS.get(name, ())]


def _add_group(parser: ArgumentParser, title: str, flags: dict[str, tuple[Any, str, str]]) -> Any:
    group = parser.add_argument_group(title)
    for name, (kind, metavar, text) in flags.items():
        group.add_argument(*_spellings(name), type=kind, metavar=metavar, help=text)
    return group


def _given(flags: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(flags, name)) is not None}


def add_model_flags(parser: ArgumentParser) -> Any:
    """The flags that are keywords of `LLM` too. Returns their group."""
    group = _add_group(parser, "engine", _ENGINE_FLAGS)
    for name, text in _SWITCHES.items():
        group.add_argument(*_spellings(name), action=BooleanOptionalAction, help=text)
    others = parser.add_argument_group("vLLM's flags, at the values where this is what happens anyway")
    for name, (values, _) in AS_IN_VLLM.items():
        if values and isinstance(values[0], bool):
            others.add_argument(*_spellings(name), action=BooleanOptionalAction)
        else:
            others.add_argument(
                *_spellings(name), type=_number_or_text, metavar="|".join(map(str, values or "X"))
            )
    return group


def add_engine_flags(parser: ArgumentParser) -> None:
    group = add_model_flags(parser)
    group.add_argument(
        "--lora",
        type=_named_adapter,
        action="append",
        default=[],
        metavar="NAME=DIR",
        help="loads a PEFT adapter from a folder or hub id; repeatable",
    )
    several: dict[str, Any] = {"dest": "lora", "nargs": "+", "action": "extend", "metavar": "NAME=DIR"}
    group.add_argument("--lora-modules", type=_named_adapter, help="as --lora, for several", **several)


def add_sampling_flags(parser: ArgumentParser) -> None:
    group = _add_group(parser, "sampling (defaults from generation_config.json)", _SAMPLING_FLAGS)
    group.add_argument("--stop", action="append", metavar="TEXT", help="ends the reply; repeatable")
    group.add_argument("--ignore-eos", action="store_true", help="goes on past the end token")
    group.add_argument("--adapter", metavar="NAME", help="answers with an adapter of --lora")


def sampling_options(flags: Namespace) -> dict[str, Any]:
    options = _given(flags, *_SAMPLING_FLAGS, "seed", "stop", "ignore_eos")
    SamplingParams(**options)  # refuses what it can before the model loads
    if flags.adapter and flags.adapter not in dict(flags.lora):
        raise InputError(f"--adapter {flags.adapter} needs --lora {flags.adapter}=DIR")
    if flags.lora and not flags.adapter:
        notice(f"The base model answers by default; --adapter {flags.lora[0][0]} would change that.")
    return options


def model_options(flags: Namespace) -> dict[str, Any]:
    if len(dict(flags.lora)) < len(flags.lora):
        raise InputError("--lora gives two adapters the same name")
    options = _given(flags, *_ENGINE_FLAGS, *_SWITCHES, *AS_IN_VLLM)
    return check_model_options(options | {"adapters": dict(flags.lora)})


def load_model(flags: Namespace) -> Model:
    model = Model(flags.model, **model_options(flags))
    notice(f"Running on {model.info.device}")
    return model
