"""The flags with which `inspect` and `trace` choose a step."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from vdcores._core import InputError
from vdcores.options import with_draft_resolved
from vdcores.terminal import notice


def within(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ArgumentTypeError(f"'{text}' is not a whole number from {least} to {most}")
        return int(text)

    return number


def list_of(item: Callable[[str], int]) -> dict[str, Any]:
    """For `add_argument`: numbers between commas or spaces. The result has a list for each word."""

    def numbers(text: str) -> list[int]:
        return [item(word) for word in text.split(",")]

    return {"type": numbers, "nargs": "+", "action": "extend", "metavar": "N,N"}


def add_step_flags(parser: ArgumentParser) -> None:
    length = within(1, 2**24)
    parser.add_argument("--batch", type=within(1, 256), metavar="B", help="sequences that decode (1)")
    parser.add_argument("--context", type=length, metavar="N", help="tokens in each of them (128)")
    parser.add_argument("--contexts", **list_of(length), help="an uneven batch, such as 16384,128,128")
    parser.add_argument("--prefill", type=length, metavar="N", help="a prompt of this length instead")
    parser.add_argument("--schedule", default="", metavar="S", help="schedule options, or a schedule file")
    parser.add_argument("--quantization", default="auto", metavar="Q", help="how weights are held (auto)")
    parser.add_argument("--kv-cache-dtype", default="auto", metavar="T", help="auto or fp8")
    parser.add_argument("--deterministic", action="store_true", help="the same bits in any batch")
    parser.add_argument("--speculative-config", default="", metavar="JSON", help="a round with a full draft")


def step_options(flags: Namespace) -> dict[str, Any]:
    if sum(map(bool, (flags.batch or flags.context, flags.contexts, flags.prefill))) > 1:
        raise InputError("give only one of --contexts, --prefill, and --batch with --context")
    words = flags.contexts or [[flags.context or 128] * (flags.batch or 1)]
    contexts = [context for word in words for context in word]
    return {
        "contexts": contexts,
        "prefill": flags.prefill or 0,
        "schedule": flags.schedule,
        "quantization": flags.quantization,
        "kv_cache_dtype": flags.kv_cache_dtype,
        "deterministic": flags.deterministic,
        "speculative_config": with_draft_resolved(flags.speculative_config),
        "on_notice": notice,
    }
