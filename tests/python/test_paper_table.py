"""The table's arithmetic and files, on made-up lines."""

import json
import sys
from itertools import pairwise
from xml.etree import ElementTree

import pytest

import paper_table
import torch_decode

CASE = {"model": "<shape>", "batch": 1, "contexts": [128], "ranks": []}
OURS = CASE | {"system": "vdcores", "ms_per_step": 2.0, "roof_ms": 1.5, "schedule": "", "device": "a & b"}
OURS |= {"format": "bf16"}


def baseline(ms, **changes):
    return CASE | {"system": "pytorch", "ms_per_step": ms} | changes


def test_the_baseline_is_the_fastest_right_variant_of_the_same_case(capsys):
    lines = [OURS, baseline(4.0), baseline(3.0), baseline(1.0, error="wrong"), baseline(1.0, ranks=[16])]
    rows = paper_table.rows_of(lines)
    paper_table.print_table(rows)
    assert capsys.readouterr().out.splitlines()[-1] == "| <shape> | 1 |  | 2.000 | 75.0% | 3.000 | 1.50 |"
    texts = list(ElementTree.fromstring(paper_table.chart(rows)).itertext())
    assert {"<shape>, batch 1", "1.50 times"} <= set(texts)


def test_only_the_papers_cases_count_as_plain():
    cases = [{}, {"contexts": [2160] * 2}, {"contexts": [900, 128], "schedule": "a=0"}, {"ranks": [16, 8, 8]}]
    names = [paper_table.case_of(OURS | case) for case in cases]
    assert names == ["", "contexts 2160", "contexts 128,900; a=0", "ranks 8,16"]


@pytest.mark.parametrize("parts", [["adapters"], ["table", "adapters"]])
def test_adapters_are_timed_beside_one_batch_without_them(parts):
    ours, theirs = paper_table.runs_for("llama-3.2-1b", parts, [8])
    assert ours.count(["--batch", "8"]) == 1
    assert theirs.count(["--batches", "8"]) == 1


def test_each_of_the_baselines_cases_and_ways_to_adapt_has_a_process():
    _, theirs = paper_table.runs_for("llama-3.2-1b", paper_table.PARTS, [1, 2, 4, 8])
    runs = [torch_decode.parse_args(["--models", "tiny", "--device", "cpu", *flags]) for flags in theirs]
    assert {len(list(torch_decode.cases(run))) for run in runs} == {1}
    assert [run.lora for run in runs if run.ranks == [[16]]] == [[method] for method in torch_decode.METHODS]


def test_the_mean_is_geometric_and_over_cases(capsys):
    leads = [("a", 1), ("a", 4), ("b", 16)]
    paper_table.print_means([{"model": name, "pytorch_ms": lead, "ms_per_step": 1} for name, lead in leads])
    means = capsys.readouterr().out.splitlines()[-3:]
    assert means == ["| a | 2 | 2.000 |", "| b | 1 | 16.000 |", "| All | 3 | 4.000 |"]


@pytest.mark.parametrize(
    ("printed", "status", "failed"),
    [
        ([OURS], 0, False),
        ([OURS, {"error": "no such kernel"}], 3, False),
        ([], 0, True),
        ([OURS], 1, True),
        ([{"error": "no such kernel"}], 3, True),
        ([OURS, {"error": "no such kernel"}], 1, True),
    ],
)
def test_a_run_fails_if_it_times_nothing_or_ends_early(printed, status, failed):
    output = "\n".join(["a warning", *map(json.dumps, printed)])
    lines = paper_table.lines_of([sys.executable, "-c", f"print({output!r}); exit({status})"])
    assert lines[: len(printed)] == printed
    assert [line["status"] for line in lines[len(printed) :]] == [status] * failed


def run_table(folder, monkeypatch, time_the_baseline, *more_flags):
    def lines_of(command):
        if "--layers" in command:
            return []
        return [OURS] if "--json" in command else time_the_baseline()

    monkeypatch.setattr(paper_table, "lines_of", lines_of)
    flags = ["--output", str(folder), "--parts", "table", "--models", "llama-3.2-1b", "--batches", "8"]
    monkeypatch.setattr("sys.argv", ["paper_table.py", *flags, "--bench", sys.executable, *more_flags])
    return paper_table.main()


