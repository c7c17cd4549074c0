"""Turns the engine's tokens into a choice's deltas and its output."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from vdcores import _core
from vdcores.formats import ReplyFormat, ReplyParser
from vdcores.outputs import CompletionOutput, Delta
from vdcores.params import SamplingParams
from vdcores.reply import Reply
from vdcores.tokenizer import Detokenizer, Tokenizer

TokenMask = Callable[[list[int], Any], None]  # it sets bits in an array of int32


class TextPlan:
    """How a request's tokens become text. `expected` is None when that continues the prompt.

    In a chat a stop string applies to the answer alone, unless it holds a tag or a special token.
    """

    def __init__(
        self, tokenizer: Tokenizer | None, params: SamplingParams, expected: ReplyFormat | None
    ) -> None:
        self.tokenizer, self.params = tokenizer, params
        self.expected = expected or ReplyFormat(continues=True)
        special, tags = tokenizer.special if tokenizer else {}, self.expected.tool_format.tags
        self.hidden = {
            i: text for text, i in special.items() if text not in tags and params.skip_special_tokens
        }
        stops = params.stop or ()
        self.answer_stops = [s for s in stops if expected and not any(t in s for t in (*tags, *special))]
        others = [stop for stop in stops if stop not in self.answer_stops]
        self.stops = _core.StopList(others, list(self.hidden.values()), params.include_stop_str_in_output)
        _ = self.expected.native  # here, since choices start on the event loop

    def within_budget(self, mask: TokenMask | None) -> TokenMask | None:
        """A choice's mask, which also ends the thinking at `thinking_token_budget`."""
        tokens, tokenizer, native = self.params.thinking_token_budget, self.tokenizer, self.expected.native
        can_think = self.expected.may_think or self.expected.starts_thinking
        if tokens is None or tokens < 0 or not can_think or not tokenizer:
            return mask
        budget = _core.ThinkingBudget(native, tokens, tokenizer.encode(native.end_of_thinking, False))

        def fill(generated: list[int], allowed: Any) -> None:
            if mask:
                mask(generated, allowed)
            else:
                allowed.fill(-1)
            budget.follow([(t, tokenizer.token_bytes(t)) for t in generated if t not in self.hidden], allowed)

        return fill


class Assembler:
    """Passes one choice's tokens through detokenizing, stop strings and parsing, into `output`."""

    def __init__(self, output: CompletionOutput, plan: TextPlan, prompt: Sequence[int]) -> None:
        self.output, self._plan = output, plan
        context = prompt if plan.expected.continues else ()
        self._detokenizer = plan.tokenizer and Detokenizer(plan.tokenizer, plan.hidden.keys(), context)
        self._stops = _core.StopStrings(plan.stops)
        self._parser = ReplyParser(plan.expected, plan.answer_stops, plan.params.include_stop_str_in_output)
        self._started = time.perf_counter()
        self._unpublished: tuple[list[str], ...] = ([], [], [])  # text, content and reasoning

    def push(self, step: _core.Output) -> Delta:
        params, token = self._plan.params, step.token
        reason: str | None = step.finish_reason
        may_stop = len(self.output.token_ids) >= (params.min_tokens or 0)
        is_shown = reason != "stop" or params.include_stop_str_in_output
        hidden = "" if token is None else self._plan.hidden.get(token, "")
        text = self._stops.push(self._text(token, is_shown, bool(reason)), bool(reason), may_stop, hidden)
        text, reply, pieces = self._parser.push(text, bool(reason or self._stops.hit), may_stop)
        cause: str | int | None = self._parser.reader.hit or self._stops.hit or None
        if cause:
            reason = "stop"
        elif reason == "stop" and token in (params.stop_token_ids or ()):
            cause = token
        delta = Delta(
            self.output.index, token, step.logprob, step.top_logprobs, text, reply, reason, cause, pieces
        )
        self._record(delta)
        return delta

    def publish(self) -> None:
        """Brings the output's text up to date. Doing so for each token would take quadratic time."""
        text, content, reasoning = map("".join, self._unpublished)
        self._unpublished = ([], [], [])
        self.output.text += text
        self.output.reply.extend(Reply(content, reasoning))

    def _text(self, token: int | None, is_shown: bool, is_last: bool) -> str:
        if not self._detokenizer or token is None:
            return ""
        text = self._detokenizer.push(token) if is_shown else ""
        return text + self._detokenizer.flush() if is_last else text

    def _record(self, delta: Delta) -> None:
        output = self.output
        elapsed_ms = 1000 * (time.perf_counter() - self._started)
        if output.token_ids:
            output.tpot_ms = (elapsed_ms - output.ttft_ms) / len(output.token_ids)
        else:
            output.ttft_ms = elapsed_ms
        if delta.token_id is not None:
            output.token_ids.append(delta.token_id)
            output.logprobs.append(delta.logprob)
            output.top_logprobs.append(delta.top_logprobs)
            output.cumulative_logprob += delta.logprob
        texts, contents, reasonings = self._unpublished
        texts.append(delta.text)
        contents.append(delta.reply.content)
        reasonings.append(delta.reply.reasoning)
        output.reply.tool_calls += delta.reply.tool_calls
        output.finish_reason, output.stop_reason = delta.finish_reason, delta.stop_reason
