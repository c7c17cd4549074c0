"""The progress bar of the kernels' compiler."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NoReturn

from tqdm import tqdm


@contextmanager
def compile_progress() -> Iterator[Callable[[int, int], None]]:
    """Shows nothing unless something is compiled; then a line, and on a terminal a bar."""
    with ExitStack() as stack:

        @cache
        def bar(total: int) -> "tqdm[NoReturn]":
            tqdm.write(f"Compiling {total} GPU kernels. Later starts take them from the cache.", sys.stderr)
            return stack.enter_context(tqdm(desc="Compiling", total=total, leave=False, disable=None))

        def on_compile(done: int, total: int) -> None:
            bar(total).update(done - bar(total).n)

        yield on_compile
