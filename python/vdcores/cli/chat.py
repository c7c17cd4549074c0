"""Chat in the terminal.

Ctrl-C stops a reply, /reset forgets the conversation, and /exit or Ctrl-D leaves.
"""

import importlib
import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing, suppress

from vdcores._core import DeviceError, InputError
from vdcores.cli.flags import add_engine_flags, add_sampling_flags, load_model, sampling_options
from vdcores.model import Request
from vdcores.params import SamplingParams
from vdcores.streams import Runner
from vdcores.terminal import notice, show


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    add_sampling_flags(parser)
    add_engine_flags(parser)


def run(flags: Namespace) -> int:
    params = SamplingParams(**sampling_options(flags))
    model = load_model(flags)
    # A missing template, or options that no turn could run with, are refused before the user types.
    model.template.source()
    model.cancel(model.start(model.prepare([0], params, flags.adapter), lambda _: None))
    runner = Runner(model)
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            importlib.import_module("readline")  # gives `input` editing and history
        notice("Ctrl-C stops a reply, /reset forgets the conversation, Ctrl-D leaves.")
    history = opening = [{"role": "system", "content": flags.system}] if flags.system else []
    while True:
        try:
            line = input("> " if interactive else "").strip()
            if line == "/exit":
                return 0
            if line == "/reset":
                history = opening
            elif line:
                turn = [*history, {"role": "user", "content": line}]
                reply = _answer(runner, model.prepare_chat(turn, params, flags.adapter))
                history = [*turn, {"role": "assistant", "content": reply}]
        except EOFError:
            return 0
        except KeyboardInterrupt:
            print()
        except (InputError, DeviceError) as error:
            notice(f"error: {error} (/reset starts a new conversation)")


def _answer(runner: Runner, request: Request) -> str:
    """Streams a reply. The prefix cache keeps the KV of earlier turns."""
    result = None
    with suppress(KeyboardInterrupt), closing(runner.stream(request)) as stream:
        for delta, result in stream:  # noqa: B007 (the last result is used below)
            show(delta.text)
    show("\n")
    if result is None:
        return ""
    output = result.outputs[0]
    speed = f", {1000 / output.tpot_ms:.1f} tokens/s" if output.tpot_ms else ""
    notice(
        f"[{len(output.token_ids)} tokens{speed}; "
        f"{result.num_cached_tokens} of {len(result.prompt_token_ids)} prompt tokens reused]"
    )
    return output.reply.content
