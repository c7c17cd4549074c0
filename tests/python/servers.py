"""A server process on loopback, and a load of good, bad and impatient clients for it."""

import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log
        self.url = f"http://127.0.0.1:{port}/v1"

    def client(self, key="none"):
        import openai

        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0)

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    @contextmanager
    def open(self, path, body=None, headers=None, method=None):
        data = json.dumps(body) if isinstance(body, dict) else body
        with self.connect() as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
            with connection.getresponse() as response:
                yield response

    def call(self, path, body=None, headers=None):
        with self.open(path, body, headers) as response:
            return response.status, json.load(response)

    def metric(self, name):
        with self.open("/metrics") as response:
            found = re.search(f"^{re.escape(name)} (.*)", response.read().decode(), re.MULTILINE)
        return float(found[1]) if found else 0

    def is_idle(self):
        names = ("sequences_running", "sequences_waiting", "kv_pages_used")
        return not any(self.metric(f"vdcores_{name}") for name in names)


@contextmanager
def serve(model, *flags, env=None, python=sys.executable, positional=False):
    command = [python, "-m", "vdcores", "serve", *([] if positional else ["--model"]), model, "--port", "0"]
    command += ["--device", "cpu", "--served-model-name", "base", *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=env)

        def announced():
            text = Path(log.name).read_text()
            assert process.poll() is None, text
            return re.search(r"Serving base at .*:(\d+)/v1", text)

        try:
            yield Server(process, int(wait_until(announced)[1]), Path(log.name))
        finally:
            process.terminate()
            try:
                process.wait(90)
            finally:
                process.kill()
                print(text := Path(log.name).read_text())
        assert process.returncode == 0
        assert "--replicas" in flags or "Traceback" not in text


def events(response):
    """The data of a stream, which must end properly."""
    *lines, last = [line[6:] for line in response.read().decode().split("\n\n") if line]
    assert last == "[DONE]"
    return [json.loads(line) for line in lines]


def completion(max_tokens, **options):
    return {"prompt": "the", "max_tokens": max_tokens, "ignore_eos": True, "stream": True} | options


def run_mixed_load(server, seeds):
    def client(seed):
        generator = random.Random(seed)
        kind, length = generator.random(), generator.randint(1, 12)
        prompt = generator.choices(range(3, 300), k=generator.randint(1, 40))
        body = completion(length, prompt=prompt, seed=seed)
        if kind < 0.1:
            bad = generator.choice([json.dumps(body)[:-length], body | {"prompt": [-1]}])
            assert server.call("/v1/completions", bad)[0] == 400
        elif kind < 0.2:
            with server.connect() as connection:
                connection.request("POST", "/v1/completions", json.dumps(body | {"stream": False}))
        elif kind < 0.4:
            with server.open("/v1/completions", body | {"max_tokens": 900}) as response:
                assert response.readline().startswith(b"data: ")
        else:
            with server.open("/v1/completions", body) as response:
                reasons = [event["choices"][0]["finish_reason"] for event in events(response)]
            assert reasons == [None] * (length - 1) + ["length"]

    with ThreadPoolExecutor(200) as pool:
        list(pool.map(client, seeds))
    wait_until(server.is_idle)
