"""The 48 tensor contractions of the TCCG benchmark, beside torch.einsum."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Row
from benchmarks.suites._gpu import Card

PEER = "torch.einsum"


def run(bench: Bench) -> Iterator[Row]:
    card = Card(bench)
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    cases = [line.split() for line in lines if not line.startswith("#")]
    for dtype, column in ("float64", 3), ("float32", 2):
        rows = []
        for case in cases:
            if bench.wants(work := f"{dtype} {case[0]} {case[1]}"):
                extents = {pair[0]: int(pair[2:]) for pair in case[column].split(",")}
                ours, peer, kernel = card.compare(case[1], extents, dtype, rounds=2)
                rows.append(Row(work, ours * 1e6, "us", PEER, peer * 1e6, note=kernel))
                yield rows[-1]
        if len(rows) == len(cases):
            ours = statistics.geometric_mean(row.figure or 0 for row in rows)
            peer = statistics.geometric_mean(row.peer_figure or 0 for row in rows)
            yield Row(f"{dtype} geometric mean", ours, "us", PEER, peer, floor=1.2, aim=2)
            worst = min(rows, key=lambda row: row.ratio or 0)
            yield Row(f"{dtype} worst", worst.figure, "us", PEER, worst.peer_figure, aim=1, note=worst.work)
