"""Loads any OpenAI-compatible server with conversations, and prints its latency and its throughput.

Each client holds one conversation through /v1/completions. A turn sends the shared prompt, the
earlier turns and some new tokens.
"""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from streaming import Reply, complete, percentiles, random_tokens


def converse(flags: argparse.Namespace, client: int) -> list[Reply]:
    prompt = random_tokens(flags.seed, flags.shared_tokens)
    options = {"model": flags.model[client % len(flags.model)], "max_tokens": flags.output_tokens}
    turns = []
    for turn in range(flags.turns):
        prompt += random_tokens(f"{flags.seed} {client} {turn}", flags.input_tokens)
        turns.append(
            complete(flags.url, time.perf_counter(), prompt=prompt, return_token_ids=True, **options)
        )
        prompt += turns[-1].token_ids
    return turns


def summary(turns: list[Reply]) -> dict[str, dict[str, float]]:
    names = ("ttft_ms", "tpot_ms", "prefilled_tokens") if turns else ()
    return {name: percentiles(getattr(turn, name) for turn in turns) for name in names}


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
    except OSError as error:
        sys.exit(f"{flags.url}: {error}")
    seconds = time.perf_counter() - start
    report = {
        "first_turns": summary([turn for talk in talks for turn in talk[:1]]),
        "warm_turns": summary([turn for talk in talks for turn in talk[1:]]),
        "tokens_per_s": round(sum(t.generated_tokens for talk in talks for t in talk) / seconds, 1),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
