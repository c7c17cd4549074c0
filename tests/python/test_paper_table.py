"""The table's arithmetic and files, on made-up lines."""

import json
from xml.etree import ElementTree

import pytest

import paper_table

CASE = {"model": "<shape>", "batch": 1, "contexts": [128], "ranks": []}
OURS = CASE | {"system": "vdcores", "ms_per_step": 2.0, "roof_ms": 1.5, "schedule": "", "device": "a & b"}


def baseline(ms, **changes):
    return CASE | {"system": "pytorch", "ms_per_step": ms} | changes


def test_the_baseline_is_the_fastest_right_variant_of_the_same_case(capsys):
    lines = [OURS, baseline(4.0), baseline(3.0), baseline(1.0, error="wrong"), baseline(1.0, ranks=[16])]
    rows = paper_table.rows_of(lines)
    paper_table.print_table(rows)
    assert capsys.readouterr().out.splitlines()[-1] == "| <shape> | 1 |  | 2.000 | 75.0% | 3.000 | 1.50 |"
    texts = list(ElementTree.fromstring(paper_table.chart(rows)).itertext())
    assert {"<shape>, batch 1", "1.50 times"} <= set(texts)


def run_table(folder, monkeypatch, time_the_baseline):
    def lines_of(command):
        if "--layers" in command:
            return []
        return [OURS] if "--json" in command else time_the_baseline()

    monkeypatch.setattr(paper_table, "lines_of", lines_of)
    flags = ["--output", str(folder), "--parts", "table", "--models", "llama-3.2-1b", "--batches", "8"]
    monkeypatch.setattr("sys.argv", ["paper_table.py", *flags])
    return paper_table.main()


def raw_lines(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_a_run_leaves_its_lines_and_a_chart(tmp_path, monkeypatch, capsys):
    assert run_table(tmp_path, monkeypatch, lambda: [baseline(3.0)]) == 0
    assert raw_lines(tmp_path) == [OURS, baseline(3.0)]
    assert "1.50 times" in (tmp_path / "speed.svg").read_text()
    assert "1.500 times PyTorch" in capsys.readouterr().out


def test_lines_are_on_disk_before_the_next_run_starts(tmp_path, monkeypatch):
    def interrupt():
        assert raw_lines(tmp_path) == [OURS]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_table(tmp_path, monkeypatch, interrupt)
