"""What the APIs' replies have in common."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from vdcores.model import Model, Request
from vdcores.outputs import Delta, RequestOutput
from vdcores.protocol import Object
from vdcores.server.encoding import Spellings, fragments


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def new_call_id(prefix: str = "call_") -> str:
    """OpenAI's and Anthropic's have 24 characters after the prefix."""
    return prefix + uuid.uuid4().hex[:24]


@dataclass(frozen=True)
class Exchange:
    """A request that the engine has taken. `results` grow as it runs, ahead of the deltas."""

    model: Model
    spellings: Spellings
    name: str  # of the model or adapter
    streaming: bool
    requests: Sequence[Request]
    results: Sequence[RequestOutput]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(result.prompt_token_ids) for result in self.results)

    @property
    def cached_tokens(self) -> int:
        return sum(result.num_cached_tokens for result in self.results)

    @property
    def generated_tokens(self) -> int:
        return sum(len(output.token_ids) for result in self.results for output in result.outputs)


class Answer:
    """Takes every delta in turn. Then `end` gives the last events of a stream, or `whole` the reply."""

    last_line = ""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._created = int(time.time())

    def needs_prompt(self, position: int) -> bool:
        """Whether `take_prompt`, which is slow, must come before this request's next delta."""
        return False

    def take_prompt(self, position: int) -> None:
        raise NotImplementedError

    def push(self, position: int, delta: Delta) -> Iterable[Object]:
        raise NotImplementedError

    def end(self) -> Iterable[Object]:
        raise NotImplementedError

    def fail(self, error: Exception) -> Iterable[Object]:
        raise NotImplementedError

    def whole(self) -> Object:
        raise NotImplementedError

    def frame(self, event: Object) -> Iterator[str]:
        yield f"event: {event['type']}\ndata: "
        yield from fragments(event)
        yield "\n\n"
