"""The commands, as a user runs them."""

import io
import json
import platform
import shlex
import shutil
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import safetensors.torch
import torch

from checkpoints import edit_json, make_tokenizer
from vdcores._core import Engine
from vdcores.cli import main
from vdcores.cli.verify import compare

COMMAND = [sys.executable, "-m", "vdcores"]
SHORT = ["--max-tokens", "6", "--ignore-eos"]
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def run(capsys, folder):
    def run(command, *arguments, device="cpu"):
        capsys.readouterr()
        try:
            status = main([command, "--model", str(folder), "--device", device, *map(str, arguments)])
        except SystemExit as usage:
            status = usage.code
        return status, *capsys.readouterr()

    return run


def edit_weights(folder, edit):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    edit(weights)
    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def test_the_real_model_answers(real_model):
    question = ["--chat", "What is the capital of France?", "--max-tokens", "30"]
    command = [*COMMAND, "generate", "--model", real_model, *question]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Paris" in done.stdout
    assert "Running on" in done.stderr


def test_start_up_imports_no_heavy_library():
    code = "import sys, vdcores.cli.commands; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "starlette", "uvicorn", "llguidance", "huggingface_hub"} & set(modules)


def test_json_and_streamed_text_agree(run, tmp_path):
    (tmp_path / "prompt").write_bytes("the\r\ncafé".encode("utf-16"))
    report = json.loads(run("generate", "--prompt-file", tmp_path / "prompt", "--json", *SHORT)[1])
    assert report["prompt_token_ids"] == make_tokenizer().encode("the\ncafé").ids
    assert len(report["token_ids"]) == len(report["logprobs"]) == 6
    assert report["finish_reason"] == "length"
    assert report.keys() >= {"device", "ttft_ms", "tpot_ms"}
    assert run("generate", "the\ncafé", *SHORT)[:2] == (0, report["text"] + "\n")


def test_token_ids_need_no_tokenizer(run, folder):
    (folder / "tokenizer.json").unlink()
    tokens = json.loads(run("generate", "--token-ids", "1,2,3", "--json", *SHORT)[1])["token_ids"]
    assert run("generate", "--token-ids", "[1, 2, 3]", *SHORT)[1].split() == [",".join(map(str, tokens))]
    status, _, error = run("generate", "text")
    assert (status, "no tokenizer.json" in error) == (2, True)


