"""Reads text and JSON files as editors and shells save them."""

import json
import sys
from pathlib import Path
from typing import Any, NoReturn

import webencodings  # type: ignore[import-untyped]

from vdcores._core import InputError

LONG_JSON = 1 << 17  # takes milliseconds to parse
_SAVE = "save the file as UTF-8"


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, or a UTF-16 one with its byte-order mark, with LF line ends.

    `-` is standard input.
    """
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise InputError(f"{path}: line {line} is not {error.encoding.upper()}; {_SAVE}") from None
    if "\0" in text:
        raise InputError(
            f"{path} holds NUL characters, so it is damaged, UTF-32, "
            f"or UTF-16 without a byte-order mark; {_SAVE}"
        )
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def parse_object(
    text: str | bytes, source: str, *, keep_nulls: bool = False, allow_nan: bool = False
) -> dict[str, Any]:
    """A JSON object, less its null members: null means absent."""
    # The parser holds the GIL throughout, unless it has Python code to call.
    yielding = {"parse_int": lambda n: int(n), "parse_float": lambda n: float(n), "object_hook": lambda o: o}
    hooks: Any = yielding if len(text) > LONG_JSON else {}
    try:
        value = json.loads(text, parse_constant=None if allow_nan else _refuse_constant, **hooks)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{source} must be a JSON object")
    return value if keep_nulls else without_nulls(value)


def without_nulls(members: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}


def read_checkpoint_text(path: Path) -> str:
    text = read_text(path)
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
    return text


def read_config(path: Path) -> dict[str, Any]:
    """The settings in an optional JSON file of a checkpoint. Python writes Infinity and NaN there."""
    return parse_object(read_checkpoint_text(path), str(path), allow_nan=True) if path.exists() else {}
