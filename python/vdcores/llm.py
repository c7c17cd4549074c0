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
from vdcores.params import SamplingParams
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
    schedule: str
    device_timeout_s: float
    poison_buffers: bool


class _Base:
    def __init__(self, model: str | Path, **options: Unpack[Options]) -> None:
        """Loads a Hugging Face folder or hub id."""
        if unknown := options.keys() - Options.__optional_keys__:
            raise InputError(
                f"there is no option {min(unknown)}; there are {', '.join(Options.__annotations__)}"
            )
        self._model = Model(model, **without_nulls(dict(options)))

    def load_adapter(self, name: str, folder: str | Path) -> None:
        """Names a PEFT adapter, from a folder or hub id, for requests to choose."""
        self._model.load_adapter(name, folder)

    def unload_adapter(self, name: str) -> None:
        self._model.engine.unload_adapter(name)

    def _prepare(
        self, prompt: Any, params: SamplingParams | None, adapter: str | None, **chat: Any
    ) -> Request:
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(m, dict) for m in prompt[:1])
        prepare = self._model.prepare_chat if is_chat else self._model.prepare
        return prepare(prompt, params or SamplingParams(), adapter, **chat)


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
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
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
        **chat: Any,
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of a list. `chat` holds tools and template options."""
        batch = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        prepare = partial(self._model.prepare_chat, **chat)
        return self._run(prepare, batch, sampling_params, adapter, use_tqdm, return_errors)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        adapter: str | None = None,
        **chat: Any,
    ) -> Iterator[Delta]:
        """Yields the reply to a prompt or a conversation, a token at a time."""
        request = self._prepare(prompt, sampling_params, adapter, **chat)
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
        self._runner = AsyncRunner(self._model)

    async def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        adapter: str | None = None,
        **chat: Any,
    ) -> AsyncIterator[Delta]:
        """As `LLM.stream`. Cancelling the task, or closing the iterator, frees the request."""
        request = await asyncio.to_thread(self._prepare, prompt, sampling_params, adapter, **chat)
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
