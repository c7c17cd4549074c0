"""What the commands share: the engine's and the sampler's flags, and printing."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Mapping
from importlib.metadata import version
from types import ModuleType
from typing import Any

from vdcores._core import InputError
from vdcores.model import Model, notice
from vdcores.params import SamplingParams


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ArgumentTypeError(f"'{text}' is not a positive integer below 2^31")
    return int(text)


def _named_adapter(text: str) -> tuple[str, str]:
    name, _, folder = text.partition("=")
    if not name or not folder:
        raise ArgumentTypeError(f"'{text}' is not NAME=DIR")
    return name, folder


# name: (type, placeholder, help)
_ENGINE_FLAGS: dict[str, tuple[Any, str, str]] = {
    "device": (str, "D", "auto (the default), cpu, cuda or cuda:N"),
    "max_model_len": (positive, "N", "tokens in one sequence, prompt and reply together"),
    "max_num_seqs": (positive, "N", "sequences that run at once"),
    "max_num_batched_tokens": (positive, "N", "tokens in one step"),
    "kv_cache_tokens": (positive, "N", "the size of the KV pool"),
    "gpu_memory_utilization": (float, "F", "the share of the GPU's memory to use (0.9)"),
    "threads": (positive, "N", "threads of the CPU back end"),
    "max_loras": (positive, "N", "adapters on the device at once"),
    "max_lora_rank": (positive, "N", "the highest rank of an adapter"),
    "chat_template": (str, "FILE", "a Jinja template to use instead of the checkpoint's"),
    "schedule": (str, "S", "schedule options, or a schedule file"),
}
_SAMPLING_FLAGS: dict[str, tuple[Any, str, str]] = {
    "max_tokens": (positive, "N", "the longest reply (default: until the context is full)"),
    "temperature": (float, "T", "0 is greedy"),
    "top_k": (int, "K", "draw from the K likeliest tokens"),
    "top_p": (float, "P", "draw from the likeliest tokens that add up to P"),
    "min_p": (float, "P", "drop tokens less than P times as likely as the likeliest"),
    "repetition_penalty": (float, "R", "above 1, discourages tokens that have appeared"),
    "seed": (int, "S", "makes the draws repeatable"),
}


def make_parser(commands: Mapping[str, ModuleType]) -> ArgumentParser:
    parser = ArgumentParser(
        "vdcores", description="Language models on virtual decoupled cores.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=version("vdcores"))
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in commands.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        subparser.add_argument("--model", required=True, help="a Hugging Face folder or hub id")
        if hasattr(module, "add_flags"):
            module.add_flags(subparser)
    return parser


def _add_group(parser: ArgumentParser, title: str, flags: dict[str, tuple[Any, str, str]]) -> Any:
    group = parser.add_argument_group(title)
    for name, (kind, metavar, text) in flags.items():
        group.add_argument("--" + name.replace("_", "-"), type=kind, metavar=metavar, help=text)
    return group


def _given(flags: Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(flags, name)) is not None}


def add_engine_flags(parser: ArgumentParser) -> None:
    group = _add_group(parser, "engine", _ENGINE_FLAGS)
    group.add_argument(
        "--enable-prefix-caching", action=BooleanOptionalAction, help="reuses KV (the default)"
    )
    group.add_argument(
        "--lora",
        type=_named_adapter,
        action="append",
        default=[],
        metavar="NAME=DIR",
        help="loads a PEFT adapter from a folder or hub id; repeatable",
    )


def add_sampling_flags(parser: ArgumentParser) -> None:
    group = _add_group(parser, "sampling (defaults from generation_config.json)", _SAMPLING_FLAGS)
    group.add_argument("--stop", action="append", metavar="TEXT", help="ends the reply; repeatable")
    group.add_argument("--ignore-eos", action="store_true", help="goes on past the end token")
    group.add_argument("--adapter", metavar="NAME", help="answers with an adapter of --lora")


def sampling_options(flags: Namespace) -> dict[str, Any]:
    options = _given(flags, *_SAMPLING_FLAGS, "stop", "ignore_eos")
    SamplingParams(**options)  # refuses what it can before the model loads
    if flags.adapter and flags.adapter not in dict(flags.lora):
        raise InputError(f"--adapter {flags.adapter} needs --lora {flags.adapter}=DIR")
    if flags.lora and not flags.adapter:
        notice(f"The base model answers by default; --adapter {flags.lora[0][0]} would change that.")
    return options


def model_options(flags: Namespace) -> dict[str, Any]:
    if len(dict(flags.lora)) < len(flags.lora):
        raise InputError("--lora gives two adapters the same name")
    return _given(flags, *_ENGINE_FLAGS, "enable_prefix_caching") | {"adapters": dict(flags.lora)}


def load_model(flags: Namespace) -> Model:
    model = Model(flags.model, **model_options(flags))
    notice(f"Running on {model.info.device}")
    return model


def show(text: str) -> None:
    """Prints a piece of a reply. It cannot send control codes to a terminal."""
    if sys.stdout.isatty():
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
    print(text, end="", flush=True)
