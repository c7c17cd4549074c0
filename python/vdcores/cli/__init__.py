"""The `vdcores` command. See docs/cli.md."""

import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from vdcores.terminal import notice

_INTERRUPTED = "vdcores: interrupted"


def main(arguments: Sequence[str] | None = None) -> int:
    with _leaving_on_interrupt():
        from vdcores._core import DeviceError, InputError
        from vdcores.cli.commands import dispatch
    try:
        _prepare_streams()
        try:
            return dispatch(sys.argv[1:] if arguments is None else arguments)
        finally:
            sys.stdout.flush()
    except (InputError, DeviceError, MemoryError) as error:
        notice(f"vdcores: error: {str(error) or 'out of memory'}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        notice(_INTERRUPTED)
        return 130
    except BrokenPipeError:  # the reader has all that it wants
        return 141
    except OSError as error:
        notice(f"vdcores: error: {error.filename or 'cannot write the output'}: {error.strerror}")
        return 1
    finally:
        _drop_what_cannot_be_written()


@contextmanager
def _leaving_on_interrupt() -> Iterator[None]:
    """An exception within an import can become any other, or a panic of native code."""

    def leave(*_: object) -> NoReturn:
        with suppress(OSError):
            os.write(2, f"{_INTERRUPTED}\n".encode())
        os._exit(130)

    if is_default := signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, leave)
    try:
        yield
    finally:
        if is_default:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _prepare_streams() -> None:
    """Python has None for a stream that was closed. Its stand-in also keeps a file from taking its number."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            access = os.O_WRONLY if name == "stderr" else os.O_RDONLY  # results must not vanish unnoticed
            os.dup2(os.open(os.devnull, access), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "w" if number else "r"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if isinstance(sys.stdin, io.TextIOWrapper):  # a line that is not text is then refused alone
        sys.stdin.reconfigure(errors="surrogateescape")


def _drop_what_cannot_be_written() -> None:
    """Python flushes once more at exit, and that must not fail too."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
