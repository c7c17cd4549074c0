"""The replies of /v1/completions and /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

from vdcores.outputs import CompletionOutput, Delta, Top
from vdcores.protocol import ChoicesRequest, CompletionRequest, Object
from vdcores.server.answers import Answer, Exchange, new_call_id, new_id
from vdcores.server.encoding import RawList, fragments, number
from vdcores.server.errors import openai_error

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


@dataclass
class _Choice:
    """What has been gathered for a choice and not yet sent, and how far it has come."""

    logprobs: defaultdict[str, RawList] = field(default_factory=lambda: defaultdict(RawList))
    echo: str = ""
    prompt_logprobs: RawList | None = None
    characters: int = 0
    calls: int = 0


class ChoicesAnswer(Answer):
    last_line = "data: [DONE]\n\n"
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, body: ChoicesRequest, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._body = body
        self._params = exchange.requests[0].params
        self._head = {"id": new_id(self.id_prefix), "created": self._created, "model": exchange.name}
        self._choices = [_Choice() for _ in range(len(exchange.requests) * self._params.n)]
        self._prompts_to_take = set(range(len(exchange.requests))) if self._shows_prompt() else set()

    def _shows_prompt(self) -> bool:
        return self._params.prompt_logprobs is not None

    def needs_prompt(self, position: int) -> bool:
        return position in self._prompts_to_take

    def take_prompt(self, position: int) -> None:
        self._prompts_to_take.remove(position)
        first, *others = self._choices[position * self._params.n :][: self._params.n]
        self._show_prompt(position, first)
        for choice in others:
            choice.echo, choice.characters = first.echo, first.characters
            choice.prompt_logprobs = first.prompt_logprobs
            choice.logprobs.update({key: RawList(list(raw.entries)) for key, raw in first.logprobs.items()})

    def _show_prompt(self, position: int, choice: _Choice) -> None:
        if (count := self._body.sampling.get("prompt_logprobs")) is not None:
            result, ranked = self._exchange.results[position], self._exchange.spellings.ranked
            rows = zip(result.prompt_token_ids[1:], result.prompt_scores, strict=True)
            entries = [ranked(token, score, rank, top[: int(count)]) for token, (score, rank, top) in rows]
            choice.prompt_logprobs = RawList(["null", *entries])

    def push(self, position: int, delta: Delta) -> Iterable[Object]:
        index = position * self._params.n + delta.index
        output = self._exchange.results[position].outputs[delta.index]
        if self._params.logprobs is not None and delta.token_id is not None:
            self._score(self._choices[index], delta.token_id, delta.logprob, delta.top_logprobs)
            output.top_logprobs.clear()  # millions of tuples, which would take long to collect
        if not self._exchange.streaming:
            return ()
        choice = self._choice(index, delta, output, [] if delta.token_id is None else [delta.token_id])
        return [self._chunk([choice])]

    def end(self) -> Iterable[Object]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._body.stream_options.include_usage else ()

    def fail(self, error: Exception) -> Iterable[Object]:
        return [openai_error(error)]

    def whole(self) -> Object:
        outputs = chain.from_iterable(result.outputs for result in self._exchange.results)
        choices = [self._choice(index, out, out, out.token_ids) for index, out in enumerate(outputs)]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def frame(self, event: Object) -> Iterator[str]:
        yield "data: "
        yield from fragments(event)
        yield "\n\n"

    def _chunk(self, choices: list[Object]) -> Object:
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return self._head | {"object": self.chunk_kind, "choices": choices, **usage}

    def _usage(self) -> Object:
        exchange = self._exchange
        return {
            "prompt_tokens": exchange.prompt_tokens,
            "completion_tokens": exchange.generated_tokens,
            "total_tokens": exchange.prompt_tokens + exchange.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": exchange.cached_tokens},
        }

    def _choice(
        self, index: int, part: CompletionOutput | Delta, output: CompletionOutput, ids: list[int]
    ) -> Object:
        choice: Object = {"index": index, "logprobs": None, "finish_reason": part.finish_reason}
        if part.finish_reason:
            choice["stop_reason"] = part.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = ids
        return choice

    def _score(self, choice: _Choice, token: int, logprob: float, top: Top) -> None:
        raise NotImplementedError


class TextAnswer(ChoicesAnswer):
    id_prefix, whole_kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, exchange: Exchange) -> None:
        self._echo = body.echo
        self._prompts = body.prompts()
        super().__init__(body, exchange)

    def _shows_prompt(self) -> bool:
        return self._echo or super()._shows_prompt()

    def _show_prompt(self, position: int, choice: _Choice) -> None:
        super()._show_prompt(position, choice)
        if not self._echo:
            return
        model, result = self._exchange.model, self._exchange.results[position]
        tokens, text = result.prompt_token_ids, self._prompts[position]
        if not isinstance(text, str) or self._params.truncate_prompt_tokens:
            text = model.tokenizer.decode(tokens) if model.has_tokenizer else ""
        choice.echo = text
        if (count := self._params.logprobs) is None:
            return
        first = self._exchange.spellings.of(tokens[0])
        self._add_row(choice, first.quoted, "null", "null")
        # The tokenizer may have put a token before the text.
        is_added = model.has_tokenizer and tokens[0] in model.tokenizer.special.values()
        if not is_added or text.startswith(model.tokenizer.decode(tokens[:1])):
            choice.characters = first.characters
        for token, (logprob, _, top) in zip(tokens[1:], result.prompt_scores, strict=True):
            self._score(choice, token, logprob, top[:count])
        choice.characters = len(text)

    def _score(self, choice: _Choice, token: int, logprob: float, top: Top) -> None:
        spelling = self._exchange.spellings.of(token)
        table = self._exchange.spellings.table([*top, (token, logprob)])
        self._add_row(choice, spelling.quoted, number(logprob), table)
        choice.characters += spelling.characters

    def _add_row(self, choice: _Choice, *row: str) -> None:
        for column, entry in zip(_COLUMNS, (*row, str(choice.characters)), strict=True):
            choice.logprobs[column].entries.append(entry)

    def _choice(
        self, index: int, part: CompletionOutput | Delta, output: CompletionOutput, ids: list[int]
    ) -> Object:
        gathered = self._choices[index]
        choice = super()._choice(index, part, output, ids) | {"text": gathered.echo + part.text}
        if self._params.logprobs is not None:
            choice["logprobs"] = {column: gathered.logprobs.pop(column, []) for column in _COLUMNS}
        if gathered.prompt_logprobs:
            choice["prompt_logprobs"] = gathered.prompt_logprobs
        gathered.echo, gathered.prompt_logprobs = "", None
        return choice


class ChatAnswer(ChoicesAnswer):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    _opened = False

    def push(self, position: int, delta: Delta) -> Iterable[Object]:
        chunks = super().push(position, delta)
        if self._opened or not self._exchange.streaming:
            return chunks
        self._opened = True  # with the first token, so that clients can time that
        role = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        first, *others = (self._chunk([{"index": index, **role}]) for index in range(self._params.n))
        return [first | self._prompt_logprobs(), *others, *chunks]

    def whole(self) -> Object:
        return super().whole() | self._prompt_logprobs()

    def _prompt_logprobs(self) -> Object:
        scores = self._choices[0].prompt_logprobs
        return {"prompt_logprobs": scores} if scores else {}

    def _score(self, choice: _Choice, token: int, logprob: float, top: Top) -> None:
        choice.logprobs["content"].entries.append(self._exchange.spellings.entry(token, logprob, top))

    def _choice(
        self, index: int, part: CompletionOutput | Delta, output: CompletionOutput, ids: list[int]
    ) -> Object:
        choice, gathered = super()._choice(index, part, output, ids), self._choices[index]
        if self._params.logprobs is not None:
            choice["logprobs"] = {"content": gathered.logprobs.pop("content", []), "refusal": None}
        if part.finish_reason == "stop" and output.reply.tool_calls:
            choice["finish_reason"] = "tool_calls"
        if isinstance(part, Delta):
            return choice | {"delta": _with_both_names(_delta(part, gathered))}
        reply = part.reply
        message: Object = {"role": "assistant", "content": reply.content, "refusal": None}
        if reply.tool_calls:
            message["content"] = reply.content or None
            message["tool_calls"] = [_call(call.name, call.arguments) for call in reply.tool_calls]
        if reply.reasoning:
            message["reasoning"] = reply.reasoning
        return choice | {"message": _with_both_names(message)}


def _call(name: str, arguments: str) -> Object:
    return {
        "id": new_call_id(),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _delta(delta: Delta, choice: _Choice) -> Object:
    message: Object = {}
    calls: list[Object] = []
    for piece in delta.pieces:
        if piece.kind == "call":
            calls.append({"index": choice.calls} | _call(piece.text, ""))
            choice.calls += 1
        elif piece.kind == "arguments":
            calls = calls or [{"index": choice.calls - 1, "function": {"arguments": ""}}]
            calls[-1]["function"]["arguments"] += piece.text
        else:
            message[piece.kind] = message.get(piece.kind, "") + piece.text
    return message | {"tool_calls": calls} if calls else message


def _with_both_names(message: Object) -> Object:
    """Clients know thinking by vLLM's name or by DeepSeek's."""
    return message | {"reasoning_content": message["reasoning"]} if "reasoning" in message else message
