"""Token masks that hold a reply to a JSON schema, or to calls of the given tools."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask
from numpy.typing import NDArray

from vdcores._core import InputError
from vdcores.reply import THINK_CLOSE, THINK_OPEN, ReplyFormat, ToolFormat
from vdcores.tokenizer import Tokenizer
from vdcores.tools import ToolChoice

MAX_SCHEMA_BYTES = 256 * 1024
_ANY = "(?s:.*)"
_SPACE = r"/\n{1,2}/?"
# With free white space, a model that would rather say something else pads forever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

TokenMask = Callable[[list[int], NDArray[np.int32]], None]


class Grammar:
    """A compiled grammar, from which each choice of a request takes a mask of its own."""

    def __init__(self, matcher: LLMatcher, end_tokens: Sequence[int]) -> None:
        self._matcher = matcher
        self.end_tokens = end_tokens
        self.failure: InputError | None = None  # set when a mask is too costly to compute

    def mask(self) -> TokenMask:
        matcher = self._matcher.deep_copy()

        def fill(generated: list[int], allowed: NDArray[np.int32]) -> None:
            matcher.consume_tokens(generated)
            fill_next_token_bitmask(matcher, allowed[None])
            if matcher.is_error():
                self.failure = InputError(f"the grammar failed: {matcher.get_error():.300}")
                raise self.failure

        return fill


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: list[int]) -> None:
        self._added = tokenizer.added
        try:
            self._vocabulary = LLTokenizer(tokenizer.definition, vocab_size, eos_tokens or None)
        except ValueError as error:
            raise InputError(f"this tokenizer does not support grammars: {error}") from None

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.decode_bytes([token])

    def compile(self, schema: Mapping[str, Any] | None, tools: ToolChoice, expected: ReplyFormat) -> Grammar:
        if len(json.dumps([schema, tools.functions])) > MAX_SCHEMA_BYTES:
            raise InputError(f"the request's schemas exceed the limit of {MAX_SCHEMA_BYTES} bytes")
        thought = f"THOUGHT {self._tag(THINK_CLOSE)} {_SPACE}"
        if expected.starts_thinking:
            start = thought
        else:
            start = f"({self._tag(THINK_OPEN)} {thought})?" if expected.may_think else ""
        rules = [
            f"start: {start} reply",
            f"THOUGHT: {_text_without(THINK_CLOSE)}",
            *self._reply_rules(schema, tools, expected.tool_format),
        ]
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, "\n".join(rules), log_level=0, limits=limits)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise InputError(f"the schema cannot be enforced: {cause:.300}")
        return Grammar(matcher, self._vocabulary.eos_tokens)

    def _reply_rules(
        self, schema: Mapping[str, Any] | None, tools: ToolChoice, form: ToolFormat
    ) -> list[str]:
        if schema is not None:
            content = _json(schema)
        elif form.open:
            content = _text_without(form.open)
        else:  # a bare call is told from text by its first character
            content = f"/([^{{]{_ANY})?/"
        rules = ["content: " + ("CONTENT\nCONTENT: " if schema is None else "") + content]
        if not tools.functions:
            return ["reply: content", *rules]
        if tools.required:
            reply = "calls"
        else:
            reply = "content calls?" if form.open and schema is None else "content | calls"
        between = '"\\n"' if form.open else '"; "'
        call = f'{self._tag(form.open)} "\\n" body "\\n" {self._tag(form.close)}'
        bodies = []
        for i, (name, function) in enumerate(tools.functions.items()):
            head = f'"name": {json.dumps(name, ensure_ascii=False)}, "{form.arguments_key}":'
            bodies.append(f'"{{" {json.dumps(head)} " " arguments{i} "}}"')
            rules.append(f"arguments{i}: {_arguments(function, tools.required)}")
        return [
            f"reply: {reply}",
            f"calls: call ({between} call)*" if tools.parallel else "calls: call",
            f"call: {call if form.open else 'body'}",
            f"body: {' | '.join(bodies)}",
            *rules,
        ]

    def _tag(self, text: str) -> str:
        """A tag that the vocabulary has as a token is matched only as that token."""
        token = self._added.get(text)
        is_token = token is not None and self._vocabulary.is_special_token(token)
        return f"<[{token}]>" if is_token else json.dumps(text)


def _text_without(tag: str) -> str:
    pattern = re.escape(tag).replace("/", r"\/")
    return f"/{_ANY}/ & ~/{_ANY}{pattern}{_ANY}/"


def _json(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def _arguments(function: Mapping[str, Any], required: bool) -> str:
    """A call that is neither required nor strict is not refused for a schema too rich to enforce."""
    rule = _json({"type": "object", **(function.get("parameters") or {"maxProperties": 0})})
    if required or function.get("strict") or not LLMatcher.validate_grammar(f"start: {rule}"):
        return rule
    return _json({"type": "object"})
