"""Token masks that hold a reply to a schema, a pattern or a grammar, or to calls of the given tools."""

import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, regex_to_lark
from llguidance.numpy import fill_next_token_bitmask
from numpy.typing import NDArray

from vdcores import sandbox
from vdcores._core import InputError, json_rule
from vdcores.assembler import TokenMask
from vdcores.formats import ReplyFormat
from vdcores.params import StructuredOutputsParams
from vdcores.tokenizer import Tokenizer
from vdcores.tools import TextFunction, ToolChoice

MAX_SCHEMA_BYTES = 256 * 1024
MAX_OPTIONAL_PROPERTIES = 1000  # of one object; they cost the square of their number
# Of the processor's time.
MAX_COMPILE_SECONDS = 0.4
_MASK_SECONDS, _MASK_RESERVE_SECONDS = 0.05, 0.5


class Grammar:
    """A compiled grammar, from which each choice of a request takes a mask of its own."""

    def __init__(self, matcher: LLMatcher, end_tokens: Sequence[int]) -> None:
        self._matcher = matcher
        self._reserve = _MASK_RESERVE_SECONDS
        self.end_tokens = end_tokens
        self.failure: InputError | None = None  # set when a mask is too costly to compute

    def mask(self) -> TokenMask:
        matcher = self._matcher.deep_copy()

        def fill(generated: list[int], allowed: NDArray[np.int32]) -> None:
            if not self.failure:
                start = time.thread_time()
                matcher.consume_tokens(generated)
                fill_next_token_bitmask(matcher, allowed[None])
                self._check(matcher, time.thread_time() - start)
            if self.failure:
                raise self.failure

        return fill

    def _check(self, matcher: LLMatcher, seconds: float) -> None:
        """The whole batch waits for each mask."""
        self._reserve = min(self._reserve + _MASK_SECONDS, _MASK_RESERVE_SECONDS) - seconds
        if matcher.is_error():
            self.failure = InputError(f"the grammar failed: {matcher.get_error():.300}")
        elif self._reserve < 0:
            self.failure = InputError(f"the grammar takes more than {1000 * _MASK_SECONDS:g} ms a token")


class _Trials:
    """Compiles grammars in another process, for a limited time in all."""

    def __init__(self) -> None:
        self._seconds = MAX_COMPILE_SECONDS

    def run(self, job: str, grammar: str) -> str:
        seconds, self._seconds = self._seconds, 0.0
        if seconds <= 0:
            raise sandbox.LimitError
        result, spent = sandbox.run(job, seconds, grammar)
        self._seconds = seconds - spent
        return result

    def fault(self, lark: str, answer: str = "") -> str:
        """Why the grammar cannot be used, or nothing."""
        if _most_optional_properties(lark) > MAX_OPTIONAL_PROPERTIES:
            return f"an object has more than {MAX_OPTIONAL_PROPERTIES} optional properties"
        try:
            return self.run("grammar_error", _joined(lark, answer)).partition("\n")[0]
        except sandbox.RenderError:
            return f"it takes more than {MAX_COMPILE_SECONDS:g} seconds or too much memory to compile"


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: list[int]) -> None:
        self._added = tokenizer.added
        try:
            self._vocabulary = LLTokenizer(tokenizer.definition, vocab_size, eos_tokens or None)
        except ValueError as error:
            raise InputError(f"this tokenizer does not support grammars: {error}") from None

    def compile(
        self, constraint: StructuredOutputsParams | None, tools: ToolChoice, expected: ReplyFormat
    ) -> Grammar:
        _check_size([constraint and vars(constraint), tools.functions])
        trials = _Trials()
        rule, answer = _answer(constraint, trials) if constraint else (None, "")
        lark = expected.lark(tools, rule, self._tag, lambda _: True)
        if fault := trials.fault(lark, answer):  # a tool that is not strict may do with a looser rule
            looser = expected.lark(tools, rule, self._tag, lambda part: not trials.fault(part))
            if looser != lark:
                lark, fault = looser, _Trials().fault(looser, answer)
        if not fault:
            matcher = sandbox.new_matcher(self._vocabulary, _joined(lark, answer))
            if not (fault := matcher.get_error().partition("\n")[0]):
                return Grammar(matcher, self._vocabulary.eos_tokens)
        has_grammar = any(isinstance(function, TextFunction) for function in tools.functions.values())
        subject = "structured_outputs" if answer else "a schema or grammar" if has_grammar else "the schema"
        raise InputError(f"{subject} cannot be enforced: {fault:.300}")

    def _tag(self, text: str) -> str:
        """A tag that the vocabulary has as a token is matched only as that token."""
        token = self._added.get(text)
        is_token = token is not None and self._vocabulary.is_special_token(token)
        return f"<[{token}]>" if is_token else json.dumps(text)


def _check_size(sources: object) -> None:
    try:
        size = len(json.dumps(sources))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a schema is not JSON: {error}") from None
    if size > MAX_SCHEMA_BYTES:
        raise InputError(f"the request's schemas and grammars exceed the limit of {MAX_SCHEMA_BYTES} bytes")


def _answer(constraint: StructuredOutputsParams, trials: _Trials) -> tuple[str, str]:
    """The expression for the reply's content, and the grammar of its own that this may name."""
    if constraint.regex is not None:
        return "@answer", f"start: /{regex_to_lark(constraint.regex, 'd')}/"
    if constraint.choice is not None:
        choices = (json.dumps(choice, ensure_ascii=False) for choice in constraint.choice)
        return "@answer", f"start: CHOICE\nCHOICE: {' | '.join(choices)}"
    if constraint.grammar is not None:
        try:
            return "@answer", trials.run("to_lark", constraint.grammar) or "\n"
        except sandbox.RenderError as error:
            raise InputError(f"structured_outputs.grammar cannot be read as Lark or GBNF: {error}") from None
    return json_rule(constraint.json if isinstance(constraint.json, dict) else {"type": "object"}), ""


def _joined(lark: str, answer: str) -> str:
    others = [{"name": "answer", "lark_grammar": answer}] if answer else []
    return json.dumps({"grammars": [{"lark_grammar": lark}, *others]}, ensure_ascii=False)


def _most_optional_properties(lark: str) -> int:
    counts = [0]

    def count(schema: dict[str, Any]) -> dict[str, Any]:
        properties, required = schema.get("properties"), schema.get("required")
        if isinstance(properties, dict):
            counts.append(len(properties) - (len(required) if isinstance(required, list) else 0))
        return schema

    for rule in re.finditer(r"%json (.*)", lark):
        with suppress(ValueError, RecursionError):  # the compiler says what is wrong
            json.JSONDecoder(object_hook=count).raw_decode(rule[1])
    return max(counts)
