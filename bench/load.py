"""Loads any OpenAI-compatible server, and prints percentiles of its latency and its throughput.

Each client holds one conversation through /v1/completions. A turn sends the shared prompt, the
earlier turns and some new tokens, all as random token ids, so that lengths are exact whatever the
tokenizer. It needs only the standard library.
"""

import argparse
import json
import math
import os
import random
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

# Made once, because it reads the certificates, which would count as latency.
OPENER = urllib.request.build_opener()


@dataclass
class Turn:
    ttft_ms: float
    tpot_ms: float
    prefilled_tokens: int
    generated_tokens: int


def stream(url: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("OPENAI_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    with OPENER.open(request, timeout=600) as response:
        for line in response:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                chunk = json.loads(data)
                if "error" in chunk:
                    raise OSError(chunk["error"])
                yield chunk


def random_tokens(seed: str, count: int) -> list[int]:
    return random.Random(seed).choices(range(32, 256), k=count)  # ids that every vocabulary has


def converse(flags: argparse.Namespace, client: int) -> list[Turn]:
    prompt = random_tokens(flags.seed, flags.shared_tokens)
    options = {
        "model": flags.model[client % len(flags.model)],
        "max_tokens": flags.output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    turns = []
    for turn in range(flags.turns):
        prompt += random_tokens(f"{flags.seed} {client} {turn}", flags.input_tokens)
        start, arrivals, usage = time.perf_counter(), [], None
        for chunk in stream(flags.url.rstrip("/") + "/completions", options | {"prompt": prompt[:]}):
            usage = chunk.get("usage") or usage
            for choice in chunk["choices"]:
                arrivals.append(1000 * (time.perf_counter() - start))
                prompt += choice.get("token_ids") or []
        if not usage or not arrivals:
            raise OSError("the stream ended early, or without its usage")
        generated = usage["completion_tokens"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        tpot = (arrivals[-1] - arrivals[0]) / max(1, generated - 1)
        turns.append(Turn(arrivals[0], tpot, usage["prompt_tokens"] - cached, generated))
    return turns


def summary(turns: list[Turn]) -> dict[str, dict[str, float]]:
    result = {}
    for name in ("ttft_ms", "tpot_ms", "prefilled_tokens") if turns else ():
        values = sorted(getattr(turn, name) for turn in turns)
        ranks = {f"p{p}": math.ceil(p * len(values) / 100) - 1 for p in (50, 90, 99)} | {"max": -1}
        result[name] = {label: round(values[rank], 3) for label, rank in ranks.items()}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", required=True, help="such as http://127.0.0.1:8000/v1")
    parser.add_argument("--model", required=True, nargs="+", help="dealt to the clients in turn")
    sizes = {"clients": 8, "turns": 4, "shared-tokens": 0, "input-tokens": 200, "output-tokens": 60}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    parser.add_argument("--seed", default=str(time.time()), help="default: new, so nothing is cached")
    flags = parser.parse_args()
    start = time.perf_counter()
    try:
        with ThreadPoolExecutor(flags.clients) as pool:
            talks = list(pool.map(lambda client: converse(flags, client), range(flags.clients)))
    except (OSError, ValueError) as error:
        detail = error.read().decode() if isinstance(error, urllib.error.HTTPError) else ""
        sys.exit(f"{flags.url}: {error} {detail}")
    seconds = time.perf_counter() - start
    report = {
        "first_turns": summary([turn for talk in talks for turn in talk[:1]]),
        "warm_turns": summary([turn for talk in talks for turn in talk[1:]]),
        "tokens_per_s": round(sum(t.generated_tokens for talk in talks for t in talk) / seconds, 1),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
