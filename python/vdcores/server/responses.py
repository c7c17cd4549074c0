"""The replies of OpenAI's Responses API."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

from vdcores.outputs import Delta
from vdcores.protocol import Object
from vdcores.server.answers import Answer, Exchange, new_call_id, new_id
from vdcores.server.encoding import RawList, fragments
from vdcores.server.errors import openai_error, status_of
from vdcores.server.responses_request import Callee, Translation
from vdcores.server.store import Stored

# By an item's type: the start of its id, its events' name, and the key of its text in the last of them.
_KINDS = {
    "reasoning": ("rs_", "reasoning_text", "text"),
    "message": ("msg_", "output_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "previous_response_id", "top_logprobs"}
_ECHOED |= {"tools", "tool_choice", "parallel_tool_calls"}


@dataclass
class _Item:
    """The output item that is being written."""

    kind: str
    head: Object
    texts: list[str] = field(default_factory=list)
    logprobs: list[str] = field(default_factory=list)

    def text(self) -> str:
        text = "".join(self.texts)
        if self.kind != "custom_tool_call":
            return text
        try:
            return str(json.loads(text)["input"])
        except (ValueError, KeyError, RecursionError):  # not begun, or cut off
            return text

    def part(self) -> Object | None:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": self.text()}
        if self.kind == "message":
            logprobs = RawList(list(self.logprobs))
            return {"type": "output_text", "text": self.text(), "annotations": [], "logprobs": logprobs}
        return None

    def whole(self, status: str) -> Object:
        if part := self.part():
            return self.head | {"status": status, "content": [] if status == "in_progress" else [part]}
        return self.head | {"status": status, _KINDS[self.kind][2]: self.text()}


class ResponsesAnswer(Answer):
    def __init__(self, request: Translation, keep: Callable[[str, Stored], None], exchange: Exchange) -> None:
        super().__init__(exchange)
        self._request, self._keep = request, keep
        self._id = new_id("resp_")
        self._numbers = count()
        self._started = False
        self._output: list[Object] = []
        self._item: _Item | None = None
        self._tokens = self._reasoning_tokens = 0
        self._logprobs: list[str] = []  # of the tokens whose text is held back

    def push(self, position: int, delta: Delta) -> Iterable[Object]:
        self._tokens += 1
        if self._exchange.requests[0].params.logprobs is not None and delta.token_id is not None:
            self._logprobs.append(
                self._exchange.spellings.entry(delta.token_id, delta.logprob, delta.top_logprobs)
            )
        kinds = {piece.kind for piece in delta.pieces}
        if "reasoning" in kinds:
            self._reasoning_tokens = self._tokens
        events = list(self._start())
        for piece in delta.pieces:
            events += self._write(piece.kind, piece.text)
        if kinds:
            self._logprobs = []
        return events

    def end(self) -> Iterable[Object]:
        cut_off = self._exchange.results[0].outputs[0].finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        if self._item is None:  # clients look for a message, even an empty one
            yield from self._open("message")
        yield from self._close(status)
        response = self._response(status)
        if self._request.stored_items:
            self._keep(self._id, Stored(self._request.stored_items, "".join(fragments(response))))
        yield self._event(status, response=response)

    def whole(self) -> Object:
        *_, last = self.end()
        response: Object = last["response"]
        return response

    def fail(self, error: Exception) -> Iterable[Object]:
        yield from self._start()
        code = "invalid_prompt" if status_of(error) < 500 else "server_error"
        cause = {"code": code, "message": openai_error(error)["error"]["message"]}
        yield self._event("failed", response=self._response("failed") | {"error": cause})

    def _event(self, name: str, /, **members: object) -> Object:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **members}

    def _item_event(self, item: _Item, name: str, /, **members: object) -> Object:
        place = {"item_id": item.head["id"], "output_index": len(self._output)}
        if item.kind in ("reasoning", "message"):
            place["content_index"] = 0
        return self._event(name, **place, **members)

    def _start(self) -> Iterator[Object]:
        if not self._started:
            self._started = True
            yield self._event("created", response=self._response("in_progress"))
            yield self._event("in_progress", response=self._response("in_progress"))

    def _write(self, kind: str, text: str) -> Iterator[Object]:
        if kind == "call":
            callee = self._request.callees[text]
            yield from self._open("custom_tool_call" if callee.is_custom else "function_call", callee)
            return
        wanted = {"reasoning": "reasoning", "content": "message"}.get(kind)
        if wanted and (self._item is None or self._item.kind != wanted):
            yield from self._open(wanted)
        item = self._item
        assert item
        item.texts.append(text)
        name = f"{_KINDS[item.kind][1]}.delta"
        if item.kind == "message":
            logprobs, self._logprobs = self._logprobs, []
            item.logprobs += logprobs
            yield self._item_event(item, name, delta=text, logprobs=RawList(logprobs) if logprobs else [])
        elif item.kind != "custom_tool_call":  # whose text is still inside JSON
            yield self._item_event(item, name, delta=text)

    def _open(self, kind: str, callee: Callee | None = None) -> Iterator[Object]:
        yield from self._close("completed")
        head: Object = {"type": kind, "id": new_id(_KINDS[kind][0])}
        if callee:
            head |= {"call_id": new_call_id(), "name": callee.name}
            head |= {"namespace": callee.namespace} if callee.namespace else {}
        elif kind == "message":
            head["role"] = "assistant"
        else:
            head["summary"] = []
        item = self._item = _Item(kind, head)
        yield self._event("output_item.added", output_index=len(self._output), item=item.whole("in_progress"))
        if part := item.part():
            yield self._item_event(item, "content_part.added", part=part)

    def _close(self, status: str) -> Iterator[Object]:
        if (item := self._item) is None:
            return
        _, name, key = _KINDS[item.kind]
        members: Object = {key: item.text()}
        if item.kind == "message":
            members["logprobs"] = RawList(item.logprobs)
        elif item.kind == "function_call":
            members["name"] = item.head["name"]
        elif item.kind == "custom_tool_call":
            yield self._item_event(item, f"{name}.delta", delta=members[key])
        yield self._item_event(item, f"{name}.done", **members)
        if part := item.part():
            yield self._item_event(item, "content_part.done", part=part)
        yield self._event("output_item.done", output_index=len(self._output), item=item.whole(status))
        self._output.append(item.whole(status))
        self._item = None

    def _response(self, status: str) -> Object:
        body, params = self._request.body, self._exchange.requests[0].params
        return {key: getattr(body, key) for key in sorted(_ECHOED)} | {
            "id": self._id,
            "object": "response",
            "model": self._exchange.name,
            "created_at": self._created,
            "completed_at": int(time.time()) if status == "completed" else None,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(self._output),
            "usage": None if status == "in_progress" else self._usage(),
            "temperature": params.temperature,
            "top_p": 1.0 if params.top_p is None else params.top_p,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "text": {"format": body.text.format},
            "store": self._request.stored_items is not None,
            "background": False,
            "truncation": "disabled",
        }

    def _usage(self) -> Object:
        exchange = self._exchange
        return {
            "input_tokens": exchange.prompt_tokens,
            "input_tokens_details": {"cached_tokens": exchange.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": exchange.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": exchange.prompt_tokens + exchange.generated_tokens,
        }
