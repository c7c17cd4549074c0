"""Checks too slow for every commit: `pytest -m release` runs them."""

import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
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


def test_replicas_harm_nothing_else_on_a_cluster(tiny_model, tmp_path, monkeypatch):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray, ray_serve = pytest.importorskip("ray"), pytest.importorskip("ray.serve")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def refusal(*others, model=tiny_model):
        command = [sys.executable, "-m", "vdcores", "serve", model, "--device", "cpu", *flags, *others]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 2, done.stderr
        return done.stderr

    @ray_serve.deployment(name="vdcores", ray_actor_options={"num_cpus": 0})
    def neighbour():
        return {"alive": True}

    cluster = ray.init("local", include_dashboard=False)
    flags = ["--replicas", "1", "--ray-address", cluster.address_info["gcs_address"]]
    try:
        ray_serve.start(http_options={"host": "127.0.0.1", "port": port})
        ray_serve.run(neighbour.bind(), name="vdcores", route_prefix="/neighbour")
        assert f"--port {port}" in refusal("--port", "1")
        with serve(tiny_model, *flags) as server:
            assert server.port == port
            assert "has an application at /" in refusal()
            assert server.call("/v1/completions", completion(3, stream=False))[0] == 200
            assert server.call("/v1/models", None, {"host": "other.example"})[0] == 403
        assert "did not start" in refusal(model=tmp_path)
        assert list(ray_serve.status().applications) == ["vdcores"]
        assert server.call("/neighbour") == (200, {"alive": True})
    finally:
        ray_serve.shutdown()
        ray.shutdown()


def test_lm_evaluation_harness_scores_as_with_transformers(real_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    lm_eval = pytest.importorskip("lm_eval")
    questions = [
        ("The capital of France is", ["Paris", "a large dog", "Rome"]),
        ("Water freezes at zero degrees", ["Celsius", "of freedom", "north of the equator"]),
        ("Two plus two equals", ["four", "five", "twenty-two"]),
        ("Bees live in a hive. " * 30 + "They make", ["honey", "steel bridges", "milk and cheese"]),
    ]
    lines = (json.dumps({"text": text, "choices": choices}) for text, choices in questions)
    (tmp_path / "task.jsonl").write_text("\n".join(lines))
    files = {"data_files": {"test": str(tmp_path / "task.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "text", "doc_to_choice": "choices"}
    task |= {"doc_to_target": 0, "metric_list": [{"metric": "acc"}]}

    def scores(backend, **options):
        manager = pytest.importorskip("lm_eval.tasks").TaskManager(include_defaults=False)
        results = lm_eval.simple_evaluate(backend, options, [dict(task)], device="cpu", task_manager=manager)
        samples = sorted(results["samples"]["local"], key=lambda sample: sample["doc_id"])
        return np.array([score for sample in samples for score, _ in sample["filtered_resps"]])

    exact, rounded = (scores("hf", pretrained=str(real_model), dtype=t) for t in ("float32", "bfloat16"))
    with serve(real_model) as server:
        url = f"{server.url}/completions"
        ours = scores("local-completions", model="base", base_url=url, tokenizer=str(real_model))
    error, tolerance = np.abs(ours - exact).max(), 2 * np.abs(rounded - exact).max()
    print(f"error: {error:.4f}, and that of transformers' bf16: {tolerance / 2:.4f}")
    assert len(ours) == 12 and error <= tolerance


def without_toolkit(folder):
    """The environment of a machine that has no nvcc, and an empty cache of kernels."""
    hidden = ("PYTHONPATH", "LD_LIBRARY_PATH", "CUDA", "VDCORES_")
    env = {key: value for key, value in os.environ.items() if not key.startswith(hidden)}
    (folder / "bin").mkdir()
    # The other folders stay as they are, since apt looks for its helpers as a user who cannot read ours.
    places = env["PATH"].split(os.pathsep)
    with_nvcc = [place for place in places if Path(place, "nvcc").exists()]
    for program in (program for place in with_nvcc for program in Path(place).absolute().glob("*")):
        link = folder / "bin" / program.name
        if program.name not in ("nvcc", "ptxas") and not link.is_symlink():
            link.symlink_to(program)
    path = os.pathsep.join(str(folder / "bin") if place in with_nvcc else place for place in places)
    nowhere = str(folder / "nowhere")
    env |= {"PATH": path, "CUDA_HOME": nowhere, "CUDA_PATH": nowhere}
    return env | {"VDCORES_CACHE_DIR": str(folder / "kernels")}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_clean_install_answers(source, real_model, tmp_path):
    env = without_toolkit(tmp_path)

    def run(*command, **variables):
        return subprocess.check_output(command, cwd=tmp_path, env=env | variables, text=True)

    run(os.environ.get("VDCORES_TEST_PYTHON", sys.executable), "-m", "venv", "venv")
    pip, python, vdcores = (tmp_path / "venv" / "bin" / name for name in ("pip", "python", "vdcores"))
    package = f"git+{REPOSITORY.as_uri()}" if source == "git" else os.environ.get("VDCORES_TEST_WHEEL")
    if not package:
        run(pip, "wheel", "--no-deps", REPOSITORY)
        (package,) = tmp_path.glob("vdcores-*.whl")
    run(pip, "install", package)
    assert "torch" not in run(pip, "list")
    model = ["--model", real_model]
    for device in ["cpu", "cuda"] if Path("/dev/nvidiactl").exists() else ["cpu"]:
        question = ["--chat", QUESTION, "--max-tokens", "30", "--device", device]
        assert "Paris" in run(vdcores, "generate", *model, *question)
    assert "ms_per_step" in run(vdcores, "bench", *model, "--batch", "1", "--steps", "2", "--json")
    with serve(real_model, env=env, python=python) as server:
        check_chat(server)

    # The loader may know a toolkit too, so it is asked which libraries it opened.
    sizes = ["--max-num-seqs", "1", "--max-num-batched-tokens", "16"]
    tracing = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(tmp_path / "loader")}
    assert "linear<1,packed12>" in run(vdcores, "compile", *model, "--machine", "rtx-4090", *sizes, **tracing)
    assert any((tmp_path / "kernels").rglob("*"))
    opened = re.findall("calling init: (.*)", "".join(log.read_text() for log in tmp_path.glob("loader.*")))
    compilers = [Path(library) for library in opened if "libnvrtc" in library]
    assert compilers and all(library.is_relative_to(tmp_path / "venv") for library in compilers)
    assert not any("libfmt" in library for library in opened)

    example = shutil.copytree(REPOSITORY / "examples" / "own_operator", tmp_path / "example")
    build = "from vdcores import graph; graph.build_plugin('ops.so', ['example/my_norm.h'], ['MyNorm'])"
    run(python, "-c", build)
    assert "is right" in run(python, example / "check.py", tmp_path / "ops.so", "cpu")
