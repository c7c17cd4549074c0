"""Replies in OpenAI's shapes: whole, and as the chunks of a stream."""

import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vdcores.model import Model
from vdcores.outputs import CompletionOutput, Delta, RequestOutput
from vdcores.params import SamplingParams
from vdcores.reply import Reply, ToolCall

Object = dict[str, Any]
Scored = tuple[int, float, list[tuple[int, float]]]  # a token, its logprob and the top logprobs
_IMPOSSIBLE = -9999.0  # JSON has no infinity


def error_body(status: int, message: str) -> Object:
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    kind = kinds.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def usage(results: Sequence[RequestOutput]) -> Object:
    prompt = sum(len(result.prompt_token_ids) for result in results)
    generated = sum(len(output.token_ids) for result in results for output in result.outputs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(r.num_cached_tokens for r in results)},
    }


class TextAnswer:
    """The answer of /v1/completions."""

    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: Model, name: str, params: SamplingParams, with_ids: bool) -> None:
        self._model = model
        self._params = params
        self._with_ids = with_ids
        identity = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": name}
        self._sent: Counter[int] = Counter()  # by choice: characters here, tool calls in a chat

    def whole(self, results: Sequence[RequestOutput]) -> Object:
        outputs = [output for result in results for output in result.outputs]
        choices = [self._whole_choice(index, output) for index, output in enumerate(outputs)]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": usage(results)}

    def chunk(self, choices: list[Object]) -> Object:
        return self._head | {"object": self.chunk_kind, "choices": choices}

    def opening(self) -> Iterator[Object]:
        return iter(())

    def token_chunk(self, position: int, delta: Delta) -> Object:
        return self.chunk([self._delta_choice(position * self._params.n + delta.index, delta)])

    def _whole_choice(self, index: int, output: CompletionOutput) -> Object:
        return self._choice(index, output) | {"text": output.text}

    def _delta_choice(self, index: int, delta: Delta) -> Object:
        return self._choice(index, delta) | {"text": delta.text}

    def _choice(self, index: int, part: CompletionOutput | Delta) -> Object:
        if isinstance(part, Delta):
            scored = [(part.token_id, part.logprob, part.top_logprobs)]
        else:
            scored = list(zip(part.token_ids, part.logprobs, part.top_logprobs, strict=True))
        logprobs = None if self._params.logprobs is None else self._logprobs(index, scored)
        ids = {"token_ids": [token for token, _, _ in scored]} if self._with_ids else {}
        return {"index": index, "logprobs": logprobs, "finish_reason": part.finish_reason, **ids}

    def _logprobs(self, index: int, scored: Iterable[Scored]) -> Object:
        columns: Object = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, top in scored:
            chosen, *others = (self._token(*pair) for pair in [(token, logprob), *top])
            columns["tokens"].append(chosen["token"])
            columns["token_logprobs"].append(chosen["logprob"])
            columns["top_logprobs"].append({t["token"]: t["logprob"] for t in [*others, chosen]})
            columns["text_offset"].append(self._sent[index])
            self._sent[index] += sum(byte & 0xC0 != 0x80 for byte in chosen["bytes"])  # characters
        return columns

    def _token(self, token: int, logprob: float) -> Object:
        model = self._model
        data = model.grammars.token_bytes(token) if model.has_tokenizer else b"<%d>" % token
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(_IMPOSSIBLE, logprob), "bytes": list(data)}


class ChatAnswer(TextAnswer):
    """The answer of /v1/chat/completions."""

    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterator[Object]:
        role = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        return (self.chunk([{"index": index, **role}]) for index in range(self._params.n))

    def _whole_choice(self, index: int, output: CompletionOutput) -> Object:
        empty = None if output.reply.tool_calls else ""
        message = {"role": "assistant", "content": empty} | _message(output.reply)
        return self._chat_choice(index, output) | {"message": message}

    def _delta_choice(self, index: int, delta: Delta) -> Object:
        message = _message(delta.reply)
        for number, call in enumerate(message.get("tool_calls", ()), self._sent[index]):
            call["index"] = number
        return self._chat_choice(index, delta) | {"delta": message}

    def _chat_choice(self, index: int, part: CompletionOutput | Delta) -> Object:
        choice = self._choice(index, part)
        self._sent[index] += len(part.reply.tool_calls)
        if part.finish_reason == "stop" and self._sent[index]:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _logprobs(self, index: int, scored: Iterable[Scored]) -> Object:
        content = [
            self._token(token, logprob) | {"top_logprobs": [self._token(*pair) for pair in top]}
            for token, logprob, top in scored
        ]
        return {"content": content}


def _message(reply: Reply) -> Object:
    calls = [_tool_call(call) for call in reply.tool_calls]
    message = {"content": reply.content, "reasoning_content": reply.reasoning, "tool_calls": calls}
    return {key: value for key, value in message.items() if value}


def _tool_call(call: ToolCall) -> Object:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
