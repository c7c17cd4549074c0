"""Reads a reply as it arrives, the same way however it is cut up, and in linear time.

A format is written as if it had the whole text: each step is a generator that yields when it needs more.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

from vdcores.reply import Piece, Reply, ToolCall
from vdcores.stops import find_start, find_whole

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], object]
_SPACE = re.compile(r"\s{0,64}")  # bounded, because it is scanned again with each token


class MalformedCall(Exception):
    pass


class Stopped(Exception):
    """The content has reached the stop string that this holds."""


def _refuse(_: str) -> NoReturn:
    raise ValueError


def parse_json(text: str) -> Any:
    """Raises MalformedCall for what is not JSON. Numbers keep only their type."""
    try:
        return json.loads(text, parse_int=lambda _: 0, parse_float=lambda _: 0.5, parse_constant=_refuse)
    except (ValueError, RecursionError):
        raise MalformedCall from None


class Reader:
    """Holds the text that is not yet read, and what has been made of the rest since the last `collect`."""

    def __init__(
        self, functions: Mapping[str, Mapping[str, Any]], stops: Sequence[str], inclusive: bool
    ) -> None:
        self.functions = functions
        self.text, self.ended, self.may_stop = "", False, True
        self._stops, self._inclusive = tuple(stops), inclusive
        self._read: list[str] = []
        self._reply, self._pieces = Reply(), list[Piece]()
        self._space: list[str] = []  # white space, which is dropped if a tag follows
        self._has_content, self._gap = False, ""  # what goes between content and more of it
        self._call_text: list[str] | None = None  # as written, in case it proves not to be a call
        self._name: str | None = None
        self._arguments: list[str] = []

    def collect(self) -> tuple[str, Reply, list[Piece]]:
        result = "".join(self._read), self._reply, self._pieces
        self._read, self._reply, self._pieces = [], Reply(), []
        return result

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        self._read.append(taken)
        if self._call_text is not None:
            self._call_text.append(taken)
        return taken

    def peek(self, *options: str, spaced: bool = True) -> Step[str]:
        """The option that comes next, after any white space; or none."""
        while True:
            head = self.text[self._leading_space() if spaced else 0 :]
            found = next(filter(head.startswith, options), "")
            if found or self.ended or not any(option.startswith(head) for option in options):
                return found
            yield

    def accept(self, *options: str, spaced: bool = True) -> Step[str]:
        if found := (yield from self.peek(*options, spaced=spaced)):
            self.take((self._leading_space() if spaced else 0) + len(found))
        return found

    def expect(self, *options: str) -> Step[str]:
        if not (found := (yield from self.accept(*options))):
            raise MalformedCall
        return found

    def close(self, tag: str) -> Step[None]:
        """Reads a tag that may be missing, or cut off by the reply's end."""
        if not (yield from self.accept(tag)) and self.ended and tag.startswith(self.text.lstrip()):
            self.take(len(self.text))

    def skip(self, characters: str) -> Step[None]:
        while True:
            self.take(len(self.text) - len(self.text.lstrip(characters)))
            if self.text or self.ended:
                return
            yield

    def character(self) -> Step[str]:
        while not self.text and not self.ended:
            yield
        return self.take(1)

    def until(self, markers: Sequence[str], sink: Sink, stops: Sequence[str] = ()) -> Step[str]:
        """Passes text on up to a marker, which it returns unread; or up to the end."""
        watched = (*markers, *stops)
        while True:
            at, found = find_whole(self.text, watched if self.may_stop else markers)
            if not found and not self.ended:
                at = find_start(self.text, watched)
            if at:
                sink(self.take(at))
            if found or self.ended:
                return found
            yield

    def through(self, markers: Sequence[str], sink: Sink) -> Step[str]:
        """As `until`, within a call: it reads the marker too, and there must be one."""
        if not (found := (yield from self.until(markers, sink))):
            raise MalformedCall
        return self.take(len(found))

    def prose(self, kind: Literal["reasoning", "content"], markers: Sequence[str]) -> Step[str]:
        """As `until`, for thinking or content. Stop strings apply only to content."""

        def sink(text: str) -> None:
            if words := text.rstrip() if markers else text:
                self._say(kind, words)
            self._space.append(text[len(words) :])

        found = yield from self.until(markers, sink, self._stops if kind == "content" else ())
        if found not in markers:
            self._say(kind, self.take(len(found)) if self._inclusive else "")
            if found:
                raise Stopped(found)
        return found

    def drop_space(self) -> None:
        """Before a tag. It comes back between the words on the two sides, if there are any."""
        if self._has_content:
            self._gap = self._gap or "".join(self._space) or "\n"
        self._space = []

    def skip_line_ends(self) -> Step[None]:
        """After a tag. The next line keeps its indentation."""
        yield from self.skip(" ")
        yield from self.skip("\n")

    def calls(self, read: Step[None]) -> Step[bool]:
        """Runs a step that reads calls. What proves not to be a call is content, and gives False."""
        self._call_text, self._name = [], None
        try:
            yield from read
            return True
        except MalformedCall:
            text = "".join(self._call_text)
            if self._name is None:
                self._say("content", text)
            else:  # the pieces have carried it as a call already
                self._reply.content += self._gap + "".join(self._space) + text
                self._gap, self._space = "", []
            return False
        finally:
            self._call_text = None

    def begin_call(self, name: str) -> None:
        self._name, self._arguments = name, []
        self._pieces.append(Piece("call", name))

    def add_arguments(self, text: str) -> None:
        self._arguments.append(text)
        self._add(Piece("arguments", text))

    def add_string_part(self, text: str) -> None:
        self.add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def end_call(self) -> None:
        arguments = "".join(self._arguments)
        if self._name is None or not isinstance(parse_json(arguments), dict):
            raise MalformedCall
        self._reply.tool_calls.append(ToolCall(self._name, arguments))
        self._call_text, self._name = [], None
        self.drop_space()

    def _leading_space(self) -> int:
        return len(_SPACE.findall(self.text[:64])[0])

    def _say(self, kind: Literal["reasoning", "content"], text: str) -> None:
        gap = ""
        if kind == "content" and text:
            gap, self._gap, self._has_content = self._gap, "", True
        text, self._space = gap + "".join(self._space) + text, []
        setattr(self._reply, kind, getattr(self._reply, kind) + text)
        self._add(Piece(kind, text))

    def _add(self, piece: Piece) -> None:
        if self._pieces and self._pieces[-1].kind == piece.kind:
            piece = Piece(piece.kind, self._pieces.pop().text + piece.text)
        if piece.text:
            self._pieces.append(piece)
