"""The public classes that generate text."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from numbers import Integral
from pathlib import Path
from typing import Any, Unpack

from vdcores._core import InputError
from vdcores.inputs import AnyPrompt, LoRARequest, unpack_prompt
from vdcores.logprobs import prompt_logprobs, token_logprobs
from vdcores.model import Model, Request
from vdcores.options import check_options
from vdcores.outputs import Delta, RequestOutput
from vdcores.params import SamplingParams, is_list_of
from vdcores.preparation import ChatOptions
from vdcores.streams import AsyncRunner, Runner
from vdcores.template import Json

Messages = Sequence[Json]
Adapter = str | LoRARequest | None


class BaseLLM:
    def __init__(self, model: str | Path, **options: Any) -> None:
        """Loads a Hugging Face folder or hub id. docs/python.md explains the options."""
        self._model = Model(model, **options)
        self._loading = threading.Lock()

    def load_adapter(self, name: str, folder: str | Path) -> None:
        """Names a PEFT adapter, from a folder or hub id, for requests to choose."""
        self._model.load_adapter(name, folder)

    def unload_adapter(self, name: str) -> None:
        self._model.engine.unload_adapter(name)

    def get_default_sampling_params(self) -> SamplingParams:
        """Options that leave everything to the checkpoint, for the caller to change."""
        return SamplingParams()

    def get_tokenizer(self) -> Any:
        """The checkpoint's tokenizer as transformers loads it, for scripts that call its methods."""
        try:
            from transformers import AutoTokenizer
        except ImportError:
            raise InputError("get_tokenizer needs transformers: `pip install transformers`") from None
        return AutoTokenizer.from_pretrained(self._model.text_folder, trust_remote_code=False)

    def _adapter_name(self, adapter: Adapter) -> str | None:
        if not isinstance(adapter, LoRARequest):
            return adapter
        name = f"{adapter.lora_name} ({adapter.lora_int_id}, {adapter.lora_path})"  # names may repeat
        with self._loading:
            if name not in self._model.engine.adapters():
                self.load_adapter(name, adapter.lora_path)
        return name

    def _prepare(
        self, prompt: Any, params: SamplingParams | None, adapter: Adapter, chat: ChatOptions | None
    ) -> Request:
        """`chat` is None for a prompt that is to be continued."""
        params, name = params or SamplingParams(), self._adapter_name(adapter)
        if chat is None:
            return self._model.prepare(*unpack_prompt(prompt, params), name)
        return self._model.prepare_chat(prompt, params, name, **chat)

    def _prepare_either(
        self, prompt: Any, params: SamplingParams | None, adapter: Adapter, chat: ChatOptions
    ) -> Request:
        if is_list_of(prompt, dict):
            return self._prepare(prompt, params, adapter, chat)
        if options := check_options(chat, ChatOptions):
            raise InputError(f"{min(options)} needs a conversation, which is a list of messages")
        return self._prepare(prompt, params, adapter, None)

    def _complete(self, result: RequestOutput, request: Request, adapter: Adapter) -> None:
        """Adds what the server has no use for. A later call adds what is new."""
        tokenizer = self._model.optional_tokenizer
        result.lora_request = adapter if isinstance(adapter, LoRARequest) else None
        if request.params.prompt_logprobs is not None and not result.error and not result.prompt_logprobs:
            result.prompt_logprobs = prompt_logprobs(result, tokenizer)
        result.prompt_scores = ()  # they cannot be pickled
        for output in result.outputs if request.params.logprobs is not None else ():
            for at in reversed(range(len(output.logprobs))):
                if type(logprob := output.logprobs[at]) is not float:
                    break
                output.logprobs[at] = token_logprobs(
                    output.token_ids[at], logprob, output.top_logprobs[at], tokenizer
                )


class LLM(BaseLLM):
    """Generates for a batch of prompts at once, or streams one reply."""

    def __init__(self, model: str | Path, **options: Any) -> None:
        super().__init__(model, **options)
        self._runner = Runner(self._model)
        self._request_ids = count()

    def generate(
        self,
        prompts: AnyPrompt | Sequence[AnyPrompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        adapter: Adapter | Sequence[Adapter] = None,
        lora_request: Adapter | Sequence[Adapter] = None,
        priority: Sequence[int] | None = None,
        use_tqdm: bool = True,
        return_errors: bool = False,
    ) -> list[RequestOutput]:
        """Continues each prompt: text, token ids or a dict. Options are one for all, or one for each."""
        listed: Any = prompts
        is_list = hasattr(listed, "__getitem__") and not isinstance(listed, str | Mapping)
        batch = [listed] if not is_list or (len(listed) > 0 and isinstance(listed[0], Integral)) else listed
        params = _for_each("sampling_params", sampling_params, len(batch))
        if priority is not None:
            pairs = zip(params, _for_each("priority", priority, len(batch)), strict=True)
            params = [replace(one or SamplingParams(), priority=level) for one, level in pairs]
        return self._run(batch, params, _either(adapter, lora_request), None, use_tqdm, return_errors)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        adapter: Adapter | Sequence[Adapter] = None,
        lora_request: Adapter | Sequence[Adapter] = None,
        use_tqdm: bool = True,
        return_errors: bool = False,
        **chat: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of a list."""
        check_options(chat, ChatOptions)
        batch = messages if is_list_of(messages, list, tuple) else [messages]
        params = _for_each("sampling_params", sampling_params, len(batch))
        return self._run(batch, params, _either(adapter, lora_request), chat, use_tqdm, return_errors)

    def stream(
        self,
        prompt: AnyPrompt | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        adapter: Adapter = None,
        **chat: Unpack[ChatOptions],
    ) -> Iterator[Delta]:
        """Yields the reply to a prompt or a conversation, a token at a time."""
        request = self._prepare_either(prompt, sampling_params, adapter, chat)
        return (delta for delta, _ in self._runner.stream(request))

    def _run(
        self,
        batch: Sequence[object],
        params: Sequence[SamplingParams | None],
        adapter: object,
        chat: ChatOptions | None,
        use_tqdm: bool,
        return_errors: bool,
    ) -> list[RequestOutput]:
        adapters = _for_each("adapter", adapter, len(batch))
        requests: list[Request | InputError] = []
        for arguments in zip(batch, params, adapters, strict=True):
            try:
                requests.append(self._prepare(*arguments, chat))
            except InputError as error:
                requests.append(error)
        results = self._runner.run(requests, use_tqdm, return_errors)
        for result, request, its_adapter in zip(results, requests, adapters, strict=True):
            result.request_id, result.finished = str(next(self._request_ids)), True
            if isinstance(request, Request):
                self._complete(result, request, its_adapter)
        return results


class AsyncLLM(BaseLLM):
    """Streams replies to the tasks of one event loop, batched as they come and go."""

    def __init__(self, model: str | Path, **options: Any) -> None:
        super().__init__(model, **options)
        self._runner = AsyncRunner(self._model, self)

    async def stream(
        self,
        prompt: AnyPrompt | Messages,
        sampling_params: SamplingParams | None = None,
        *,
        adapter: Adapter = None,
        **chat: Unpack[ChatOptions],
    ) -> AsyncIterator[Delta]:
        """As `LLM.stream`. Cancelling the task, or closing the iterator, frees the request."""
        request = await asyncio.to_thread(self._prepare_either, prompt, sampling_params, adapter, chat)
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


def _either(adapter: object, lora_request: object) -> object:
    if adapter is not None and lora_request is not None:
        raise InputError("give adapter or lora_request, not both")
    return lora_request if adapter is None else adapter