def test_a_bad_line_of_requests_spares_the_others(run, tmp_path):
    lines = [
        '{"prompt": "a\u2028b", "max_tokens": 2, "seed": null}',
        "",
        "{broken",
        '{"prompt": [1, 99999]}',
        '{"prompt": "a", "temprature": 1}',
        '{"prompt": "a", "adapter": "absent"}',
        '{"messages": [{"role": "user", "content": "hi"}]}',
    ]
    (tmp_path / "r.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    status, out, _ = run("generate", "--requests", tmp_path / "r.jsonl", *SHORT)
    first, *bad, last = map(json.loads, out.splitlines())
    assert (status, len(first["token_ids"]), len(last["token_ids"])) == (2, 2, 6)
    for report, cause in zip(bad, ["line 3", "99999", "temprature", "absent"], strict=True):
        assert cause in report["error"]


def test_an_adapter_is_never_passed_over_in_silence(run, tiny_adapter, folder, tmp_path):
    lora = ["--lora", f"sql={tiny_adapter}", "--temperature", 0, *SHORT]
    assert "--adapter sql" in run("generate", "a", *lora)[2]
    lines = [json.dumps({"prompt": "a", "model": name}) for name in (f"{folder}/", "sql", "sq1")]
    (tmp_path / "r.jsonl").write_text("\n".join(lines))
    out = run("generate", "--requests", tmp_path / "r.jsonl", *lora)[1]
    base, adapted, mistyped = map(json.loads, out.splitlines())
    assert base["logprobs"] != adapted["logprobs"]
    assert "sq1" in mistyped["error"]


def test_an_adapter_that_fails_on_first_use_is_bad_input(run, tiny_adapter, tmp_path):
    file = shutil.copytree(tiny_adapter, tmp_path / "nan") / "adapter_model.safetensors"
    spoiled = {name: tensor * torch.nan for name, tensor in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(spoiled, file)
    status, _, error = run("generate", "a", "--lora", f"nan={file.parent}", "--adapter", "nan")
    assert (status, "not finite" in error) == (2, True)


def cut(path):
    path.write_bytes(path.read_bytes()[:-1000])


DAMAGE = {
    "cut-off weights": (lambda f: cut(f / "model.safetensors"), "model.safetensors"),
    "cut-off tokenizer": (lambda f: cut(f / "tokenizer.json"), "tokenizer.json"),
    "no config": (lambda f: (f / "config.json").unlink(), "config.json"),
    "a wrong shape": (lambda f: edit_json(f / "config.json", intermediate_size=384), "mlp."),
    "no head": (lambda f: edit_weights(f, lambda w: w.pop("lm_head.weight")), "lm_head.weight"),
    "a NaN": (lambda f: edit_weights(f, lambda w: w["lm_head.weight"][7].fill_(torch.nan)), "not finite"),
    "only .bin": (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), ".bin"),
    "an LFS pointer": (
        lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
        "LFS",
    ),
    "an unknown family": (
        lambda f: edit_json(f / "config.json", model_type="mamba", architectures=["mamba"]),
        "mamba",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint_is_refused(name, run, folder):
    damage, cause = DAMAGE[name]
    damage(folder)
    status, out, error = run("generate", "--token-ids", "1")
    assert (status, out) == (2, "")
    assert cause in error


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--token-ids", "1,509"], "509"),
        (["--token-ids", "1,-4"], "-4"),
        (["--token-ids", str(2**40)], "out of range"),
        (["--token-ids", "1,x"], "--token-ids"),
        (["--prompt-file", "absent.txt"], "absent.txt"),
        (["--chat", ""], "empty"),
        (["a", "--token-ids", "1"], "not allowed with"),
        (["a", "--max-tokens", "0"], "--max-tokens"),
        (["a", "--max-tokens", "5000"], "max_model_len"),
        (["a", "--temperature", "-1"], "temperature"),
        (["a", "--top-p", "nan"], "top_p"),
        (["a", "--adapter", "x"], "--lora x=DIR"),
        (["a", "--device", "tpu"], "tpu"),
        (["a", "--threads", "1025"], "threads must be from 0 to 1024"),
        (["a\udcff"], "Unicode"),
        pytest.param(["a", "--device", "cuda"], "cuda", marks=without_gpu),
    ],
)
def test_bad_usage_names_its_cause(arguments, cause, run):
    status, out, error = run("generate", *arguments)
    assert (status, out) == (2, "")
    assert cause.lower() in error.lower()


@pytest.mark.gpu
def test_too_little_memory_is_refused(run):
    status, _, error = run("generate", "a", "--kv-cache-tokens", 2_000_000_000, device="cuda")
    assert (status, "memory" in error) == (2, True)


def test_chat_reuses_earlier_turns(run, monkeypatch):
    turns = ["the city " * 80, "more", "x" * 2000, "/reset", "anew"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(turns)))
    status, _, error = run("chat", *SHORT)
    first, second, refused, fresh = error.splitlines()[-4:]
    assert (status, "tokens/s" in first, "max_model_len" in refused) == (0, True, True)
    assert ["; 0 of" in line for line in (first, second, fresh)] == [True, False, True]


@pytest.mark.parametrize(("flag", "value"), [("temperature", -1), ("max_tokens", 5000)])
def test_chat_refuses_bad_options_before_the_first_turn(flag, value, run):
    status, _, error = run("chat", "--" + flag.replace("_", "-"), value)
    assert (status, flag in error) == (2, True)


def test_only_a_shape_is_said_to_be_random(run):
    one_token = ["generate", "--token-ids", "1", "--max-tokens", 1]
    assert "random weights" in run(*one_token, "--model", "smollm2-135m")[2]
    assert "random weights" not in run(*one_token)[2]


