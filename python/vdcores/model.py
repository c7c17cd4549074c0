"""A loaded checkpoint: the engine, and the requests that are in it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vdcores import _core
from vdcores._core import DeviceError, InputError
from vdcores.assembler import Assembler
from vdcores.family import load_named_families
from vdcores.generation_config import GenerationConfig
from vdcores.hub import resolve_adapter, resolve_model, resolve_tokenizer
from vdcores.kernels import compile_progress
from vdcores.options import check_model_options, speculation_as_text
from vdcores.outputs import CompletionOutput, Delta, RequestOutput
from vdcores.preparation import Preparer, Request
from vdcores.terminal import notice

__all__ = ["Job", "LateInputError", "Model", "Request", "load_engine", "notice"]


class LateInputError(InputError):
    """The request was accepted, and then something that had been loaded for it proved bad."""


def load_engine(folder: Path, **options: Any) -> _core.Engine:
    """Loads the weights, with a progress bar on a terminal."""
    load_named_families()
    bar = tqdm(desc="Loading", unit="B", unit_scale=True, leave=False, disable=None)
    with bar, compile_progress() as on_compile:

        def on_progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        return _core.Engine(
            str(folder), on_progress=on_progress, on_compile=on_compile, on_notice=notice, **options
        )


@dataclass(eq=False)
class Job:
    """A request in the engine. `listener` gets each delta, or the error that ends it."""

    result: RequestOutput
    listener: Callable[[Delta | Exception], None]
    request: Request | None = None
    choices: dict[int, Assembler] = field(default_factory=dict)  # the running ones, by engine id
    early: list[_core.Output] | None = None  # of other choices, while the first still scores the prompt


class Model(Preparer):
    """Requests may be prepared on any thread. `start`, `cancel` and `deliver` must take turns."""

    def __init__(self, model: str | Path, **options: Any) -> None:
        options = check_model_options(options)
        adapters = options.pop("adapters", {})
        if not isinstance(adapters, Mapping):
            raise InputError("adapters must map names to folders or hub ids")
        self._downloads = options.pop("download_dir", None)
        self.folder = resolve_model(model, options.pop("revision", None), self._downloads)
        has_defaults = options.pop("generation_config", "auto") == "auto"
        tokenizer = options.pop("tokenizer", str(model))
        super().__init__(
            self.folder if tokenizer == str(model) else resolve_tokenizer(tokenizer, self._downloads),
            GenerationConfig.read(
                self.folder if has_defaults else None, options.pop("override_generation_config", None)
            ),
            options.pop("chat_template", None),
            options.pop("default_chat_template_kwargs", {}),
            options.pop("seed", None),
        )
        self._jobs: dict[int, Job] = {}
        size = self.tokenizer.size if self.has_tokenizer else 0
        options.setdefault("enable_lora", bool(adapters))
        options["speculative_config"] = speculation_as_text(
            options.get("speculative_config"), self._downloads
        )
        self.engine = load_engine(self.folder, tokenizer_size=size, **options)
        self.info = self.engine.info
        if not self.folder.is_dir():
            notice(f"{model} is a shape with random weights, so its replies mean nothing.")
        for name, adapter in adapters.items():
            self.load_adapter(name, adapter)

    @property
    def idle(self) -> bool:
        return not self._jobs

    def load_adapter(self, name: str, adapter: str | Path) -> None:
        self.engine.load_adapter(name, str(resolve_adapter(adapter, self._downloads)))

    def start(self, request: Request, listener: Callable[[Delta | Exception], None]) -> Job:
        job = Job(RequestOutput(request.prompt_token_ids, prompt=request.prompt), listener, request)
        job.early = None if request.params.prompt_logprobs is None else []
        try:
            for index in range(request.params.n):
                assembler = Assembler(CompletionOutput(index), request.plan, request.prompt_token_ids)
                engine_id = self.engine.add(**request.options_of(index))
                job.result.outputs.append(assembler.output)
                job.choices[engine_id] = assembler
                self._jobs[engine_id] = job
        except BaseException:
            self.cancel(job)
            raise
        return job

    def cancel(self, job: Job) -> None:
        for engine_id in list(job.choices):
            self._drop(job, engine_id)

    def deliver(self, outputs: Iterable[_core.Output]) -> None:
        for output in outputs:
            if not (job := self._jobs.get(output.request_id)):
                continue
            if output.token is None and output.finish_reason != "length":
                error = DeviceError(output.error) if output.device_fault else LateInputError(output.error)
                grammar = job.request and job.request.grammar
                self._fail(job, (grammar and grammar.failure) or error)
            elif job.early is None:
                self._pass_on(job, output)
            elif job.choices[output.request_id].output.index:
                job.early.append(output)
            else:
                job.result.prompt_scores = output.prompt_logprobs
                early, job.early = job.early, None
                self.deliver([output, *early])

    def _pass_on(self, job: Job, output: _core.Output) -> None:
        choice = job.choices[output.request_id]
        choice.output.drafted_tokens = output.drafted_tokens
        choice.output.accepted_tokens = output.accepted_tokens
        delta = choice.push(output)
        if delta.index == 0:
            job.result.num_cached_tokens = output.cached_tokens
        if delta.finish_reason:
            self._drop(job, output.request_id)
        job.listener(delta)

    def fail_all(self, error: Exception) -> None:
        for job in set(self._jobs.values()):
            self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        job.result.error = error
        self.cancel(job)
        job.listener(error)

    def _drop(self, job: Job, engine_id: int) -> None:
        self.engine.cancel(engine_id)
        job.choices.pop(engine_id).publish()
        job.result.finished = not job.choices
        self._jobs.pop(engine_id, None)
