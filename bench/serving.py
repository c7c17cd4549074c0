"""Sends requests to any OpenAI-compatible server at rising rates, and draws latency against throughput.

Arrivals are a Poisson process, and lengths are log-normal. A seed gives every server the same of both.
Each rate adds a line to FOLDER/serving.jsonl, and FOLDER/serving.svg shows all the servers in that file.

    python bench/serving.py --url http://127.0.0.1:8000/v1 --model llama-3.1-8b --name ours --output results
"""

import argparse
import json
import math
import random
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, pairwise
from pathlib import Path
from threading import Event
from typing import Any

from streaming import Reply, complete, percentiles, random_tokens
from svg import picture, text
from torch_baseline.command_line import count

Line = dict[str, Any]

SPREAD, LONGEST = 0.8, 8  # the deviation of a length's logarithm, and the most that it has of the median
TRAFFIC = ("seed", "seconds", "input_tokens", "output_tokens")
PANELS = {"ttft_ms": "Time to the first token, ms", "gap_ms": "Time between tokens, ms"}
COLOURS = ("#1f6fb5", "#c8551b", "#2c8a4b", "#8454a8", "#777")


def traffic(flags: argparse.Namespace, rate: float) -> list[tuple[float, int, int]]:
    """When each request is due, and the lengths of its prompt and its reply."""
    draw = random.Random(f"{flags.seed} {float(rate)}")

    def length(median: int) -> int:
        return math.ceil(median * min(draw.lognormvariate(0, SPREAD), LONGEST))

    requests, due = [], 0.0
    while due < flags.seconds:
        requests.append((due, length(flags.input_tokens), length(flags.output_tokens)))
        due += draw.expovariate(rate)
    return requests


def send(flags: argparse.Namespace) -> list[tuple[float, Reply | str]]:
    """Each request's time and its reply or error. The rates follow each other, until a request fails.

    No request waits for another, and each is timed from when it was due, so a backlog shows.
    """
    failed, start, pending = Event(), time.perf_counter(), []

    def ask(due: float, prompt: int, reply: int) -> tuple[float, Reply | str]:
        try:  # with new tokens each time, so that no prompt is cached
            tokens = random_tokens(None, prompt)
            return due, complete(flags.url, start + due, model=flags.model, prompt=tokens, max_tokens=reply)
        except OSError as error:
            failed.set()
            return due, str(error)

    stages = enumerate(traffic(flags, rate) for rate in flags.rates)
    requests = [(i * flags.seconds + due, *lengths) for i, stage in stages for due, *lengths in stage]
    with ThreadPoolExecutor(len(requests)) as pool:
        for request in requests:
            if failed.wait(start + request[0] - time.perf_counter()):
                break
            pending.append(pool.submit(ask, *request))
    return [future.result() for future in pending]


def summary(results: list[tuple[float, Reply | str]], begin: float, end: float) -> Line:
    """Of the seconds of one rate. In their first third the server settles, so it is left out."""
    first = begin + (end - begin) / 3
    own = [result for due, result in results if begin <= due < end]
    errors = [result for result in own if isinstance(result, str)]
    replies = [(due, reply) for due, reply in results if isinstance(reply, Reply)]
    # The events of each reply within those seconds, and the tokens that an event holds.
    parts = [
        (
            [ms for ms in r.arrivals_ms if first <= due + ms / 1000 < end],
            r.generated_tokens / len(r.arrivals_ms),
        )
        for due, r in replies
    ]
    return {
        "requests": len(own),
        "failed": len(errors),
        "error": next(iter(errors), None),
        "tokens_per_s": round(sum(len(times) * size for times, size in parts) / (end - first), 1),
        "ttft_ms": percentiles(reply.ttft_ms for due, reply in replies if first <= due < end),
        "gap_ms": percentiles(b - a for times, _ in parts for a, b in pairwise(times)),
        "tpot_ms": percentiles((t[-1] - t[0]) / (len(t) - 1) / size for t, size in parts if len(t) > 1),
    }