def test_chat_refuses_a_line_that_is_not_text_alone(run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\nok\n"), "utf-8"))
    status, _, error = run("chat", "--max-tokens", 2, "--ignore-eos")
    assert (status, error.count("not valid Unicode"), error.count("[2 tokens")) == (0, 1, 1)


@pytest.fixture
def interruptible_children():
    """A shell's background job ignores SIGINT, and its children would too."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("interruptible_children")
def test_chat_survives_ctrl_c(real_model):
    command = [*COMMAND, "chat", "--model", real_model, "--max-tokens", "4000", "--ignore-eos"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **pipes) as chat:
        assert any("Running on" in line for line in chat.stdout)
        for _ in range(2):
            print("Count.", file=chat.stdin, flush=True)
            assert chat.stdout.read(1)
            chat.send_signal(signal.SIGINT)
            summary = next(line for line in chat.stdout if "prompt tokens reused" in line)
            assert not summary.startswith("[4000 ")
        chat.communicate(timeout=60)
    assert chat.returncode == 0


@pytest.mark.usefixtures("interruptible_children")
@pytest.mark.parametrize("modules", [["typing", "vdcores.terminal"], ["vdcores._core"]])
def test_ctrl_c_during_the_imports_gives_a_line(modules):
    program = f"""
import os, sys
sys.addaudithook(lambda event, of: event == "import" and of[0] in {modules} and os.kill(os.getpid(), 2))
from vdcores.__main__ import main
sys.exit(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "vdcores: interrupted\n")


@pytest.mark.parametrize(
    ("redirection", "status", "line"),
    [
        ("> /dev/full", 1, "cannot write the output: No space left on device"),
        ("--json >&- <&-", 1, "cannot write the output: Bad file descriptor"),
        ("2> /dev/full", 0, ""),
        ("2>&-", 0, ""),
    ],
)
def test_an_output_that_cannot_be_written_gives_a_line(redirection, status, line, tiny_model):
    command = shlex.join([*COMMAND, "generate", str(tiny_model), "a", "--device", "cpu", *SHORT])
    done = subprocess.run(f"{command} {redirection}", shell=True, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[1:]) == (status, [f"vdcores: error: {line}"] * status)


def test_control_characters_from_a_file_are_spelled_out(run, folder):
    edit_json(folder / "config.json", model_type="\x1b]0;title\x07\x9b2J", architectures=[])
    status, _, error = run("generate", "a")
    assert (status, "title" in error, error.strip().isprintable()) == (2, True, True)


def test_the_model_may_follow_the_flags(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("hi"))
    assert main(["chat", "--device", "cpu", *SHORT, str(tiny_model)]) == 0
    for words, cause in [([], "give a model"), ([str(tiny_model), "--colour", "red"], "--colour")]:
        with pytest.raises(SystemExit, match="2"):
            main(["chat", *words])
        assert cause in capsys.readouterr().err.splitlines()[-1]


def test_vllms_flags_are_taken_or_refused_by_name(tiny_model, tiny_adapter, capsys):
    line = f"""generate {tiny_model} a --device cpu --max_model_len 1k -tp 1 --dtype bfloat16 --enforce-eager
        --trust-remote-code --swap-space 0 --enable-lora --lora-modules a={tiny_adapter} b={tiny_adapter}
        --task generate --config-format hf --distributed-executor-backend mp --disable-custom-all-reduce
        --adapter b --enable-chunked-prefill --generation-config vllm --max-tokens"""
    assert main([*line.split(), "2"]) == 0
    for more, cause in [("2000", "holds 1000"), ("2 -tp 2", "tensor_parallel_size"), ("2 -q awq", "awq")]:
        assert main([*line.split(), *more.split()]) == 2
        assert cause in capsys.readouterr().err


@without_gpu
def test_verify_needs_a_gpu(run):
    status, out, error = run("verify", device="auto")
    assert (status, out, "cuda" in error.lower()) == (2, "", True)


@pytest.mark.gpu
def test_verify_passes_on_the_real_model(real_model):
    assert main(["verify", "--model", str(real_model)]) == 0


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (0.7, False), (float("nan"), False)])
def test_verify_tells_right_from_wrong(factor, passes, tiny_model, folder):
    edit_weights(folder, lambda w: w["model.layers.1.self_attn.v_proj.weight"].mul_(factor))
    engines = (Engine(str(path), device="cpu") for path in (folder, tiny_model))
    assert compare(folder, *engines) == passes


