"""Text for people. What comes from a file or a model cannot send control codes to their terminal."""

import re
import sys
from contextlib import suppress

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spells out control characters, but for line ends and tabs."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def notice(text: str) -> None:
    """Prints a line on standard error, above any progress bar. Work goes on if nobody can read it."""
    from tqdm import tqdm  # not while the command starts

    with suppress(OSError):
        if sys.stderr:
            tqdm.write(printable(text), file=sys.stderr)


def show(text: str) -> None:
    """Prints a piece of a reply."""
    print(_CONTROLS.sub("", text) if sys.stdout.isatty() else text, end="", flush=True)
