"""Record when each micro-op of a step waited and ran."""

from argparse import ArgumentParser, Namespace

from vdcores import _core
from vdcores._core import InputError
from vdcores.cli.step import add_step_flags, step_options, within
from vdcores.hub import resolve_model


def add_flags(parser: ArgumentParser) -> None:
    add_step_flags(parser)
    parser.add_argument("--output", metavar="FILE", help="writes JSON for ui.perfetto.dev")
    parser.add_argument("--picture", metavar="FILE", help="writes an SVG")
    parser.add_argument("--window", type=float, metavar="US", help="microseconds in the picture (two layers)")
    parser.add_argument("--title", metavar="TEXT", help="the picture's title")
    parser.add_argument(
        "--device", default="auto", metavar="D", help="auto (the default), cpu, cuda or cuda:N"
    )
    parser.add_argument("--threads", type=within(1, 1024), default=0, metavar="N", help="of the CPU back end")


def _write(flag: str, path: str | None, text: str, mode: str = "w") -> None:
    try:
        if path:
            with open(path, mode, encoding="utf-8") as file:
                file.write(text)
    except OSError as error:
        raise InputError(f"{flag}: '{path}' cannot be written: {error.strerror}") from None


def run(flags: Namespace) -> int:
    options = step_options(flags) | {"device": flags.device, "threads": flags.threads}
    if not flags.picture and (flags.window is not None or flags.title is not None):
        raise InputError("--window and --title need --picture")
    if flags.window is not None and not 0.001 <= flags.window <= 1e9:
        raise InputError(f"--window is {flags.window}, and must be from 0.001 to 1e9")
    model = str(resolve_model(flags.model))
    for flag, path in (("--output", flags.output), ("--picture", flags.picture)):
        _write(flag, path, "", "a")  # a bad path should cost no time
    profile = _core.trace_model(model, title=flags.title or "", window_us=flags.window or 0, **options)
    print(profile.summary, end="")
    _write("--output", flags.output, profile.perfetto_json)
    _write("--picture", flags.picture, profile.svg)
    return 0