def panel(servers: dict[str, list[Line]], key: str, left: int) -> list[str]:
    """Throughput to the right, and time upwards in powers of ten."""
    top, width, height = 70, 340, 260
    lines = [line for own in servers.values() for line in own]
    most = max(1, *(line["tokens_per_s"] for line in lines))
    powers = [math.log10(max(line[key][rank], 0.01)) for line in lines for rank in ("p50", "p99")]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def y(ms: float) -> int:
        return round(top + height * (high - math.log10(max(ms, 0.01))) / (high - low))

    shapes = [text(left, top - 12, PANELS[key])]
    shapes.append(text(left + width / 2, top + height + 38, "Generated tokens a second", "middle"))
    for ms in (10.0**power for power in range(low, high + 1)):
        shapes.append(f'<path d="M{left} {y(ms)}h{width}" stroke="#ddd"/>')
        shapes.append(text(left - 6, y(ms) + 4, f"{ms:,g}", "end"))
    shapes += [
        text(left + width * i / 4, top + height + 18, f"{most * i / 4:,.0f}", "middle") for i in range(5)
    ]
    for own, colour in zip(servers.values(), cycle(COLOURS)):
        for rank, dashes in (("p50", "none"), ("p99", "4")):
            points = [(round(left + width * line["tokens_per_s"] / most), y(line[key][rank])) for line in own]
            path = " ".join(f"{a},{b}" for a, b in points)
            shapes.append(
                f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-dasharray="{dashes}"/>'
            )
            shapes += [f'<circle cx="{a}" cy="{b}" r="3" fill="{colour}"/>' for a, b in points]
    return shapes


def chart(lines: list[Line]) -> str:
    servers = {line["name"]: [other for other in lines if other["name"] == line["name"]] for line in lines}
    shapes = [text(840, 24, "Solid: median. Dashed: 99th percentile", "end")]
    for i, (name, colour) in enumerate(zip(servers, cycle(COLOURS))):
        shapes.append(text(70 + 130 * i, 24, f"■ {name}", colour=colour))
    return picture(
        880, 380, shapes + [s for i, key in enumerate(PANELS) for s in panel(servers, key, 70 + 430 * i)]
    )


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--url", required=True, help="such as http://127.0.0.1:8000/v1")
    add("--model", required=True)
    add("--name", required=True, help="of this server in the chart")
    add("--output", type=Path, required=True, metavar="FOLDER")
    add("--rates", nargs="+", type=rate, default=[1, 2, 4, 8, 16, 24, 32, 40], help="requests a second")
    add("--seconds", type=count, default=30, help="of arrivals at each rate (%(default)s)")
    add("--input-tokens", type=count, default=512, help="the median (%(default)s)")
    add("--output-tokens", type=count, default=192, help="the median (%(default)s)")
    add("--seed", type=int, default=0)
    flags = parser.parse_args()
    flags.rates = sorted(set(flags.rates))
    with suppress(ValueError, OSError):  # each request holds a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    results = flags.output / "serving.jsonl"
    lines = [json.loads(line) for line in results.read_text("utf-8").splitlines()] if results.exists() else []
    if any(
        line["name"] == flags.name or any(line[k] != getattr(flags, k) for k in TRAFFIC) for line in lines
    ):
        parser.error(f"{results} holds a run of this name, or of other traffic; give another --output")
    try:
        flags.output.mkdir(parents=True, exist_ok=True)
        # A request as long as the longest warms the server up, and shows at once whether that fits.
        prompt = random_tokens(None, LONGEST * (flags.input_tokens + flags.output_tokens - 1))
        complete(flags.url, 0, model=flags.model, prompt=prompt, max_tokens=LONGEST)
    except OSError as error:
        sys.exit(f"{flags.url}: {error}")
    sent, head = send(flags), {key: getattr(flags, key) for key in ("name", "model", *TRAFFIC)}
    for i, requests_per_s in enumerate(flags.rates):
        line = head | {"rate": requests_per_s} | summary(sent, i * flags.seconds, (i + 1) * flags.seconds)
        lines.append(line)
        print(json.dumps(line), flush=True)
        with results.open("a", encoding="utf-8") as raw:
            print(json.dumps(line), file=raw)
        if line["failed"]:  # those that are left would flatter the server
            sys.exit(f"{line['failed']} requests failed at the rate {requests_per_s:g}: {line['error']}")
        if not all(map(line.get, PANELS)):
            print(f"The rate {requests_per_s:g} is not drawn: too few requests came.", file=sys.stderr)
        if drawn := [line for line in lines if all(map(line.get, PANELS)) and not line["failed"]]:
            (flags.output / "serving.svg").write_text(chart(drawn), "utf-8")


if __name__ == "__main__":
    main()
