"""The `vdcores` command. See docs/cli.md."""

import io
import os
import sys
from collections.abc import Sequence

from vdcores._core import DeviceError, InputError
from vdcores.cli import bench, chat, compile, generate, inspect, serve, trace, verify
from vdcores.cli.flags import make_parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if isinstance(sys.stdin, io.TextIOWrapper):  # a line that is not text is then refused alone
        sys.stdin.reconfigure(errors="surrogateescape")
    commands = {"generate": generate, "chat": chat, "serve": serve, "verify": verify, "compile": compile}
    native = {"bench": bench, "inspect": inspect, "trace": trace}  # vdcores-bench has their flags
    try:
        if arguments and arguments[0] in native:
            return bench.run(arguments[1:] if arguments[0] == "bench" else arguments)
        flags = make_parser(commands | native).parse_args(arguments)
        status: int = commands[flags.command].run(flags)
        sys.stdout.flush()
        return status
    except (InputError, DeviceError, MemoryError) as error:
        print(f"vdcores: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # Python flushes once more at exit, and that must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
