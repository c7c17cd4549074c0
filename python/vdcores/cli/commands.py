"""Finds the command that the arguments name, and runs it."""

from argparse import ArgumentParser
from collections.abc import Sequence
from importlib.metadata import version

from vdcores.cli import bench, chat, compile, generate, inspect, serve, trace, verify
from vdcores.family import load_named_families

_COMMANDS = {"generate": generate, "chat": chat, "serve": serve, "verify": verify, "compile": compile}
_COMMANDS |= {"bench": bench, "inspect": inspect, "trace": trace}


def dispatch(arguments: Sequence[str]) -> int:
    arguments = _respelled(arguments)
    if arguments[:1] == ["bench"]:  # vdcores-bench has its flags
        return bench.run(arguments[1:])
    parser = make_parser()
    flags, others = parser.parse_known_args(arguments)
    if flags.model is None and len(others) == 1 and not others[0].startswith("-"):
        flags.model = others.pop()
    if others or flags.model is None:
        parser.error(f"unrecognized arguments: {' '.join(others)}" if others else "give a model, or --model")
    load_named_families()
    status: int = _COMMANDS[flags.command].run(flags)
    return status


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "vdcores", description="Language models on virtual decoupled cores.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=version("vdcores"))
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        subparser.add_argument(
            "--model", help="a Hugging Face folder or hub id; it needs no flag if it is first"
        )
        if hasattr(module, "add_flags"):
            module.add_flags(subparser)
    return parser


def _respelled(arguments: Sequence[str]) -> list[str]:
    """As in vLLM, the model may come first without its flag, and a flag may be written with underscores."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    words, flags = [], set()
    for word in arguments[:end]:
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and " " not in flag:
            flags.add(flag := flag.replace("_", "-"))
        words.append(flag + equals + value)
    if "--model" not in flags and len(words) > 1 and not words[1].startswith("-"):
        words.insert(1, "--model")
    return [*words, *arguments[end:]]
