"""Logprobs in vLLM's shape: for each position, a mapping from token ids."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vdcores.outputs import RequestOutput, Top
from vdcores.tokenizer import Tokenizer


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None  # 1 for the likeliest token
    decoded_token: str | None = None


class TokenLogprobs(float, Mapping[int, Logprob]):
    """A token's logprob, which also maps that token and the likeliest others to theirs."""

    entries: dict[int, Logprob]

    def __getitem__(self, token: int) -> Logprob:
        return self.entries[token]

    def __iter__(self) -> Iterator[int]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


def _entries(
    token: int, logprob: float, rank: int | None, top: Top, tokenizer: Tokenizer | None
) -> dict[int, Logprob]:
    entries = {token: Logprob(logprob, rank)}
    entries |= {other: Logprob(value, place) for place, (other, value) in enumerate(top, 1)}
    if tokenizer:
        for other, entry in entries.items():
            entry.decoded_token = tokenizer.token_bytes(other).decode(errors="replace")
    return entries


def token_logprobs(token: int, logprob: float, top: Top, tokenizer: Tokenizer | None) -> TokenLogprobs:
    result = TokenLogprobs(logprob)
    result.entries = _entries(token, logprob, None, top, tokenizer)
    return result


def prompt_logprobs(result: RequestOutput, tokenizer: Tokenizer | None) -> list[dict[int, Logprob] | None]:
    """Nothing predicts the first token, so it has None."""
    scored = zip(result.prompt_token_ids[1:], result.prompt_scores, strict=True)
    return [None, *(_entries(token, value, rank, top, tokenizer) for token, (value, rank, top) in scored)]
