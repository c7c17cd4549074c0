"""Time the engine's steps: runs vdcores-bench, with hub ids resolved."""

import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from vdcores import _core
from vdcores._core import InputError
from vdcores.hub import resolve_model
from vdcores.options import with_draft_resolved


def find_program() -> str:
    package = Path(_core.__file__).parent
    places = (package, package.parent.parent / "build", None)  # a wheel, a checkout, the PATH
    program = next(filter(None, (shutil.which("vdcores-bench", path=p) for p in places)), None)
    if not program:
        raise InputError(f"vdcores-bench is neither in {package} nor on the PATH")
    return program


def run(arguments: Sequence[str]) -> int:
    status = subprocess.call([find_program(), *resolve_models(arguments)])
    return 128 - status if status < 0 else status  # as a shell reports a signal


def resolve_models(arguments: Sequence[str]) -> list[str]:
    """Replaces each value of --model, and a draft, by its folder."""
    resolved, flag = [], ""
    for argument in arguments:
        value = argument
        if argument.startswith("-"):
            flag, equals, value = argument.partition("=")
            resolved.append(flag)
            if not equals:
                continue
        if flag == "--model":
            value = str(resolve_model(value))
        elif flag == "--speculative-config":
            value = with_draft_resolved(value)
        resolved.append(value)
    return resolved
