"""Checks too slow for every commit: `pytest -m release` runs them."""

import http.client
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from servers import completion, events, run_mixed_load, serve, wait_until

pytestmark = pytest.mark.release
REPOSITORY = Path(__file__).parents[2]
QUESTION = "What is the capital of France?"


def check_chat(server):
    schema = {"properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
    schema |= {"type": "object", "additionalProperties": False}
    body = {"messages": [{"role": "user", "content": QUESTION}], "stream": True}
    body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    with server.open("/v1/chat/completions", body) as response:
        text = "".join(event["choices"][0]["delta"].get("content", "") for event in events(response))
    assert text == '{"city": "Paris"}'


def test_memory_is_level_over_ten_thousand_requests(tiny_model):
    with serve(tiny_model, "--kv-cache-tokens", "8192") as server:
        resident = []
        for start in range(0, 10_000, 1000):
            run_mixed_load(server, range(start, start + 1000))
            resident.append(server.metric("process_resident_memory_bytes"))
    print("resident MB:", [round(size / 1e6) for size in resident])
    assert 0 < resident[-1] <= 1.1 * resident[0]


def test_replicas_outlive_one_that_is_killed(real_model, tmp_path):
    psutil = pytest.importorskip("psutil")
    pytest.importorskip("ray.serve")
    # Without this file, Ray asks the clouds' metadata services where it is running.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = os.environ | {"HOME": str(tmp_path)}

    def finish(response):
        try:
            return events(response)[-1]["choices"][0]["finish_reason"]
        except (http.client.IncompleteRead, ConnectionError):
            return "broken"

    def ask(_):
        with server.open("/v1/completions", completion(3)) as response:
            return finish(response) if response.status == 200 else response.status

    def find_replicas():
        children = {child.pid for child in psutil.Process(server.process.pid).children(recursive=True)}
        ours = [process for process in psutil.process_iter(["cmdline"]) if process.pid in children]
        return [process for process in ours if "ServeReplica" in " ".join(process.info["cmdline"] or ())]

    with serve(real_model, "--replicas", "2", "--threads", "1", env=env) as server:
        replicas = find_replicas()
        assert len(replicas) == 2
        with ThreadPoolExecutor(8) as pool:
            started = []

            def long_stream(_):
                with server.open("/v1/completions", completion(100)) as response:
                    started.append(response.readline())
                    return finish(response)

            outcomes = pool.map(long_stream, range(8))
            wait_until(lambda: len(started) == 8)
            replicas[0].kill()
            assert set(outcomes) == {"length", "broken"}
            assert set(pool.map(ask, range(16))) == {"length"}
        check_chat(server)
        wait_until(lambda: set(find_replicas()) - set(replicas))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_answers(source, real_model, tmp_path):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    run(sys.executable, "-m", "venv", "venv")
    programs = tmp_path / "venv" / "bin"
    package = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":
        run(programs / "pip", "wheel", "--no-deps", REPOSITORY)
        (package,) = tmp_path.glob("vdcores-*.whl")
    run(programs / "pip", "install", package)
    assert "torch" not in run(programs / "pip", "list")
    question = ["--chat", QUESTION, "--max-tokens", "30"]
    assert "Paris" in run(programs / "vdcores", "generate", "--model", real_model, *question)
    bench = ["--model", real_model, "--batch", "1", "--steps", "2", "--json"]
    assert "ms_per_step" in run(programs / "vdcores", "bench", *bench)
    with serve(real_model, env=env, python=programs / "python") as server:
        check_chat(server)
