"""The replies of Anthropic's Messages API."""

from collections.abc import Iterable, Iterator

from vdcores.outputs import Delta
from vdcores.protocol import Object
from vdcores.server.answers import Answer, Exchange, new_call_id, new_id
from vdcores.server.encoding import Raw
from vdcores.server.errors import anthropic_error

# By a piece's kind: the type of its deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "arguments": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients drop thinking that has none


def _text_block(kind: str, text: str, signature: str = "") -> Object:
    if kind == "content":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": signature}


def _call_block(name: str, arguments: object) -> Object:
    return {"type": "tool_use", "id": new_call_id("toolu_"), "name": name, "input": arguments}


class MessagesAnswer(Answer):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._output = exchange.results[0].outputs[0]
        self._started = False
        self._index = -1
        self._kind = ""  # of the open block's pieces

    def push(self, position: int, delta: Delta) -> Iterable[Object]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._message([], 0)}
        for piece in delta.pieces:
            if piece.kind == "call":
                yield from self._open("arguments", _call_block(piece.text, {}))
                continue
            if piece.kind != self._kind:
                yield from self._open(piece.kind, _text_block(piece.kind, ""))
            yield self._delta(*_DELTAS[piece.kind], piece.text)

    def end(self) -> Iterable[Object]:
        yield from self._close()
        usage = self._usage(self._exchange.generated_tokens)
        yield {"type": "message_delta", "delta": self._ending(), "usage": usage}
        yield {"type": "message_stop"}

    def fail(self, error: Exception) -> Iterable[Object]:
        return [anthropic_error(error)]

    def whole(self) -> Object:
        reply = self._output.reply
        texts = {"reasoning": reply.reasoning, "content": reply.content}
        blocks = [_text_block(kind, text, _SIGNATURE) for kind, text in texts.items() if text]
        blocks += [_call_block(call.name, Raw(call.arguments)) for call in reply.tool_calls]
        return self._message(blocks, self._exchange.generated_tokens) | self._ending()

    def _open(self, kind: str, block: Object) -> Iterator[Object]:
        yield from self._close()
        self._kind = kind
        self._index += 1
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, key: str, text: str) -> Object:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, key: text}}

    def _close(self) -> Iterator[Object]:
        if self._kind == "reasoning":
            yield self._delta("signature_delta", "signature", _SIGNATURE)
        if self._kind:
            yield {"type": "content_block_stop", "index": self._index}

    def _message(self, blocks: list[Object], generated: int) -> Object:
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self._exchange.name}
        ending = {"stop_reason": None, "stop_sequence": None}
        return {**head, "content": blocks, **ending, "usage": self._usage(generated)}

    def _usage(self, generated: int) -> Object:
        cached = self._exchange.cached_tokens
        return {
            "input_tokens": self._exchange.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        }

    def _ending(self) -> Object:
        output = self._output
        if output.finish_reason == "length":
            has_limit = self._exchange.requests[0].params.max_tokens is not None
            reason = "max_tokens" if has_limit else "model_context_window_exceeded"
        elif output.reply.tool_calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if isinstance(output.stop_reason, str) else "end_turn"
        return {
            "stop_reason": reason,
            "stop_sequence": output.stop_reason if reason == "stop_sequence" else None,
        }
