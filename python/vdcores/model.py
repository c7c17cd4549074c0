"""A loaded checkpoint: the engine, and what turns prompts into its requests and back."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from vdcores import _core
from vdcores._core import DeviceError, InputError
from vdcores.hub import resolve_adapter, resolve_model
from vdcores.kernels import compile_progress
from vdcores.outputs import Assembler, CompletionOutput, Delta, RequestOutput
from vdcores.params import (
    SamplingParams,
    check_token_ids,
    engine_options,
    read_defaults,
    with_defaults,
)
from vdcores.reply import THINK_CLOSE, THINK_OPEN, ReplyFormat, ReplyParser, ToolFormat
from vdcores.template import ChatTemplate, Json
from vdcores.tokenizer import Detokenizer, StopStrings, Tokenizer
from vdcores.tools import ToolChoice, choose_tools

if TYPE_CHECKING:
    from vdcores.grammar import Grammar, GrammarCompiler

Prompt = str | Sequence[int]


class LateInputError(InputError):
    """The request was accepted, and then something that had been loaded for it proved bad."""


def notice(text: str) -> None:
    tqdm.write(text, file=sys.stderr)


def load_engine(folder: Path, **options: Any) -> _core.Engine:
    """Loads the weights, with a progress bar on a terminal."""
    bar = tqdm(desc="Loading", unit="B", unit_scale=True, leave=False, disable=None)
    with bar, compile_progress() as on_compile:

        def on_progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        return _core.Engine(
            str(folder), on_progress=on_progress, on_compile=on_compile, on_notice=notice, **options
        )


@dataclass(frozen=True)
class Request:
    """A request whose slow work (template, tokenizer, grammar) is done."""

    prompt_token_ids: list[int]
    params: SamplingParams
    adapter: str | None
    expected: ReplyFormat | None = None  # None when the text continues the prompt
    grammar: "Grammar | None" = None


@dataclass(eq=False)
class Job:
    """A request in the engine. `listener` gets each delta, or the error that ends it."""

    result: RequestOutput
    listener: Callable[[Delta | Exception], None]
    grammar: "Grammar | None" = None
    choices: dict[int, Assembler] = field(default_factory=dict)  # the running ones, by engine id


class Model:
    """Requests may be prepared on any thread. `start`, `cancel` and `deliver` must take turns."""

    def __init__(
        self,
        model: str | Path,
        *,
        adapters: Mapping[str, str | Path] | None = None,
        chat_template: str | Path | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(adapters, Mapping | None):
            raise InputError("adapters must map names to folders or hub ids")
        self.folder = resolve_model(model)
        path = self.folder / "tokenizer.json"
        self._tokenizer = Tokenizer(path) if path.exists() else None
        self.template = ChatTemplate(self.folder, Path(chat_template) if chat_template else None)
        self._defaults = read_defaults(self.folder)
        self._jobs: dict[int, Job] = {}
        size = self._tokenizer.size if self._tokenizer else 0
        options.setdefault("enable_lora", bool(adapters))
        self.engine = load_engine(self.folder, tokenizer_size=size, **options)
        self.info = self.engine.info
        if not self.folder.is_dir():
            notice(f"{model} is a shape with random weights, so its replies mean nothing.")
        for name, adapter in (adapters or {}).items():
            self.load_adapter(name, adapter)

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def idle(self) -> bool:
        return not self._jobs

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(f"{self.folder} has no tokenizer.json, so it takes only token ids")
        return self._tokenizer

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from vdcores.grammar import GrammarCompiler  # takes a second on a large vocabulary

        return GrammarCompiler(self.tokenizer, self.info.vocab_size, self.info.eos_token_ids)

    def load_adapter(self, name: str, adapter: str | Path) -> None:
        self.engine.load_adapter(name, str(resolve_adapter(adapter)))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.tokenizer.refuse_huge(text, self.info.max_model_len)
        return self.tokenizer.encode(text, add_special_tokens)

    def check_tokens(self, name: str, tokens: object) -> list[int]:
        if isinstance(tokens, Sized) and len(tokens) > (limit := self.info.max_model_len):
            raise InputError(f"{name} is too long: {len(tokens)} tokens, and max_model_len is {limit}")
        return check_token_ids(name, tokens)

    def prepare(self, prompt: Prompt, params: SamplingParams, adapter: str | None) -> Request:
        if isinstance(prompt, str) and not prompt:  # the engine would see a BOS token
            raise InputError("the prompt is empty")
        ids = self.encode(prompt) if isinstance(prompt, str) else self.check_tokens("prompt", prompt)
        return self._request(ids, params, adapter, None, ToolChoice())

    def prepare_chat(
        self,
        messages: Sequence[Json],
        params: SamplingParams,
        adapter: str | None,
        *,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Json | None = None,
    ) -> Request:
        choice = choose_tools(tools, tool_choice, parallel_tool_calls)
        text = self.template.render(messages, tools, chat_template_kwargs)
        thinks = THINK_CLOSE in self.tokenizer.added
        ending = text[-64:].rstrip()
        expected = ReplyFormat(
            may_think=thinks and not ending.endswith(THINK_CLOSE),
            starts_thinking=thinks and ending.endswith(THINK_OPEN),
            tool_format=ToolFormat.of_template(self.template.source(bool(tools))),
            tool_names=choice.functions.keys(),
        )
        ids = self.encode(text, add_special_tokens=False)  # the template writes them
        return self._request(ids, params, adapter, expected, choice)

    def _request(
        self,
        ids: list[int],
        params: SamplingParams,
        adapter: str | None,
        expected: ReplyFormat | None,
        tools: ToolChoice,
    ) -> Request:
        if not isinstance(adapter, str | None):
            raise InputError(f"adapter must be the name of a loaded adapter, not {adapter!r:.100}")
        params = with_defaults(params, self._defaults)
        if params.stop and not self.has_tokenizer:
            raise InputError(f"stop needs a tokenizer, and {self.folder} has no tokenizer.json")
        if params.json_schema is None and not tools.offered:
            return Request(ids, params, adapter, expected)
        if params.ignore_eos:
            raise InputError("ignore_eos cannot be combined with a schema or tools")
        if (params.stop or params.stop_token_ids) and (params.json_schema is not None or tools.required):
            raise InputError("stop and stop_token_ids would cut short a schema's JSON or a required call")
        grammar = self.grammars.compile(params.json_schema, tools, expected or ReplyFormat())
        params = replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *grammar.end_tokens])
        return Request(ids, params, adapter, expected, grammar)

    def start(self, request: Request, listener: Callable[[Delta | Exception], None]) -> Job:
        job = Job(RequestOutput(request.prompt_token_ids), listener, request.grammar)
        context = () if request.expected else request.prompt_token_ids
        try:
            for index in range(request.params.n):
                engine_id = self.engine.add(
                    request.prompt_token_ids,
                    adapter=request.adapter or "",
                    token_mask=request.grammar.mask() if request.grammar else None,
                    **engine_options(request.params, index),
                )
                job.result.outputs.append(CompletionOutput(index))
                job.choices[engine_id] = Assembler(
                    job.result.outputs[index],
                    Detokenizer(self.tokenizer, context) if self.has_tokenizer else None,
                    StopStrings(request.params.stop or ()),
                    ReplyParser(request.expected or ReplyFormat()),
                )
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
            if output.token is None:
                error = DeviceError(output.error) if output.device_fault else LateInputError(output.error)
                self._fail(job, (job.grammar and job.grammar.failure) or error)
                continue
            delta = job.choices[output.request_id].push(output.token, output)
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
        del job.choices[engine_id]
        self._jobs.pop(engine_id, None)
