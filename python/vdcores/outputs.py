"""What a request gives back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vdcores.reply import Piece, Reply

if TYPE_CHECKING:
    from vdcores.inputs import LoRARequest
    from vdcores.logprobs import Logprob

Top = list[tuple[int, float]]  # the likeliest tokens, with their logprobs


@dataclass(frozen=True)
class Delta:
    """One token of choice `index`, and the text that it settles, which may be none.

    Only a request for no tokens gets a delta without one.
    """

    index: int
    token_id: int | None
    logprob: float
    top_logprobs: Top
    text: str
    reply: Reply
    finish_reason: str | None
    stop_reason: str | int | None = None
    pieces: Sequence[Piece] = ()


@dataclass
class CompletionOutput:
    """One choice. `text` is all of it; `reply` splits that into content, thinking and calls."""

    index: int
    text: str = ""
    reply: Reply = field(default_factory=Reply)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[Top] = field(default_factory=list)
    finish_reason: str | None = None
    ttft_ms: float = 0.0
    tpot_ms: float = 0.0
    stop_reason: str | int | None = None  # the request's stop string or token that ended it
    cumulative_logprob: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """A request's choices, or the `error` that it was refused or ended with."""

    prompt_token_ids: list[int]
    outputs: list[CompletionOutput] = field(default_factory=list)
    num_cached_tokens: int = 0
    error: Exception | None = None
    request_id: str = ""
    prompt: str | None = None
    prompt_logprobs: "list[dict[int, Logprob] | None] | None" = None
    lora_request: "LoRARequest | None" = None
    finished: bool = False
    # As the engine gives them, for each token of the prompt but the first: logprob, rank and alternatives.
    prompt_scores: Iterable[tuple[float, int, Top]] = field(default=(), repr=False)
