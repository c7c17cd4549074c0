"""JSON made piece by piece, since one call of the encoder on a large reply would hold up every thread."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from vdcores.model import Model
from vdcores.outputs import Top

_IMPOSSIBLE = -9999.0  # JSON has no infinity
_STAND_IN = secrets.token_hex(16)  # no client can write it


@dataclass
class Raw:
    """A value that is JSON already."""

    text: str


@dataclass
class RawList:
    """A list whose entries are JSON already."""

    entries: list[str] = field(default_factory=list)


def fragments(value: object) -> Iterator[str]:
    """Escapes all but ASCII, so that half a surrogate pair in a client's text can be echoed."""
    raws: list[Raw | RawList] = []

    def stand_in(raw: Raw | RawList) -> str:
        raws.append(raw)
        return _STAND_IN

    first, *others = json.dumps(value, default=stand_in).split(f'"{_STAND_IN}"')
    yield first
    for raw, following in zip(raws, others, strict=True):
        if isinstance(raw, Raw):
            yield raw.text + following
        else:
            yield "["
            for at in range(0, len(raw.entries), 256):
                yield (", " if at else "") + ", ".join(raw.entries[at : at + 256])
            yield "]" + following


def number(logprob: float) -> str:
    return f"{max(_IMPOSSIBLE, logprob)!r}"


@dataclass(frozen=True)
class Spelling:
    quoted: str
    head: str  # of an entry of logprobs, up to the number
    characters: int


class Spellings:
    """How tokens are written in logprobs."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.of = cache(self._spell)

    def _spell(self, token: int) -> Spelling:
        model = self._model
        data = model.tokenizer.token_bytes(token) if model.has_tokenizer else b"<%d>" % token
        quoted = json.dumps(data.decode(errors="backslashreplace"))
        head = f'{{"token": {quoted}, "bytes": {list(data)}, "logprob": '
        return Spelling(quoted, head, sum(byte & 0xC0 != 0x80 for byte in data))

    def entry(self, token: int, logprob: float, top: Top) -> str:
        """In the form of chat completions and of responses."""
        others = ", ".join([f"{self.of(other).head}{number(score)}}}" for other, score in top])
        return f'{self.of(token).head}{number(logprob)}, "top_logprobs": [{others}]}}'

    def table(self, scores: Top) -> str:
        """In the form of completions. Of tokens with the same text, the first is kept."""
        by_text: dict[str, float] = {}
        for token, logprob in scores:
            by_text.setdefault(self.of(token).quoted, logprob)
        return "{" + ", ".join([f"{text}: {number(logprob)}" for text, logprob in by_text.items()]) + "}"

    def ranked(self, token: int, logprob: float, rank: int, top: Top) -> str:
        """In the form of vLLM's prompt_logprobs."""
        scores = {token: (logprob, rank)}
        for place, (other, score) in enumerate(top, 1):
            scores.setdefault(other, (score, place))
        form = '"{}": {{"logprob": {}, "rank": {}, "decoded_token": {}}}'
        members = [form.format(t, number(score), at, self.of(t).quoted) for t, (score, at) in scores.items()]
        return "{" + ", ".join(members) + "}"
