"""Print a step's program, with its bytes and balance, for any named machine."""

from argparse import ArgumentParser, Namespace

from vdcores import _core
from vdcores.cli.step import add_step_flags, list_of, step_options, within
from vdcores.hub import resolve_config
from vdcores.terminal import printable


def add_flags(parser: ArgumentParser) -> None:
    add_step_flags(parser)
    parser.add_argument(
        "--machine", default="h100", metavar="NAME", help="a card such as rtx-pro-6000 (h100)"
    )
    cores = parser.add_mutually_exclusive_group()
    cores.add_argument("--core", **list_of(within(0, 2**20)), help="the cores to list, such as 0,131 (0)")
    cores.add_argument("--all-cores", action="store_true", help="lists every core")
    parser.add_argument("--graph", action="store_true", help="lists the fused graph instead")
    parser.add_argument("--save-schedule", metavar="FILE", help="writes the schedule to this file")


def run(flags: Namespace) -> int:
    step = step_options(flags)
    cores = [] if flags.all_cores else [core for word in flags.core or [[0]] for core in word]
    model = str(resolve_config(flags.model))
    text = _core.inspect_model(model, machine=flags.machine, cores=cores, graph=flags.graph, **step)
    print(printable(text), end="")
    if flags.save_schedule:
        _core.save_schedule(flags.schedule, flags.save_schedule)
    return 0