def test_inspect_and_trace_take_a_saved_schedule(tiny_model, tmp_path, capfd):
    model, saved = ["--model", str(tiny_model)], str(tmp_path / "mine.schedule")
    rule = ["--schedule", "[*.down_proj] sms=0", "--save-schedule", saved]
    assert main(["inspect", *model, "--machine", "rtx-pro-6000", *rule]) == 0
    assert "rtx-pro-6000: 188 cores" in capfd.readouterr().out

    events, picture = tmp_path / "trace.json", tmp_path / "trace.svg"
    files = ["--output", str(events), "--picture", str(picture)]
    assert main(["trace", *model, "--context", "8", "--schedule", saved, *files]) == 0
    assert "model.layers.*.mlp.down_proj" in capfd.readouterr().out
    trace = json.loads(events.read_text())
    assert trace["otherData"] == {"format": "vdcores-trace", "version": 1}
    slices = trace["traceEvents"]
    assert len({event["pid"] for event in slices if event["name"].endswith("down_proj")}) == 1
    assert ElementTree.parse(picture).getroot().tag.endswith("svg")

    assert main(["trace", *model, "--context", "8", "--output", str(tmp_path / "no" / "t")]) == 2
    assert "--output" in capfd.readouterr().err


def test_inspect_needs_only_a_config(tiny_model, tmp_path, capfd):
    (tmp_path / "config.json").write_bytes((tiny_model / "config.json").read_bytes())
    model = ["inspect", "--model", str(tmp_path)]
    assert main([*model, "--contexts", "40,9", "--core", "0,1", "131"]) == 0
    assert "core 131\n" in capfd.readouterr().out
    assert main([*model, "--graph", "--schedule", "fold_rope=0"]) == 0
    assert " = rope(" in capfd.readouterr().out
    assert main([*model, "--prefill", "9", "--batch", "2"]) == 2
    assert "give only one of" in capfd.readouterr().err


def test_the_benchmark_program_inspects_as_the_command_does(tiny_model, capfd):
    listings = set()
    for quantization in ("none", "fp8"):
        words = ["inspect", "--model", str(tiny_model), "--quantization", quantization]
        assert main(words) == 0
        listings.add(listing := capfd.readouterr().out)
        assert subprocess.check_output([*COMMAND, "bench", *words], text=True) == listing
    assert len(listings) == 2


def test_a_trace_names_a_model_of_the_hub(tiny_model, tmp_path, capfd):
    snapshot = shutil.copytree(tiny_model, tmp_path / "models--owner--Tiny" / "snapshots" / "0a1b")
    assert main(["trace", "--model", str(snapshot), "--device", "cpu"]) == 0
    assert capfd.readouterr().out.startswith("Tiny, batch 1")


def test_bench_runs_the_native_program(tiny_model, capfd):
    assert main(["bench", "--model", str(tiny_model), "--batch", "2", "--steps", "2", "--json"]) == 0
    line = json.loads(capfd.readouterr().out)
    assert (line["version"], line["batch"]) == (1, 2)


def test_bench_measures_the_host_alone(tiny_model, capfd):
    flags = ["--host-only", "h100", "--batch", "2,20", "--context", "800", "--steps", "2", "--json"]
    assert main(["bench", "--model", str(tiny_model), *flags, "--adapters", "2", "--sampling", "top-p"]) == 0
    small, large = map(json.loads, capfd.readouterr().out.splitlines())
    assert "h100" in large["device"] and large["contexts"] == [800] * 20
    assert large["host_bytes"] <= 10 * small["host_bytes"]
    assert large["host_bytes"] > 20 * 800 * 4 or platform.libc_ver()[0] != "glibc"


def test_a_second_schedule_does_not_skew_the_hosts_memory(tiny_model, capfd):
    flags = ["--host-only", "h100", "--context", "800", "--steps", "2", "--json"]
    assert (
        main(["bench", "--model", str(tiny_model), *flags, "--schedule", "", "--schedule", "prefetch=0"]) == 0
    )
    first, second = (json.loads(line)["host_bytes"] for line in capfd.readouterr().out.splitlines())
    assert min(first, second) > 0 or platform.libc_ver()[0] != "glibc"