def raw_lines(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_a_run_leaves_its_lines_and_a_chart(tmp_path, monkeypatch, capsys):
    assert run_table(tmp_path, monkeypatch, lambda: [baseline(3.0)]) == 0
    assert raw_lines(tmp_path) == [OURS, baseline(3.0)]
    assert "1.50 times" in (tmp_path / "speed.svg").read_text()
    assert "| All | 1 | 1.500 |" in capsys.readouterr().out


def test_a_failed_run_is_named_though_its_case_has_a_baseline(tmp_path, monkeypatch, capsys):
    assert run_table(tmp_path, monkeypatch, lambda: [baseline(3.0), {"failed": "tuned", "status": -9}]) == 1
    assert capsys.readouterr().out.endswith("Failed with status -9: tuned\n")


def test_each_of_our_formats_stands_beside_its_peer_in_vllm(tmp_path, monkeypatch, capsys):
    def lines_of(command):
        flags = dict(pairwise(command))
        if weights := flags.get("--format"):
            ms, line = {"bf16": 3.0, "fp8": 1.0}.get(weights), CASE | {"format": weights}
            timed = [line | {"ms_per_step": ms}, line | {"prefill": 9, "ttft_ms": 8.0}]
            return timed if ms else [{"failed": "int4", "status": 1}]
        more = {"prefill": int(flags["--prefill"]), "ttft_ms": 5.0} if "--prefill" in flags else {}
        return [OURS | more | {"format": name} for name in flags["--quantization"].split(",")]

    monkeypatch.setattr(paper_table, "lines_of", lines_of)
    flags = ["--output", str(tmp_path), "--parts", "vllm", "--models", "tiny", "--prefill", "9"]
    monkeypatch.setattr("sys.argv", ["paper_table.py", *flags, "--bench", sys.executable])
    assert paper_table.main() == 1
    assert {
        "| <shape> | Batch 1 | none | 2.000 | bf16 | 3.000 | 1.50 |",
        "| <shape> | First token of 9 | packed12 | 5.000 | bf16 | 8.000 | 1.60 |",
        "| <shape> | Batch 1 | fp8 | 2.000 | fp8 | 1.000 | 0.50 |",
        "| <shape> | Batch 1 | int4 | 2.000 | int4 |  |  |",
        "Failed with status 1: int4",
    } <= set(capsys.readouterr().out.splitlines())


def test_a_failed_variant_is_named(tmp_path, monkeypatch, capsys):
    failed = CASE | {"attention": "cudnn", "error": "out of memory\nand more"}
    assert run_table(tmp_path, monkeypatch, lambda: [baseline(3.0), failed]) == 0
    assert capsys.readouterr().out.endswith("'attention': 'cudnn'}: out of memory\n")


def test_an_earlier_run_is_kept_if_it_timed_anything(tmp_path, monkeypatch, capsys):
    (tmp_path / "results.jsonl").write_text('{"failed": "a typo", "status": 2}\n')
    run_table(tmp_path, monkeypatch, lambda: [baseline(3.0)])
    with pytest.raises(SystemExit):
        run_table(tmp_path, monkeypatch, lambda: [baseline(4.0)])
    assert "holds an earlier run" in capsys.readouterr().err
    assert raw_lines(tmp_path) == [OURS, baseline(3.0)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--bench", "absent"], "absent is not a program"),
        (["--parts", "uneven", "--models", "qwen3-8b"], "nothing to run"),
        (["--batches", "1,8"], "--batches: invalid"),
        (["--vllm-python", "absent"], "absent is not a program"),
        (["--jobs", "0"], "--jobs: invalid"),
        (["--output", __file__], "--output: "),
    ],
)
def test_a_mistake_is_found_before_anything_runs(tmp_path, monkeypatch, capsys, flags, cause):
    with pytest.raises(SystemExit):
        run_table(tmp_path, monkeypatch, list, *flags)
    assert cause in capsys.readouterr().err


def test_lines_are_on_disk_before_the_next_run_starts(tmp_path, monkeypatch):
    def interrupt():
        assert raw_lines(tmp_path) == [OURS]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_table(tmp_path, monkeypatch, interrupt)
