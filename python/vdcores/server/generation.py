"""Takes a request from the queue's door to its last token."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from vdcores._core import InputError
from vdcores.model import Model
from vdcores.protocol import Conversation, Generate, Prompts
from vdcores.server.answers import Answer, Exchange
from vdcores.server.calls import Call, Lanes
from vdcores.server.encoding import Spellings
from vdcores.server.errors import Refusal
from vdcores.server.metrics import Metrics
from vdcores.server.settings import Settings
from vdcores.server.transport import send_stream, send_whole
from vdcores.streams import AsyncRunner

Plan = tuple[Generate, Conversation | Prompts, Callable[[Exchange], Answer]]


class Generator:
    def __init__(self, runner: AsyncRunner, settings: Settings, lanes: Lanes, metrics: Metrics) -> None:
        self._runner, self._settings, self._lanes, self._metrics = runner, settings, lanes, metrics
        self._model: Model = runner.model
        self._spellings = Spellings(runner.model)
        self._admitted = 0  # sequences, from a request's arrival to the end of its response

    def adapter(self, name: str) -> str | None:
        """The adapter that a request's `model` names, or None for the base model."""
        if name in ("", self._settings.model_name, *self._settings.other_names):
            return None
        if name not in self._model.engine.adapters():
            message = f"the model {name!r:.100} does not exist; see /v1/models"
            raise Refusal(404, message, code="model_not_found", param="model")
        return name

    async def answer(self, call: Call, read: Callable[[], Plan]) -> None:
        with self._admit(1):
            body, task, make_answer = await self._lanes.run(True, read) if call.is_large else read()
            prepare = partial(task.prepare, self._model, self.adapter(body.model))
            requests = await self._lanes.run(call.is_large or task.has_grammar, prepare)
        name = body.model or self._settings.model_name
        with self._admit(len(requests) * requests[0].params.n):
            stream = self._runner.start(requests)
            exchange = Exchange(self._model, self._spellings, name, body.stream, requests, stream.results)
            try:
                await (send_stream if body.stream else send_whole)(call.send, stream, make_answer(exchange))
            finally:
                stream.cancel()
                for result in stream.results:
                    self._metrics.record(result)
                call.note(prompt=exchange.prompt_tokens, cached=exchange.cached_tokens)
                call.note(generated=exchange.generated_tokens)
                if any(result.error for result in stream.results):
                    call.note(reply="failed")

    @contextmanager
    def _admit(self, sequences: int) -> Iterator[None]:
        room = self._model.info.max_num_seqs + self._settings.max_queue
        if sequences > room:
            raise InputError(f"the request has {sequences} sequences, and the batch and queue hold {room}")
        if self._admitted + sequences > room:
            message = f"the queue of {self._settings.max_queue} sequences is full; try again soon"
            raise Refusal(429, message, headers={"retry-after": "1"})
        self._admitted += sequences
        try:
            yield
        finally:
            self._admitted -= sequences
