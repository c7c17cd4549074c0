"""Writes the rules of a grammar in llguidance's Lark syntax."""

import json
import re
import time
from collections.abc import Callable, Sequence

from vdcores.formats.schemas import Schema, Unenforceable, refuse_keywords

ANY = "(?s:.*)"
MAX_SECONDS = 0.2  # of the processor's time; references can multiply the rules of a small schema
# With free white space, a model that would rather say something else pads forever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: Schema) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def text_without(*tags: str) -> str:
    pattern = "|".join(re.escape(tag).replace("/", r"\/") for tag in tags)
    return f"/{ANY}/ & ~/{ANY}({pattern}){ANY}/"


def string_terminal(schema: Schema, *end: str) -> str:
    """A string that is not quoted, so that all it cannot hold is what would end it."""
    refuse_keywords(schema)
    terms = [text_without(*end)]
    if "minLength" in schema or "maxLength" in schema:
        terms.append(f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/")
    if pattern := schema.get("pattern"):
        before, after = ("" if pattern[0] == "^" else ANY), ("" if pattern[-1] == "$" else ANY)
        body = pattern.removeprefix("^").removesuffix("$").replace("\n", r"\n")
        escaped = re.sub(r"(\\.)|/", lambda match: match[1] or r"\/", body)
        terms.append(f"/{before}({escaped}){after}/")
    return " & ".join(terms)


class Rules:
    """`tag` gives the expression for one of `tags`, which the vocabulary may hold as a token."""

    def __init__(self, tags: Sequence[str], tag: Callable[[str], str], prefix: str = "r") -> None:
        self._tags, self._tag, self._prefix = tags, tag, prefix
        self._splitter = re.compile(f"({'|'.join(map(re.escape, tags))})")
        self._names: dict[object, str] = {}
        self._deadline, self._is_fork = time.thread_time() + MAX_SECONDS, False
        self.lines: list[str] = []

    def fork(self) -> "Rules":
        """Rules for a client's schema, with names of their own so that they may be thrown away."""
        fork = Rules(self._tags, self._tag, self._name(object()) + "_")
        fork._deadline, fork._is_fork = self._deadline, True
        return fork

    def literal(self, text: str) -> str:
        parts = filter(None, self._splitter.split(text))
        return " ".join(self._tag(part) if part in self._tags else json.dumps(part) for part in parts)

    def rule(self, body: str) -> str:
        return self.recursive(body, lambda: body)

    def recursive(self, key: object, body: Callable[[], str]) -> str:
        """The rule for `key`, whose body may ask for it again."""
        if self._is_fork and time.thread_time() > self._deadline:
            raise Unenforceable(f"it takes more than {MAX_SECONDS:g} seconds to compile")
        if key not in self._names:
            name = self._name(key)
            self.lines.append(f"{name}: {body()}")
        return self._names[key]

    def terminal(self, body: str) -> str:
        if (key := ("terminal", body)) not in self._names:
            self.lines.append(f"{self._name(key).upper()}: {body}")
        return self._names[key].upper()

    def _name(self, key: object) -> str:
        return self._names.setdefault(key, f"{self._prefix}{len(self._names)}")
