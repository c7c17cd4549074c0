"""Reads text and JSON files as editors and shells save them."""

import codecs
import json
import sys
from pathlib import Path
from typing import Any, NoReturn

from vdcores._core import InputError

LONG_JSON = 1 << 17  # takes milliseconds to parse
# UTF-32 comes first: its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Text holds no NUL, so these are the high bytes of UTF-16 saved without its mark.
    if 8 * data.count(0) > len(data):
        return "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    return "utf-8"


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with LF line ends. `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
        text = data.decode(_encoding(data))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def parse_object(text: str | bytes, source: str) -> dict[str, Any]:
    """A JSON object, less its null members: null means absent."""
    # The parser holds the GIL throughout, unless it has Python code to call.
    hooks: Any = {"parse_int": lambda n: int(n), "object_hook": lambda o: o} if len(text) > LONG_JSON else {}
    try:
        value = json.loads(text, parse_constant=_refuse_constant, **hooks)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{source} must be a JSON object")
    return without_nulls(value)


def without_nulls(members: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}


def read_checkpoint_text(path: Path) -> str:
    text = read_text(path)
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
    return text


def read_config(path: Path) -> dict[str, Any]:
    """The settings in an optional JSON file of a checkpoint."""
    return parse_object(read_checkpoint_text(path), str(path)) if path.exists() else {}
