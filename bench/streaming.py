"""Times one streamed reply of any OpenAI-compatible server. It needs only the standard library."""

import json
import math
import os
import random
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any

# Made once, because it reads the certificates, which would count as latency.
OPENER = urllib.request.build_opener()


@dataclass
class Reply:
    arrivals_ms: list[float]  # of each event that holds tokens
    token_ids: list[int]  # if they were asked for
    prefilled_tokens: int
    generated_tokens: int

    @property
    def ttft_ms(self) -> float:
        return self.arrivals_ms[0]

    @property
    def tpot_ms(self) -> float:
        return (self.arrivals_ms[-1] - self.ttft_ms) / max(1, self.generated_tokens - 1)


def events(url: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    try:
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with OPENER.open(request, timeout=600) as response:
            for line in response:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    event = json.loads(data)
                    if "error" in event:
                        raise OSError(event["error"])
                    yield event
    except urllib.error.HTTPError as error:
        raise OSError(f"{error} {error.read().decode(errors='replace')}") from None
    except (HTTPException, ValueError) as error:
        raise OSError(error) from None


def complete(url: str, start: float, **options: Any) -> Reply:
    """Asks for exactly `max_tokens`, and times them from `start`. Any failure is an OSError."""
    body = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    ids: list[int] = []
    arrivals, usage = [], None
    for event in events(url.rstrip("/") + "/completions", body | options):
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            arrivals.append(1000 * (time.perf_counter() - start))
            ids += choice.get("token_ids") or []
    if not usage or not arrivals:
        raise OSError("the stream ended early, or without its usage")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Reply(arrivals, ids, usage["prompt_tokens"] - cached, usage["completion_tokens"])


def random_tokens(seed: str | None, count: int) -> list[int]:
    """Ids that every vocabulary has, so that a prompt's length is exact whatever the tokenizer."""
    return random.Random(seed).choices(range(32, 256), k=count)


def percentiles(samples: Iterable[float]) -> dict[str, float]:
    values = sorted(samples)
    ranks = {f"p{p}": math.ceil(p * len(values) / 100) - 1 for p in (50, 90, 99)} | {"max": -1}
    return {label: round(values[rank], 3) for label, rank in ranks.items() if values}
