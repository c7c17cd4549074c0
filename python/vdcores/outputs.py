"""What a request gives back, and the assembly of it from the engine's tokens."""

import time
from dataclasses import dataclass, field

from vdcores import _core
from vdcores.reply import Reply, ReplyParser
from vdcores.tokenizer import Detokenizer, StopStrings


@dataclass(frozen=True)
class Delta:
    """One token of choice `index`, and the text that it settles, which may be none."""

    index: int
    token_id: int
    logprob: float
    top_logprobs: list[tuple[int, float]]
    text: str
    reply: Reply
    finish_reason: str | None


@dataclass
class CompletionOutput:
    """One choice. `text` is all of it; `reply` splits that into content, thinking and calls."""

    index: int
    text: str = ""
    reply: Reply = field(default_factory=Reply)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    finish_reason: str | None = None
    ttft_ms: float = 0.0
    tpot_ms: float = 0.0


@dataclass
class RequestOutput:
    """A request's choices, or the `error` that it was refused or ended with."""

    prompt_token_ids: list[int]
    outputs: list[CompletionOutput] = field(default_factory=list)
    num_cached_tokens: int = 0
    error: Exception | None = None


@dataclass
class Assembler:
    """Passes one choice's tokens through detokenizing, stop strings and parsing, into `output`."""

    output: CompletionOutput
    detokenizer: Detokenizer | None
    stops: StopStrings
    parser: ReplyParser
    started: float = field(default_factory=time.perf_counter)

    def push(self, token: int, step: _core.Output) -> Delta:
        reason: str | None = step.finish_reason
        text = ""
        if self.detokenizer:
            text += self.detokenizer.push(token) if reason != "stop" else ""
            text += self.detokenizer.flush() if reason else ""
        text = self.stops.push(text, final=reason is not None)
        reason = "stop" if self.stops.hit else reason
        piece = self.parser.push(text, final=reason is not None)
        delta = Delta(self.output.index, token, step.logprob, step.top_logprobs, text, piece, reason)
        self._record(delta)
        return delta

    def _record(self, delta: Delta) -> None:
        output = self.output
        elapsed_ms = 1000 * (time.perf_counter() - self.started)
        if output.token_ids:
            output.tpot_ms = (elapsed_ms - output.ttft_ms) / len(output.token_ids)
        else:
            output.ttft_ms = elapsed_ms
        output.token_ids.append(delta.token_id)
        output.logprobs.append(delta.logprob)
        output.top_logprobs.append(delta.top_logprobs)
        output.text += delta.text
        output.reply.extend(delta.reply)
        output.finish_reason = delta.finish_reason
