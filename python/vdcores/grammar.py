"""Token masks that hold a reply to a JSON schema, or to calls of the given tools."""

import json
from collections.abc import Callable, Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask
from numpy.typing import NDArray

from vdcores._core import InputError
from vdcores.formats import ReplyFormat
from vdcores.formats.rules import json_rule
from vdcores.params import StructuredOutputsParams
from vdcores.tokenizer import Tokenizer
from vdcores.tools import ToolChoice

MAX_SCHEMA_BYTES = 256 * 1024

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

    def compile(
        self, constraint: StructuredOutputsParams | None, tools: ToolChoice, expected: ReplyFormat
    ) -> Grammar:
        schema = constraint and ({"type": "object"} if constraint.json_object else constraint.json)
        if constraint and not isinstance(schema, dict):
            raise InputError("structured_outputs takes only json or json_object")
        if len(json.dumps([schema, tools.functions])) > MAX_SCHEMA_BYTES:
            raise InputError(f"the request's schemas exceed the limit of {MAX_SCHEMA_BYTES} bytes")
        answer = None if schema is None else json_rule(schema)
        lark = expected.lark(tools, answer, self._tag, lambda rules: not LLMatcher.validate_grammar(rules))
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, lark, log_level=0, limits=limits)
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise InputError(f"the schema cannot be enforced: {cause:.300}")
        return Grammar(matcher, self._vocabulary.eos_tokens)

    def _tag(self, text: str) -> str:
        """A tag that the vocabulary has as a token is matched only as that token."""
        token = self._added.get(text)
        is_token = token is not None and self._vocabulary.is_special_token(token)
        return f"<[{token}]>" if is_token else json.dumps(text)
