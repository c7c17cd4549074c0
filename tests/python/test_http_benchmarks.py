"""The benchmarks that load a server over HTTP."""

import json
import statistics
from argparse import Namespace
from itertools import pairwise
from xml.etree import ElementTree

import pytest

import load
import serving
from servers import serve
from streaming import Reply


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model) as server:
        yield server


@pytest.fixture
def run(server, monkeypatch, capsys):
    def run(script, flags, *more):
        monkeypatch.setattr("sys.argv", ["", "--url", server.url, "--model", "base", *flags.split(), *more])
        script.main()
        return capsys.readouterr().out

    return run


def sizes(**changes):
    usual = {"seed": 0, "seconds": 1, "input_tokens": 20, "output_tokens": 4}
    return Namespace(url="", model="", name="", **usual | changes)


def test_the_load_benchmark_sees_warm_turns(run):
    report = json.loads(run(load, "--clients 2 --turns 2 --shared-tokens 400 --input-tokens 9 --seed 0"))
    assert report["warm_turns"]["prefilled_tokens"]["p99"] < 200


def test_traffic_is_seeded_and_has_its_rate_and_medians():
    flags = sizes(seconds=100, input_tokens=500, output_tokens=100)
    dues, prompts, replies = zip(*serving.traffic(flags, 50), strict=True)
    gaps = [b - a for a, b in pairwise(dues)]
    found = [statistics.mean(gaps), statistics.stdev(gaps), *map(statistics.median, (prompts, replies))]
    assert found == pytest.approx([0.02, 0.02, 500, 100], rel=0.05)
    assert (max(prompts), max(replies)) == (4000, 800)
    assert serving.traffic(sizes(), 9) == serving.traffic(sizes(), 9) != serving.traffic(sizes(seed=1), 9)


def test_a_rate_counts_what_happened_in_its_last_two_thirds():
    earlier = (2.0, Reply([5, 1900, 2000, 2002, 4001], [], 0, 5))  # two of its events are in time
    late = (5.98, Reply([7, 8, 9, 19], [], 0, 8))
    line = serving.summary([(1.0, "before"), earlier, (3.5, "full"), late, (6.0, "after")], 3, 6)
    assert [line[key] for key in ("requests", "failed", "error", "tokens_per_s")] == [2, 1, "full", 5]
    assert [line[key]["p50"] for key in ("ttft_ms", "gap_ms", "tpot_ms")] == [7, 1, 2]
    assert line["gap_ms"]["p99"] == 10


def test_nothing_is_sent_after_a_failure(monkeypatch):
    def complete(*_, **options):
        raise OSError("full")

    monkeypatch.setattr(serving, "traffic", lambda *_: [(0, 1, 1)])
    monkeypatch.setattr(serving, "complete", complete)
    assert serving.send(sizes(seconds=1000, rates=[1, 2])) == [(0, "full")]


def test_two_servers_get_the_same_traffic_and_share_a_chart(run, server, tmp_path, capsys):
    def rates(more):
        return run(
            serving, f"--seconds 1 --input-tokens 20 --output-tokens 4 {more}", "--output", str(tmp_path)
        )

    counters = [f'vdcores_tokens_total{{kind="{kind}"}}' for kind in ("generated", "cached")]
    before = [server.metric(name) for name in counters]
    printed = rates("--name <a> --rates 20 10") + rates("--name b --rates 20")
    assert printed == (tmp_path / "serving.jsonl").read_text()
    lines = [json.loads(line) for line in printed.splitlines()]
    assert [(line["name"], line["rate"]) for line in lines] == [("<a>", 10), ("<a>", 20), ("b", 20)]
    asked = sum(reply for rate in (10, 20, 20) for *_, reply in serving.traffic(sizes(), rate)) + 2 * 8
    assert [server.metric(name) for name in counters] == [before[0] + asked, before[1]]

    chart = ElementTree.parse(tmp_path / "serving.svg").getroot()
    assert {"■ <a>", "■ b", *serving.PANELS.values()} <= {*chart.itertext()}
    median, slowest = (curve.get("points").split() for curve in chart.findall("{*}polyline")[:2])
    assert len(median) == 2 and int(slowest[1].split(",")[1]) <= int(median[1].split(",")[1])

    for clash in ("--name b", "--name c --seed 1"):
        with pytest.raises(SystemExit):
            rates(clash)
        assert "give another --output" in capsys.readouterr().err


def test_a_server_that_cannot_take_the_traffic_says_why_at_once(run, tmp_path):
    with pytest.raises(SystemExit, match="too long"):
        run(serving, "--name a --output", str(tmp_path))
