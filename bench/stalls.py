"""Starts a server, puts each of several hard loads on it, and prints how long others had to wait.

Meanwhile one client asks for /health, and another for one token. The exit status is 1 if /health ever
took longer than 0.2 s. It needs only the standard library, and a model with a tokenizer and a template.
"""

import argparse
import http.client
import json
import random
import re
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TARGET_SECONDS = 0.2
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER = [{"role": "user", "content": "Hello"}]
Body = dict[str, Any] | bytes | None


@dataclass
class Server:
    port: int
    log: Path
    tokens: int  # of each long reply

    def send(self, path: str, body: Body = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data)
        return connection

    def call(self, path: str, body: Body = None) -> tuple[int, bytes]:
        """The status, and the start of the reply."""
        with closing(self.send(path, body)) as connection:
            response = connection.getresponse()
            start = response.read(1 << 16)
            while response.read(1 << 16):
                pass
            return response.status, start

    def timed(self, path: str, body: Body) -> str:
        start = time.perf_counter()
        return f"{self.call(path, body)[0]} in {time.perf_counter() - start:.2f} s"

    def resident_mb(self) -> float:
        found = re.search(rb"^process_resident_memory_bytes (.*)", self.call("/metrics")[1], re.MULTILINE)
        return float(found[1]) / 1e6 if found else 0

    def wide(self, **options: Any) -> dict[str, Any]:
        body = {"messages": USER, "n": 128, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
        return body | {"max_tokens": self.tokens, "stream": True} | options


def with_schema(schema: dict[str, Any]) -> dict[str, Any]:
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"messages": USER, "max_tokens": 8, "response_format": response_format}


OPTIONAL = with_schema({"type": "object", "properties": {f"p{i}": {} for i in range(9000)}})
COSTLY = with_schema({"type": "integer", "multipleOf": 999_983})


def nothing(_: Server) -> str:
    time.sleep(1)
    return ""


def unfinished_characters(server: Server) -> str:
    tokenized = json.loads(server.call("/tokenize", {"prompt": "龘", "add_special_tokens": False})[1])
    length = min(30_000, tokenized["max_model_len"] - 8)
    body = {"prompt": "a", "max_tokens": length, "logit_bias": {tokenized["tokens"][0]: 100}, "stream": True}
    return f"{length} bytes: {server.timed(COMPLETIONS, body)}"


def schemas_of_clients_that_leave(server: Server) -> str:
    for body in [OPTIONAL, COSTLY] * 6:
        with closing(server.send(CHAT, body)):
            time.sleep(0.02)
    return "then a small schema: " + server.timed(CHAT, with_schema({"type": "boolean"}))


def never_read(server: Server) -> str:
    with closing(server.send(CHAT, server.wide(max_tokens=None))):
        time.sleep(5)
        early = server.resident_mb()
        time.sleep(5)
        return f"{server.resident_mb() - early:+.0f} MB in the second half"


def idle_connections(server: Server) -> str:
    with ExitStack() as stack:
        before = server.resident_mb()
        for _ in range(3000):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        time.sleep(1)
        return f"{server.resident_mb() - before:+.0f} MB while open"


def leave_in_mid_stream(server: Server) -> str:
    def leave(_: int) -> None:
        with closing(server.send(CHAT, server.wide(n=4))) as connection:
            connection.getresponse().read(10_000)

    before = len(server.log.read_text())
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(leave, range(50)))
    time.sleep(0.5)
    lines = [line for line in server.log.read_text()[before:].splitlines() if COMPLETIONS not in line]
    return f"{len(lines)} lines of log for 50 clients"


def long_prompt(server: Server, **options: Any) -> dict[str, Any]:
    length = min(128_000, json.loads(server.call("/v1/models")[1])["data"][0]["max_model_len"] - 8)
    return {"prompt": random.choices(range(32, 256), k=length), "max_tokens": 1} | options


def large_bodies(server: Server) -> str:
    fillings = (b"[],", b'"",', b"1.5,", b"7,", b'{"role":"user","content":"a"},')
    bodies = [b'{"messages":[' + filling * (8_000_000 // len(filling)) + b"0]}" for filling in fillings]
    bodies.append(b'{"prompt":[' + b"12345," * 1_390_000 + b"0]}")
    bodies.append(b'{"messages":[{"role":"user","content":"' + b"word " * 1_600_000 + b'"}]}')
    return ", ".join(server.timed(COMPLETIONS if b"prompt" in body[:9] else CHAT, body) for body in bodies)


LOADS: dict[str, Callable[[Server], str]] = {
    "nothing": nothing,
    "unfinished-characters": unfinished_characters,
    "optional-properties": lambda server: server.timed(CHAT, OPTIONAL),
    "costly-schema": lambda server: server.timed(CHAT, COSTLY),
    "schemas-that-leave": schemas_of_clients_that_leave,
    "wide-stream": lambda server: server.timed(CHAT, server.wide()),
    "wide-whole": lambda server: server.timed(CHAT, server.wide(stream=False)),
    "wide-long-prompt": lambda server: server.timed(COMPLETIONS, long_prompt(server, n=128)),
    "scoring": lambda server: server.timed(COMPLETIONS, long_prompt(server, echo=True, logprobs=20)),
    "never-read": never_read,
    "idle-connections": idle_connections,
    "leave-in-mid-stream": leave_in_mid_stream,
    "large-bodies": large_bodies,
}


def worst_wait(server: Server, path: str, body: Body, done: threading.Event) -> float:
    worst = 0.0
    while not done.wait(0.02):
        start = time.perf_counter()
        if (status := server.call(path, body)[0]) != 200:
            raise OSError(f"{path} answered {status}")
        worst = max(worst, time.perf_counter() - start)
    return worst


def measure(server: Server, load: Callable[[Server], str]) -> tuple[float, float, str]:
    done = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        health = pool.submit(worst_wait, server, "/health", None, done)
        token = pool.submit(worst_wait, server, COMPLETIONS, {"prompt": "a", "max_tokens": 1}, done)
        try:
            remark = load(server)
            time.sleep(0.1)
        finally:
            done.set()
        return health.result(), token.result(), remark


@contextmanager
def serve(flags: list[str], tokens: int) -> Iterator[Server]:
    command = [sys.executable, "-m", "vdcores", "serve", "--port", "0", "--no-api-key", *flags]
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stderr=file) as process:
        try:
            log = Path(file.name)
            while not (found := re.search(r"Serving .*:(\d+)/v1", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield Server(int(found[1]), log, tokens)
        finally:
            process.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `vdcores serve`.")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--tokens", type=int, default=500, help="of each of 128 choices (%(default)s)")
    flags, server_flags = parser.parse_known_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (3500, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    waits = []
    with serve(server_flags, flags.tokens) as server:
        print(f"{'load':22} {'/health':>9} {'one token':>10}  the load itself")
        for name in flags.loads:
            health, token, remark = measure(server, LOADS[name])
            print(f"{name:22} {health:7.3f} s {token:8.3f} s  {remark}", flush=True)
            waits.append(health)
    return int(max(waits) > TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
