"""vLLM's interface for a program that adds requests and runs the steps itself."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any, Self

from vdcores._core import InputError
from vdcores.cli.flags import add_model_flags
from vdcores.inputs import AnyPrompt
from vdcores.llm import Adapter, BaseLLM
from vdcores.model import Job, Request
from vdcores.outputs import Delta, RequestOutput
from vdcores.params import SamplingParams


class EngineArgs(Namespace):
    """A `model`, and `LLM`'s options as attributes."""

    def __init__(self, model: str | Path, **options: Any) -> None:
        super().__init__(model=model, **options)

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        """Adds flags whose values `LLM` takes as keywords."""
        parser.add_argument("--model", help="a Hugging Face folder or hub id")
        add_model_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls, flags: Namespace) -> Self:
        names = vars(cls.add_cli_args(ArgumentParser()).parse_args([]))
        return cls(**{name: getattr(flags, name) for name in names if hasattr(flags, name)})


class LLMEngine(BaseLLM):
    """It is for one thread at a time."""

    def __init__(self, model: str | Path, **options: Any) -> None:
        super().__init__(model, **options)
        self._running: dict[str, tuple[Job, Request, Adapter]] = {}
        self._advanced: dict[str, None] = {}  # in order

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def add_request(
        self, request_id: str, prompt: AnyPrompt, params: SamplingParams, *, lora_request: Adapter = None
    ) -> None:
        if request_id in self._running:
            raise InputError(f"request_id {request_id!r:.60} is in use")

        def note(_: Delta | Exception) -> None:
            self._advanced[request_id] = None

        request = self._prepare(prompt, params, lora_request, None)
        job = self._model.start(request, note)
        job.result.request_id = request_id
        self._running[request_id] = job, request, lora_request

    def abort_request(self, request_ids: str | list[str]) -> None:
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            if entry := self._running.pop(request_id, None):
                self._model.cancel(entry[0])

    def get_num_unfinished_requests(self) -> int:
        return len(self._running)

    def has_unfinished_requests(self) -> bool:
        return bool(self._running)

    def step(self) -> list[RequestOutput]:
        """The results so far of the requests that have advanced. One that has failed holds its `error`."""
        if self._model.engine.has_work():
            self._model.deliver(self._model.engine.step())
        advanced, self._advanced = self._advanced, {}
        results = []
        for request_id in advanced:
            job, request, adapter = self._running[request_id]
            for assembler in job.choices.values():
                assembler.publish()
            self._complete(job.result, request, adapter)
            results.append(job.result)
            if job.result.finished:
                del self._running[request_id]
        return results
