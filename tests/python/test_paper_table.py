"""The table's arithmetic, on made-up lines."""

from xml.etree import ElementTree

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
