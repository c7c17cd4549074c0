"""What the kernels' compiler needs from Python: the place of NVIDIA's wheel, and a progress bar."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from typing import NoReturn


def offer_nvrtc() -> None:
    """Through the environment, so that vdcores-bench finds it too."""
    if (nvidia := find_spec("nvidia")) and (roots := nvidia.submodule_search_locations):
        folders = [f"{root}/{wheel}/lib" for root in roots for wheel in ("cu13", "cuda_nvrtc")]
        os.environ.setdefault("VDCORES_NVRTC_PATH", os.pathsep.join(folders))


@contextmanager
def compile_progress() -> Iterator[Callable[[int, int], None]]:
    """Shows nothing unless something is compiled; then a line, and on a terminal a bar."""
    from tqdm import tqdm  # not while the command starts

    with ExitStack() as stack:

        @cache
        def bar(total: int) -> "tqdm[NoReturn]":
            tqdm.write(f"Compiling {total} GPU kernels. Later starts take them from the cache.", sys.stderr)
            return stack.enter_context(tqdm(desc="Compiling", total=total, leave=False, disable=None))

        def on_compile(done: int, total: int) -> None:
            bar(total).update(done - bar(total).n)

        yield on_compile
