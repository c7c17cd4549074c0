"""The public classes that generate text."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, TypedDict, Unpack

from vdcores._core import InputError
from vdcores.files import without_nulls
from vdcores.model import Model, Prompt, Request
from vdcores.outputs import Delta, RequestOutput
from vdcores.params import SamplingParams, check_number, is_list_of
from vdcores.streams import AsyncRunner, Runner
from vdcores.template import Json

Messages = Sequence[Json]


class Options(TypedDict, total=False):
    """docs/python.md explains them."""

    device: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    gpu_memory_utilization: float
    enable_prefix_caching: bool
    threads: int
    adapters: Mapping[str, str | Path]
    max_loras: int
    max_lora_rank: int
    chat_template: str | Path
    schedule: str | Path
    device_timeout_s: float
    poison_buffers: bool


class ChatOptions(TypedDict, total=False):
    """What a conversation takes besides its messages, as in the server."""

    tools: Sequence[Json] | None
    tool_choice: str | Json | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Json | None


_KIND_NAMES = {str: "a string", bool: "True or False", str | Path: "a string or a path"}


def _checked(options: Mapping[str, object], kinds: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not None. Integers and containers are left to the code that reads them."""
    if unknown := options.keys() - kinds.keys():
        raise InputError(f"there is no option {min(unknown)}; there are {', '.join(kinds)}")
    given = without_nulls(dict(options))
    for name, value in given.items():
        if (kind := kinds[name]) is float:
            given[name] = check_number(name, value)
        elif kind in _KIND_NAMES and not isinstance(value, kind):
            raise InputError(f"{name} must be {_KIND_NAMES[kind]}, not {value!r:.40}")
        elif isinstance(value, Path):
            given[name] = str(value)
    return given


class _Base:
    def __init__(self, model: str | Path, **options: Unpack[Options]) -> None:
        """Loads a Hugging Face folder or hub id."""
        self._model = Model(model, **_checked(options, Options.__annotations__))

    def load_adapter(self, name: str, folder: str | Path) -> None:
        """Names a PEFT adapter, from a folder or hub id, for requests to choose."""
        self._model.load_adapter(name, folder)

    def unload_adapter(self, name: str) -> None:
        self._model.engine.unload_adapter(name)

    def _prepare(
        self, prompt: Any, params: SamplingParams | None, adapter: str | None, chat: ChatOptions
    ) -> Request:
        options = _checked(chat, ChatOptions.__annotations__)
        if is_list_of(prompt, dict):
            return self._model.prepare_chat(prompt, params or SamplingParams(), adapter, **options)
        if options:
            raise InputError(f"{min(options)} needs a conversation, which is a list of messages")
        return self._model.prepare(prompt, params or SamplingParams(), adapter)


class LLM(_Base):
    """Generates for a batch of prompts at once, or streams one reply."""

    def __init__(self, model: str | Path, **options: Unpack[Options]) -> None:
        super().__init__(model, **options)
        self._runner = Runner(self._model)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        adapter: str | Sequence[str | None] | None = None,
        use_tqdm: bool = True,
        return_errors: bool = False,
    ) -> list[RequestOutput]:
        """Continues each prompt, text or token ids. Options are one for all, or one for each."""
        is_list = hasattr(prompts, "__getitem__") and not isinstance(prompts, str | Mapping)
        single = not is_list or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        batch = [prompts] if single else prompts
        prepare = self._model.prepare
        return self._run(prepare, batch, sampling_params, adapter, use_tqdm, return_errors)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        adapter: str | Sequence[str | None] | None = None,
        use_tqdm: bool = True,
        return_errors: bool = False,
        **chat: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of a list."""
        batch = messages if is_list_of(messages, list, tuple) else [messages]
        prepare = partial(self._model.prepare_chat, **_checked(chat, ChatOptions.__annotations__))
        return self._run(prepare, batch, sampling_params, adapter, use_tqdm, return_errors)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        adapter: str | None = None,
        **chat: Unpack[ChatOptions],
    ) -> Iterator[Delta]:
        """Yields the reply to a prompt or a conversation, a token at a time."""
        request = self._prepare(prompt, sampling_params, adapter, chat)
        return (delta for delta, _ in self._runner.stream(request))

    def _run(
        self,
        prepare: Callable[[Any, SamplingParams, str | None], Request],
        batch: Sequence[object],
        params: SamplingParams | Sequence[SamplingParams] | None,
        adapter: str | Sequence[str | None] | None,
        use_tqdm: bool,
        return_errors: bool,
    ) -> list[RequestOutput]:
        each_params = _for_each("sampling_params", params or SamplingParams(), len(batch))
        each_adapter = _for_each("adapter", adapter, len(batch))
        requests: list[Request | InputError] = []
        for arguments in zip(batch, each_params, each_adapter, strict=True):
            try:
                requests.append(prepare(*arguments))
            except InputError as error:
                requests.append(error)
        return self._runner.run(requests, use_tqdm, return_errors)


class AsyncLLM(_Base):
    """Streams replies to the tasks of one event loop, batched as they come and go."""

    def __init__(self, model: str | Path, **options: Unpack[Options]) -> None:
        super().__init__(model, **options)
        self._runner = AsyncRunner(self._model, self)

    async def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        adapter: str | None = None,
        **chat: Unpack[ChatOptions],
    ) -> AsyncIterator[Delta]:
        """As `LLM.stream`. Cancelling the task, or closing the iterator, frees the request."""
        request = await asyncio.to_thread(self._prepare, prompt, sampling_params, adapter, chat)
        stream = self._runner.start([request])
        try:
            async for _, delta in stream:
                yield delta
        finally:
            stream.cancel()

    def close(self) -> None:
        """Stops the engine's thread. Streams that are still open get an error."""
        self._runner.close()


def _for_each(name: str, value: object, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InputError(f"{name} has {len(value)} entries for {count} prompts")
    return value
